"""The tuned path against the plain run, on random forests of jobs."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import interp as ip
from interp.engine import execute as executing
from interp.engine.execute import execute
from interp.engine.jobs import Block, Change, Job, Read, Score
from interp.model.replay import Replay
from tests import tiny

LOGITS = Score(np.array([2]), lambda logits: logits.log_softmax(-1))


def random_jobs(model, rng):
    def some(n):
        return np.sort(rng.choice(n, rng.integers(1, min(n, 4) + 1), replace=False))

    def layers():
        return tuple(some(model.n_layers).tolist())

    def op(length):
        if rng.random() < 0.3:
            return Block(layers(), some(length), some(length), (1, 3) if rng.random() < 0.5 else None)
        # Mixing the tokens of the span shows up any span that was split between batches.
        return Change(rng.choice(model.sites), layers(), some(length), lambda x, layer: 0.5 * x.flip(0) + 0.1 * layer)

    def reads(length):
        return [Read(rng.choice(model.sites), layers(), some(length)) for _ in range(rng.integers(1, 3))]

    prefix, jobs = rng.integers(3, 400, 6), []
    for _ in range(rng.integers(1, 5)):
        ids = np.concatenate([prefix[: rng.integers(0, 7)], rng.integers(3, 6, rng.integers(1, 12))])
        told = np.cumsum(rng.integers(1, 4, len(ids))) if rng.random() < 0.2 else None
        score = Score(some(len(ids)), LOGITS.reduce) if rng.random() < 0.7 else None
        root = Job(ids, [op(len(ids)) for _ in range(rng.integers(0, 3))], reads(len(ids)), score, told)
        jobs += [root] * int(rng.random() < 0.8)
        for _ in range(rng.integers(1, 4)):
            ops = [op(len(ids)) for _ in range(rng.integers(0, 3))]
            jobs.append(root.branch(ops, reads=reads(len(ids)), scored=rng.random() < 0.7))
    return jobs


def outputs(model, jobs, **options):
    with ip.options(**options):
        return [[*output.reads, output.score] for output in execute(model, jobs)]


@pytest.mark.parametrize("family", tiny.FAMILIES)
@settings(max_examples=15)
@given(seed=st.integers(0, 10**6), batch_tokens=st.sampled_from([1, 7, 40, 768]))
def test_tuned_equals_each_job_run_alone(family, seed, batch_tokens):
    model = tiny.model(family)
    jobs = random_jobs(model, np.random.default_rng(seed))
    alone = outputs(model, jobs, engine="plain", batch_tokens=1)
    torch.testing.assert_close(
        outputs(model, jobs, engine="tuned", batch_tokens=batch_tokens), alone, atol=2e-4, rtol=2e-4
    )
    torch.testing.assert_close(
        outputs(model, jobs, engine="plain", batch_tokens=batch_tokens), alone, atol=2e-4, rtol=2e-4
    )


def block_calls(monkeypatch):
    calls, block = [], Replay.block

    def counted(self, layer, inputs, rows, stream, mask, cache):
        calls.append((layer, len(cache.writing), mask is not None))
        return block(self, layer, inputs, rows, stream, mask, cache)

    monkeypatch.setattr(Replay, "block", counted)
    return calls


def test_only_what_an_edit_can_reach_is_computed(monkeypatch):
    model = tiny.model()
    root = Job(np.arange(10, 20), score=Score(np.array([9]), LOGITS.reduce))
    cell = root.branch([Change("resid_pre", (1,), np.array([7]), lambda x, _: -x)])
    sibling = Job(np.array([*range(10, 18), 3]), reads=[Read("mlp_out", (0,), np.array([8]))])
    outputs(model, [root])
    calls = block_calls(monkeypatch)
    outputs(model, [root, cell, sibling])
    # The last layer runs in full only where logits are read; the other tokens give it their keys and values.
    assert calls == [(0, 11, True), (1, 13, True), (2, 11, False), (2, 2, True)]


def test_jobs_are_taken_only_as_the_memory_budget_allows():
    taken = []
    jobs = (taken.append(i) or Job(np.array([5, 6, 7 + i % 300]), score=LOGITS) for i in range(10**6))
    with ip.options(memory=50_000):
        next(execute(tiny.model(), jobs))
    assert 1 < len(taken) < 100


def test_running_out_of_memory_shrinks_the_batch_and_goes_on(monkeypatch):
    model = tiny.model()
    jobs = [Job(np.arange(i, i + 8), score=LOGITS) for i in range(10, 40)]
    expected, run, sizes = outputs(model, jobs), executing.run_tuned, []

    def small_device(model, wave, batch_tokens):
        sizes.append(batch_tokens)
        if batch_tokens > 20:
            raise torch.OutOfMemoryError
        return run(model, wave, batch_tokens)

    monkeypatch.setattr(executing, "run_tuned", small_device)
    torch.testing.assert_close(outputs(model, jobs), expected, atol=1e-4, rtol=1e-4)
    assert sizes[0] == 768
    assert sizes[-1] <= 20


def test_an_example_that_never_fits_is_an_error(monkeypatch):
    def no_memory(*args):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(executing, "run_tuned", no_memory)
    with pytest.raises(ip.InterpError, match="does not fit"):
        ip.run(tiny.model(), ["The cat", "The dog"], target=" sat")


@pytest.mark.parametrize("engine", ["tuned", "plain"])
def test_gradients_equal_autograd_through_transformers(engine):
    model, plain, ids = tiny.model("gemma2"), tiny.plain("gemma2"), np.arange(20, 29)
    ours, theirs = (torch.ones(32, requires_grad=True) for _ in range(2))
    plain.model.layers[0].register_forward_hook(lambda module, args, out: out * theirs)
    plain(torch.tensor(ids)[None]).logits[0, -1].log_softmax(-1)[7].backward()
    change = Change("resid_post", (0,), np.arange(9), lambda x, _: x * ours)
    job = Job(ids, score=Score(np.array([8]), lambda logits: logits.log_softmax(-1)[0, 7])).branch([change])
    with ip.options(engine=engine):
        next(execute(model, [job], grad=True)).score.backward()
    torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-4, rtol=1e-3)
    assert all(p.grad is None and p.requires_grad for p in model.hf.parameters())
