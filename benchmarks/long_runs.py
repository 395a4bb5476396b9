"""Time and peak memory of generation and capture into a run folder, from 1,400 to 14,000 questions.

    python benchmarks/long_runs.py QUESTIONS

The model is small and random. Each size runs in a process of its own.
"""

import argparse
import multiprocessing
import tempfile
from pathlib import Path

import torch
import transformers as hf
from timing import timed, with_peak

import interp as ip


def measure(source, n):
    ip.options(progress=False)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 4096, "num_hidden_layers": 2, "num_attention_heads": 2}
    plain = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=50257, **sizes))
    model = ip.load(plain, tokenizer="openai-community/gpt2")
    questions = ip.sample(ip.read_questions(source, on_error="drop"), n)
    with tempfile.TemporaryDirectory() as folder:

        def work():
            answers, generating = timed(lambda: ip.answer(model, questions, max_new_tokens=4, folder=folder))
            return generating, timed(lambda: ip.capture(model, answers, "neuron", at="answer", folder=folder))[1]

        (generating, capturing), before, peak = with_peak(work)
        disk = sum(path.stat().st_size for path in Path(folder).rglob("*.safetensors"))
    print(f"{len(questions):,} questions: generation {generating:.1f} s, capture {capturing:.1f} s, ", end="")
    print(f"peak {peak / 1e9:.2f} GB ({(peak - before) / 1e6:+.0f} MB), {disk / 1e6:.0f} MB on disk", flush=True)
    return generating + capturing, peak


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("questions")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        small, large = (pool.apply(measure, (parser.parse_args().questions, n)) for n in (1400, 14000))
    print(
        f"  time grows {large[0] / small[0]:.1f}x, and peak memory by {large[1] / small[1] - 1:.0%}, target under 25%"
    )
