"""Greedy generation, with edits."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from interp.engine.choice import engine_for
from interp.engine.edits import Edit
from interp.engine.execute import check_length, in_waves
from interp.engine.forest import Forest
from interp.engine.jobs import Job, Op, Score
from interp.engine.ops import BoundEdits, bind
from interp.engine.plain import run_plain
from interp.engine.shards import Folder, collect
from interp.engine.tuned import Walk
from interp.engine.visitor import Visitor
from interp.errors import InterpError, check_count
from interp.model import Model
from interp.model.kernels import fast_products
from interp.prompts import Prompts, Tokens
from interp.prompts.encoding import decode_continuation

Step = Callable[[list[int], list[list[int]]], list[int]]


def generate(
    model: Model,
    prompts: Prompts | str | Sequence[str],
    *,
    max_new_tokens: int = 32,
    stop: str | None = None,
    edits: Edit | Sequence[Edit] = (),
    folder: Folder = None,
) -> Prompts:
    """Continue each prompt greedily.

        ip.generate(model, prompts, edits=[ip.steer("resid_post", vector, layers=6)]).table["response"]

    Generation ends at an end-of-text token, at `stop` once there is something before it, or after `max_new_tokens`.
    Returns the prompts with their continuations appended, which are the anchor and the column `response`; the column
    `truncated` marks those that ran out of tokens. Edits `at="all"` act on the generated tokens too.
    """
    prompts = prompts if isinstance(prompts, Prompts) else Prompts(prompts)
    texts, truncated = continuations(model, model.encode(prompts), max_new_tokens, stop, edits, folder, "generate")
    spans = [
        anchors | {"response": (len(start), len(start + text))}
        for start, text, anchors in zip(prompts.texts, texts, prompts.spans, strict=True)
    ]
    table = prompts.table.assign(response=texts, truncated=truncated)
    whole = [start + text for start, text in zip(prompts.texts, texts, strict=True)]
    return Prompts(whole, spans=spans, table=table, chat=prompts.chat)


def continuations(
    model: Model,
    examples: Sequence[Tokens],
    max_new_tokens: int,
    stop: str | None,
    edits: Edit | Sequence[Edit],
    folder: Folder,
    stage: str,
) -> tuple[list[str], list[bool]]:
    """The text that follows each example, and whether it was cut short."""
    check_count("max_new_tokens", max_new_tokens)
    if stop is not None and (not isinstance(stop, str) or not stop):
        raise InterpError(f"stop must be a string with something in it, or None, not {stop!r}.")
    for example in examples:
        model.check_fits(example, max_new_tokens)
    check_length(model, max(map(len, examples)) + max_new_tokens)
    bound, ends = bind(model, edits, examples), model.end_ids
    per_token = 2 * model.n_layers * model.n_kv_heads * model.d_head * model.dtype.itemsize

    def read(ids: Sequence[int]) -> tuple[str, bool]:
        """The text so far, and whether it is complete."""
        ended = ids[-1] in ends
        text = decode_continuation(ids[:-1] if ended else ids, model.tokenizer)
        cut = text.find(stop, len(text) - len(text.lstrip())) if stop else -1
        return (text[:cut], True) if cut >= 0 else (text, ended)

    def run_wave(wave: Sequence[Tokens], batch_tokens: int) -> list[list[int]]:
        stepper = _cached_steps if engine_for(model) == "tuned" else _plain_steps
        new: list[list[int]] = [[] for _ in wave]
        active = list(range(len(wave)))
        with torch.no_grad():
            step = stepper(model, wave, bound, max_new_tokens, batch_tokens)
            while active:
                for index, token in zip(active, step(active, new), strict=True):
                    new[index].append(token)
                active = [i for i in active if len(new[i]) < max_new_tokens and not read(new[i])[1]]
        return new

    def rows(indices: range) -> Iterator[dict[str, Any]]:
        shard = examples[indices.start : indices.stop]
        common = _common_prefix(shard)

        def cost(example: Tokens) -> tuple[int, float]:
            own = len(example) - (0 if bound.given else common)
            return own, (own + max_new_tokens) * per_token

        for ids in in_waves(model, shard, cost, run_wave):
            yield {"ids": np.array(ids + [-1] * (max_new_tokens - len(ids)))}

    settings = {"max_new_tokens": max_new_tokens, "stop": stop, "edits": bound.given}
    stored = collect(model, examples, rows, stage=stage, folder=folder, settings=settings)
    found = [read(row[row >= 0].tolist()) for row in np.asarray(stored["ids"])]
    return [text for text, _ in found], [not complete for _, complete in found]


def _common_prefix(examples: Sequence[Tokens]) -> int:
    shortest = min(map(len, examples))
    starts = np.stack([example.ids[:shortest] for example in examples])
    return int((starts == starts[0]).all(0).cumprod().sum())


def _next_token(position: int) -> Score:
    return Score(np.array([position]), lambda logits: logits[0].argmax())


def _plain_steps(model: Model, wave: Sequence[Tokens], bound: BoundEdits, limit: int, batch_tokens: int) -> Step:
    """Each step runs the whole text again."""
    ops: list[list[Op]] = [[] for _ in wave]

    def step(active: list[int], new: list[list[int]]) -> list[int]:
        jobs = []
        for i in active:
            text = wave[i].followed_by(new[i])
            ops[i] += bound.ops(wave[i], len(text), start=len(text) - 1 if new[i] else 0)
            jobs.append(Job(text.ids, ops[i], score=_next_token(len(text) - 1), position_ids=text.position_ids))
        return [int(output.score or 0) for output in run_plain(model, jobs, batch_tokens)]

    return step


def _cached_steps(model: Model, wave: Sequence[Tokens], bound: BoundEdits, limit: int, batch_tokens: int) -> Step:
    """The first step runs the prompts, with what they share computed once, and each later one a token apiece."""
    # Slots are laid out for the whole reply at once, under ids that no other example has.
    whole = [example.followed_by([-1 - i] * (limit - 1)) for i, example in enumerate(wave)]
    first_ops = [bound.ops(example) for example in wave]
    forest = Forest([Job(t.ids, ops, position_ids=t.position_ids) for t, ops in zip(whole, first_ops, strict=True)])
    walk = Walk(model, forest, batch_tokens, keep_keys=True)

    def step(active: list[int], new: list[list[int]]) -> list[int]:
        visitor, scores = Visitor(model), []
        forest.until[:], forest.keys_until[:] = 0, 0
        for i in active:
            node, last = forest.node_of[i], len(wave[i]) + len(new[i]) - 1
            ops = bound.ops(wave[i], last + 1, start=last) if new[i] else first_ops[i]
            if new[i]:
                slot = node.table[last]
                forest.ids[slot], forest.until[slot], forest.keys_until[slot] = new[i][-1], *[model.n_layers] * 2
            else:
                forest.need(node, np.array([last]), model.n_layers)
                forest.need_ops(node, ops, model.n_layers)
            visitor.add_ops(node.table[: last + 1], ops, range(model.n_layers))
            scores.append((node.table[[last]], _next_token(last)))
        with fast_products(model.linear_modules):
            walk.run(visitor)
            return [int(token) for token in walk.scores(scores)]

    return step
