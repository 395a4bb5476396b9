"""The heads of Wang et al. 2022 in GPT-2, each under the corruption that should expose it."""

import numpy as np
import pandas as pd
import pytest
import transformers as hf

import interp as ip
from tests.patching import ioi_circuit

pytestmark = [pytest.mark.pretrained, pytest.mark.thorough]

NAMES = ["Mary", "John", "Tom", "James", "Dan", "Sarah", "Martin", "Amy", "Paul", "Kate", "Alice", "Mark"]


ROWS = [{"io": NAMES[i], "s": NAMES[i + 1], "x": NAMES[i - 3], "y": NAMES[i - 4], "z": NAMES[i - 5]} for i in range(8)]


def prompts(receiver, other, giver):
    pairs = [(row[receiver], row[other])[:: 1 if number % 2 else -1] for number, row in enumerate(ROWS)]
    return [
        f"When {a} and {b} went to the store, {row[giver]} gave a drink to"
        for (a, b), row in zip(pairs, ROWS, strict=True)
    ]


def ranked(model, base, source):
    """Heads by what their output at the last token does to the logit difference, lowest first."""
    target, contrast = ([f" {row[name]}" for row in ROWS] for name in ("io", "s"))
    found = ip.patch(model, base=base, source=source, target=target, contrast=contrast, site="head", at="last")
    return list(found["delta_logit_diff"].mean("example").to_series().sort_values().index)


def test_restoring_among_three_new_names_finds_the_name_movers_and_the_negative_heads(pretrained):
    heads = ranked(pretrained("openai-community/gpt2"), prompts("x", "y", "z"), prompts("io", "s", "s"))
    assert heads[::-1][:3] == [(9, 9), (9, 6), (10, 0)]
    assert heads[:2] == [(10, 7), (11, 10)]


def test_corrupting_with_another_giver_finds_the_s_inhibition_heads(pretrained):
    heads = ranked(pretrained("openai-community/gpt2"), prompts("io", "s", "s"), prompts("io", "s", "io"))
    assert {(7, 9), (8, 6), (8, 10)} <= set(heads[:4])


def test_the_circuit_with_other_heads_at_their_means_equals_plain_hooks(pretrained, shared_data):
    rows = pd.read_csv(shared_data / "ioi" / "ioi_200.csv")
    shared_templates = rows[rows.duplicated("template", keep=False)].sort_values("template")
    rows = pd.concat([shared_templates[:4], rows[:4]]).reset_index(drop=True)
    model, plain = pretrained("openai-community/gpt2"), hf.AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    found = ioi_circuit.with_interp(model, rows).sel(variant="circuit")
    assert len({len(example) for example in model.encode(list(rows["clean"]))}) > 1
    np.testing.assert_allclose(found, ioi_circuit.with_hooks(plain, model.tokenizer, rows), atol=1e-4)
