"""Where each head looks."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from einops import einsum, rearrange
from jaxtyping import Float
from torch import Tensor

from interp.errors import warn
from interp.experiments import Experiment, Folder, Inputs, Outcome, Read, Where, origin_of, with_table
from interp.heads.patterns import Pattern, masks_of, repeated_tokens, with_builtin
from interp.model import Examples, Model
from interp.model.windows import first_visible
from interp.prompts import Tokens
from interp.results import settings_of, stamp
from interp.stats import mean_interval


def attention_scores(
    model: Model,
    prompts: Examples | None = None,
    *,
    patterns: Mapping[str, Pattern] | None = None,
    layers: int | Iterable[int] | None = None,
    sequences: int = 10,
    length: int = 50,
    seed: int = 0,
    folder: Folder = None,
) -> xr.DataArray:
    """The share of each head's attention that falls where a role would put it.

        ip.heads.attention_scores(model).sel(role="induction")

    A role marks some keys for each query: the `previous_token`, earlier copies of the query (`duplicate_token`), the
    tokens after those (`induction`), the query (`self`) or the first token (`sink`). The score is the attention on the
    marked keys, averaged over the queries after the first that have any, and then over examples. Without `prompts`
    those are `sequences` runs of `length` random tokens, each run given twice. `patterns` adds roles, by name: each
    is a function from an example's ids and token texts to a boolean `(query, key)` array.

    Returns `(role, layer, head)`, with the coordinates `low` and `high`, a 95% interval over examples.
    `layer_uniform(role, layer)` is the score of equal attention to every token that a layer can see, which is fewer
    under a sliding window, and `uniform(role)` is its mean over the layers. A role that marks no key at all is NaN.

    Where a head looks says nothing of whether the model uses what it finds: see `ablation_check`.
    """
    each = attention_by_example(
        model, prompts, patterns=patterns, layers=layers, sequences=sequences, length=length, seed=seed, folder=folder
    )
    by_layer = [mean_interval(each["score"].isel(layer=row), seed=seed) for row in range(each.sizes["layer"])]
    mean, low, high = rearrange(np.array(by_layer), "layer end role head -> end role layer head")
    if absent := each["role"].values[np.isnan(mean).all((1, 2))].tolist():
        warn(f"No example has a token for {', '.join(absent)} to look at, so those scores are NaN: use other text.")
    dims = ("role", "layer", "head")
    coords: dict[str, Any] = {name: each[name].values for name in dims}
    coords |= {"low": (dims, low), "high": (dims, high), "uniform": ("role", mean_interval(each["uniform"])[0])}
    coords["layer_uniform"] = dims[:2], each["layer_uniform"].mean("example").values
    result = xr.DataArray(mean, coords, dims, name="score")
    return stamp(result, "attention_scores", each.attrs, seed=seed, **settings_of(each))


def attention_by_example(
    model: Model,
    prompts: Examples | None = None,
    *,
    patterns: Mapping[str, Pattern] | None = None,
    layers: int | Iterable[int] | None = None,
    sequences: int = 10,
    length: int = 50,
    seed: int = 0,
    folder: Folder = None,
) -> xr.Dataset:
    """`attention_scores` before the mean over examples.

    Returns `score(example, role, layer, head)`, with `uniform` and the number of scored `queries`, both
    `(example, role)`, and `layer_uniform(example, role, layer)`. A role that marks no key in an example is NaN there.
    """
    roles, chosen = with_builtin(patterns), model.layers(layers)
    inputs = Inputs.unedited(model, repeated_tokens(model, sequences, length, seed) if prompts is None else prompts)
    masks: dict[int, Any] = {}  # of the examples in flight

    def attended(pattern: Float[Tensor, "query head key"], example: int) -> Float[Tensor, "role head"]:
        if example not in masks:
            masks[example] = masks_of(roles, inputs.examples[example], model.tokenizer)
        return einsum(torch.from_numpy(masks[example]).to(pattern), pattern, "role q k, q head k -> role head")

    def row(outcome: Outcome) -> dict[str, Any]:
        keys = masks.pop(outcome.example).sum(-1)  # (role, query)
        queries = (keys > 0).sum(-1)
        divisor = np.where(queries > 0, queries, np.nan)
        score = rearrange(outcome.reads["attended"], "layer role head -> role layer head") / divisor[:, None, None]
        uniform = keys @ (1 / np.arange(1, keys.shape[1] + 1)) / divisor  # of a layer without a window
        return {"score": score.astype(np.float32), "queries": queries, "uniform": uniform}

    settings: dict[str, Any] = {"roles": list(roles), "patterns": list((patterns or {}).values()), "layers": chosen}
    settings |= {"sequences": sequences, "length": length} if prompts is None else {"examples": len(inputs.examples)}
    reads = {"attended": Read(Where("pattern", layers=chosen, at="all"), fn=attended)}
    experiment = Experiment(model, inputs, reads=reads)
    stored = experiment.tabulate(row, folder=folder, stage="attention-scores", settings=settings)
    coords: dict[str, Any] = {"example": np.arange(len(experiment)), "role": list(roles), "layer": list(chosen)}
    coords["head"] = np.arange(model.n_heads)
    by_layer = _uniform_by_layer(model, inputs.examples, roles, chosen, np.asarray(stored["uniform"]))
    variables = {
        "uniform": (("example", "role"), by_layer.mean(-1)),
        "queries": (("example", "role"), np.asarray(stored["queries"])),
        "layer_uniform": (("example", "role", "layer"), by_layer),
    }
    result = with_table(xr.Dataset({"score": (tuple(coords), stored["score"]), **variables}, coords), inputs.table)
    return stamp(result, "attention_by_example", origin_of(model, inputs), seed=seed, **settings)


def _uniform_by_layer(
    model: Model,
    examples: Sequence[Tokens],
    roles: Mapping[str, Pattern],
    layers: Sequence[int],
    unwindowed: Float[np.ndarray, "example role"],
) -> Float[np.ndarray, "example role layer"]:
    """The score of equal attention to all that each layer sees."""
    uniform = np.repeat(unwindowed[..., None], len(layers), axis=-1)
    first_keys = first_visible(model, max(map(len, examples)))
    windows, window_of = np.unique([first_keys[layer] for layer in layers], axis=0, return_inverse=True)
    for row, example in enumerate(examples):
        own, positions = windows[:, : len(example)], np.arange(len(example))
        if own.any():
            masks = masks_of(roles, example, model.tokenizer)
            queries = masks.any(-1).sum(-1)
            totals = [(masks & (positions >= first[:, None])).sum(-1) @ (1 / (positions + 1 - first)) for first in own]
            uniform[row] = (totals / np.where(queries > 0, queries, np.nan))[window_of].T
    return uniform
