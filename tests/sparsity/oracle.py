"""Prompts, and their activations from plain transformers, one at a time."""

import functools

import torch

import interp as ip
from tests import tiny

PROMPTS = ip.Prompts.from_template(
    "Nigeria borders Niger.\nQ: {question}", [{"question": text} for text in [*tiny.CORPUS, "Who wrote Hamlet?"]]
)
plain = functools.cache(tiny.plain)


def forward(ids, layer=0, family="llama3", **options):
    """The output of one MLP's activation function, and the log-probabilities."""
    model, kept = plain(family), []
    module = model.transformer.h[layer].mlp.act if family == "gpt2" else model.model.layers[layer].mlp.act_fn
    with module.register_forward_hook(lambda *args: kept.append(args[2][0])), torch.no_grad():
        ids = torch.as_tensor(ids)[None]
        logits = model(ids, attention_mask=torch.ones_like(ids), **options).logits[0]
    return kept[0].double().numpy(), logits.double().log_softmax(-1).numpy()


def gates(prompts=PROMPTS, layer=0):
    return [forward(example.ids, layer)[0] for example in tiny.model().encode(prompts)]


def with_fillers(example, token, count):
    """The ids with fillers before the question, and where it started."""
    start, ids = int(example.at("question")[0]), example.ids.tolist()
    return ids[:start] + [token] * count + ids[start:], start
