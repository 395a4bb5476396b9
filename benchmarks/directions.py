"""Top examples against bare forward passes, their memory, and a steering study against a sweep, on GPT-2.

    python benchmarks/directions.py alice.txt [--only speed memory steering] [--window 256] [--cpu-time]

Memory is measured in a new process for each size, at layer 0, since the work after the tokenizer is the same in any.
"""

import gc
import multiprocessing
import time
import timeit
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import torch
from timing import parser, with_peak
from transformers import AutoModelForCausalLM

import interp as ip

GPT2 = "openai-community/gpt2"
NEURONS = range(0, 3000, 30)
LAYER, BATCH_TOKENS = 3, 1024


class Reached(Exception):
    """Ends a pass at the neurons."""


def seconds(work, repeats=1):
    """The least of so many timings."""
    return min(timeit.repeat(work, "gc.enable()", clock, repeats, 1, {"gc": gc}))


def speed(model, text, window):
    """The baseline is transformers with its fused attention. It stops at the neurons, and keeps nothing."""
    plain = AutoModelForCausalLM.from_pretrained(GPT2).eval()

    def stop(*_):
        raise Reached

    def forward_passes():
        ids = torch.tensor(model.tokenizer(text, verbose=False)["input_ids"])
        whole = len(ids) // window * window
        for batch in (*ids[:whole].reshape(-1, window).split(BATCH_TOKENS // window), ids[None, whole:]):
            with torch.no_grad(), suppress(Reached):
                plain(batch, use_cache=False)

    plain.transformer.h[LAYER].mlp.c_proj.register_forward_pre_hook(stop)
    ip.top_examples(model, text[:200], "neuron", layer=LAYER, unit=0)  # the engine's one check of itself
    search = partial(ip.top_examples, model, text, "neuron", layer=LAYER, unit=NEURONS, window=window)
    rounds = [(seconds(forward_passes), seconds(search)) for _ in range(3)]  # in turn, since a machine's speed drifts
    theirs, ours = np.median(rounds, axis=0)
    print(f"100 neurons of layer {LAYER}, in windows of {window}: {ours:.1f} s, and forward passes {theirs:.1f} s")
    print("  each round:", ", ".join(f"{one / other:.2f}" for other, one in rounds))
    print(f"  {ours / theirs:.2f} times, target at most 1.2")


def peak(text, copies):
    model = ip.load(GPT2, device="cpu")
    ip.top_examples(model, text[:200], "neuron", layer=0, unit=0)
    with ip.options(progress=False):
        found, before, most = with_peak(lambda: ip.top_examples(model, text * copies, "neuron", layer=0, unit=NEURONS))
    return ip.settings_of(found)["tokens"], before, most


def memory(text):
    peaks = []
    for copies in (1, 10):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            tokens, before, most = pool.submit(peak, text, copies).result()
        peaks.append(most)
        print(f"{tokens:,} tokens in one string: from {before / 1e6:,.0f} MB to a peak of {most / 1e6:,.0f} MB")
    print(f"  growth {peaks[1] / peaks[0] - 1:.1%}, target under 10%")


def steering(model, text):
    """A control is one more cell, so the sweep is given as many strengths as the study has strengths and controls."""
    prompts = ip.Prompts([" ".join(words) for words in np.reshape(text.split()[200:224], (4, 6))])
    vector, shared = np.random.default_rng(0).normal(size=model.d_model), {"layers": [2, 4, 6, 8, 10], "target": " the"}
    edit, bare = ip.steer("resid_post", vector), {"site": "resid_post", "neutral": [], "replies": 0}
    ip.run(model, prompts, target=" the")
    for controls in (0, 2):
        vary = {"strength": np.linspace(0.1, 1, 5 * (1 + controls))}
        sweep = seconds(lambda vary=vary: ip.sweep(model, prompts, edit, vary=vary, **shared), 3)
        study = seconds(lambda n=controls: ip.steering_study(model, prompts, vector, controls=n, **bare, **shared), 3)
        print(f"5 layers by 5 strengths, {controls} controls: {study:.2f} s; a sweep of as many cells: {sweep:.2f} s")
        print(f"  {study / sweep:.2f} times, target at most 1.5")


if __name__ == "__main__":
    arguments = parser(__doc__, ["speed", "memory", "steering"])
    arguments.add_argument("text", type=Path)
    arguments.add_argument("--window", type=int, default=256, help="tokens in a window, on both sides")
    arguments.add_argument("--cpu-time", action="store_true", help="count the process's CPU time, for a busy machine")
    given = arguments.parse_args()
    clock = time.process_time if given.cpu_time else time.perf_counter
    book, gpt2 = given.text.read_text(encoding="utf-8"), ip.load(GPT2, device="cpu")
    with ip.options(progress=False):
        if "speed" in given.only:
            speed(gpt2, book, given.window)
        if "steering" in given.only:
            steering(gpt2, book)
    if "memory" in given.only:
        memory(book)
