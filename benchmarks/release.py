"""Sweeps beside those of an earlier commit, by default the first release. Run it in a clone of the repository.

    python benchmarks/release.py [--only narrow gpt2] [--commit f066d53]

On a model 32 wide the arithmetic is next to nothing, so the time is what the host spends on each cell, which is what
limits a GPU. Each commit runs in a process of its own. They take turns, since a machine's speed drifts, and the best
time of each sweep counts.
"""

import json
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers as hf
from sweeps import GPT2, indirect_objects
from timing import parser, timed

import interp as ip
from interp.prompts import Tokens

ROOT = Path(__file__).resolve().parents[1]
ROUNDS = 3


def narrow_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 6, "num_attention_heads": 4}
    return ip.load(hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(vocab_size=512, **sizes)), tokenizer=GPT2)


def narrow_task(n):
    """Pairs of prompts of 15 tokens that differ in the eleventh. The target is one of the first 512 tokens of GPT-2."""
    base = torch.randint(512, (n, 15), generator=torch.Generator().manual_seed(0)).numpy()
    source = base.copy()
    source[:, 10] = (source[:, 10] + 1) % 512
    return {"base": [Tokens(ids) for ids in base], "source": [Tokens(ids) for ids in source], "target": " the"}


def sweeps_of(model, task, n_units):
    base, score, mean = task["base"], {"target": task["target"]}, ip.ablate("head", "mean")
    return {
        "patch each position": lambda: ip.patch(model, **task),
        "patch each head": lambda: ip.patch(model, **task, site="head", at="all"),
        "knock out each head": lambda: ip.knockout(model, base, key=2, heads="each", **score),
        "ablate each head": lambda: ip.sweep(model, base, mean, at="last", heads="each", **score),
        "ablate each neuron": lambda: ip.sweep(model, base, ip.ablate("neuron"), at="last", units=n_units, **score),
    }


def measure_this_commit(parts):
    """Prints the cells and the seconds of each sweep, as JSON."""

    warnings.simplefilter("ignore")
    ip.options(progress=False)
    found = {}
    for part in parts:
        if part == "narrow":
            sweeps, repeats = sweeps_of(narrow_model(), narrow_task(40), range(64)), 2
        else:
            sweeps, repeats = sweeps_of(ip.load(GPT2, device="cpu"), indirect_objects(2), range(8)), 2
        for name, sweep in sweeps.items():
            result, seconds = timed(sweep, repeats)
            found[f"{part}: {name}"] = result["delta_p"].size * (1 + ("control_delta_p" in result)), seconds
    print(json.dumps(found))


def measure_in(tree, parts):
    command = [sys.executable, __file__, "--worker", "--only", *parts]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(tree)}, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def compare(commit, parts):
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.run(["git", "archive", commit, "interp"], cwd=ROOT, stdout=subprocess.PIPE, check=True)
        subprocess.run(["tar", "-x", "-C", earlier], input=archive.stdout, check=True)
        rounds = [(measure_in(earlier, parts), measure_in(ROOT, parts)) for _ in range(ROUNDS)]
    before, now = ({name: min(one[name] for one in side) for name in side[0]} for side in zip(*rounds, strict=True))
    for name, (cells, seconds) in now.items():
        then = before[name][1]
        print(f"{name}: {cells / then:,.0f} cells a second, now {cells / seconds:,.0f}: {then / seconds:.2f}x")
    for part in parts:
        then, seconds = (sum(one[name][1] for name in one if name.startswith(part)) for one in (before, now))
        print(f"{part}, all five: {then:.1f} s, now {seconds:.1f} s: {then / seconds:.2f}x")


if __name__ == "__main__":
    arguments = parser(__doc__, ["narrow", "gpt2"])
    arguments.add_argument("--commit", default="f066d53")
    arguments.add_argument("--worker", action="store_true", help="time only the interp that Python finds")
    given = arguments.parse_args()
    measure_this_commit(given.only) if given.worker else compare(given.commit, given.only)
