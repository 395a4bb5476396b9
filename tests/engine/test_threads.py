import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import interp as ip
from interp.settings import current
from tests import tiny

PROMPTS = ip.Prompts.from_template("The {animal} sat on the", [{"animal": one} for one in ("cat", "dog")])
SCORE = {"target": " Paris", "contrast": " Rome"}
READS = {"x": ip.Where("neuron", layers=0)}
CALLS = [
    lambda model: ip.run(model, PROMPTS, **SCORE).logp,
    lambda model: ip.run(model, PROMPTS, **SCORE, edits=ip.Edit("head", lambda x: -x, layers=1)).logp,
    lambda model: ip.capture(model, PROMPTS, "pattern", edits=ip.block_attention("animal")),
    lambda model: ip.patch(model, base=PROMPTS, source=PROMPTS[::-1], **SCORE, at="animal").delta_logp,
    lambda model: ip.measure(model, PROMPTS, reads=READS, **SCORE, gradients=True).x_grad,
    lambda model: model.encode(ip.generate(model, PROMPTS, max_new_tokens=2, temperature=1))[0].ids,
    lambda model: model.mlp(1, model.embed([5, 6])).detach(),
    lambda model: model.head_weights(1).W_O,
]


@pytest.mark.thorough
@pytest.mark.parametrize("held", ["float32", "bfloat16"])
def test_eight_threads_get_the_single_threaded_results(held):
    def loaded():
        return ip.load(tiny.plain("llama3"), tokenizer=tiny.tokenizer(), dtype=held, compute="float32")

    alone, shared = loaded(), loaded()
    expected = [call(alone) for call in CALLS]
    order = np.random.default_rng(0).integers(len(CALLS), size=200 if held == "float32" else 48).tolist()

    def work(number):
        with ip.options(engine=("tuned", "plain")[number % 2], batch_tokens=(4, 64, None)[number % 3]):
            return CALLS[order[number]](shared)

    with ThreadPoolExecutor(8) as pool:
        for which, found in zip(order, pool.map(work, range(len(order))), strict=True):
            np.testing.assert_allclose(found, expected[which], atol=2e-4, rtol=2e-4)
    assert shared.fingerprint == alone.fingerprint


def test_options_belong_to_a_thread():
    seen = []
    with ip.options(engine="plain"):
        thread = threading.Thread(target=lambda: (seen.append(current().engine), ip.options(batch_tokens=3)))
        thread.start()
        thread.join()
        assert (current().engine, current().batch_tokens, seen) == ("plain", None, ["auto"])
