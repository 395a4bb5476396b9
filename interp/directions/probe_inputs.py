"""The activations, labels and groups that a probe is given, checked and matched with each other."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
import xxhash
from jaxtyping import Float, Int

from interp.errors import InterpError, check_choice, warn
from interp.stats.examples import Ints, as_groups
from interp.stats.inputs import as_activations, column_of, table_of

_FEWEST_VALUES = 4  # bfloat16 has only 128 numbers between 1 and 2, so one unit's values often coincide


def probe_activations(given: Any) -> xr.DataArray:
    """`(example, ..., unit)`, with a coordinate on each dimension."""
    if isinstance(given, xr.Dataset):
        raise InterpError(f"A probe reads one site: choose a variable of this result, from {list(map(str, given))}.")
    if not isinstance(given, xr.DataArray):
        return as_activations(given).squeeze("layer", drop=True) if np.ndim(given) == 2 else as_activations(given)
    if not {"example", "unit"} <= set(given.dims) or not given.size or given.dtype.kind not in "biuf":
        raise InterpError(f"The activations must be numbers by example and unit, but are {dict(given.sizes)}.")
    if given.dims[0] != "example" or given.dims[-1] != "unit":
        given = given.transpose("example", ..., "unit")
    return given.assign_coords({dim: np.arange(size) for dim, size in given.sizes.items() if dim not in given.coords})


def column(given: xr.DataArray, values: Any, what: str) -> list[Any]:
    """A value for each example of `given`. A DataArray of the same examples is matched by their numbers."""
    examples = given.indexes["example"]
    if isinstance(values, str):
        table = table_of(given)
        check_choice("column", values, map(str, table))
        values = table[values].to_numpy()
    elif isinstance(values, xr.DataArray) and _is_reordered(values.indexes.get("example"), examples):
        values = values.sel(example=examples)
    elif (
        isinstance(values, pd.Series) and _is_reordered(values.index, examples) and not examples.is_monotonic_increasing
    ):
        # A Series may be indexed by example, or by the rows of some other table.
        warn(
            f"The activations' examples have been reordered, but the {what} are a Series and are taken in its own "
            "order: give the name of a column, or an array in the activations' order."
        )
    return column_of(values, given.sizes["example"], what)


def groups_of(given: xr.DataArray, groups: Any) -> Ints:
    if groups is None and len(np.unique(given.coords.get("from_example", 0))) > 1:
        groups = "from_example"  # the draws of one prompt
    keys = None
    if groups is not None:  # a key may be a tuple, such as of a subject and a relation
        keys = pd.Series([tuple(key) if isinstance(key, list) else key for key in column(given, groups, "groups")])
    return as_groups(keys if keys is None else keys.to_numpy(dtype=object), given.sizes["example"])


def checksums(layer: Float[np.ndarray, "example ..."]) -> Ints:
    """One for each example, and 0 for one with so few values that are not zero that others may share them by chance."""
    is_telling = [np.count_nonzero(np.nan_to_num(row)) >= _FEWEST_VALUES for row in layer]
    hashes = np.array([xxhash.xxh3_64_intdigest(row.tobytes()) for row in layer], dtype=np.uint64)
    return np.where(is_telling, hashes.view(np.int64), 0)


def warn_of_repeats(by_layer: Int[np.ndarray, "layer example"], groups: Ints) -> None:
    """From the `checksums` of each layer. A probe that was fitted on one copy of an example remembers its label."""
    filled = by_layer.any(0)
    grouped, distinct = (
        np.unique(one[:, filled], axis=1).shape[1] for one in (np.vstack([by_layer, groups]), by_layer)
    )
    if grouped > distinct:
        warn(
            f"{grouped - distinct} of {len(groups)} examples repeat another's activations, so a probe is scored on "
            "what it was fitted on: pass groups=."
        )


def _is_reordered(own: pd.Index | None, examples: pd.Index) -> bool:
    if own is None or not own.is_unique or len(own) != len(examples) or own.equals(examples):
        return False
    return set(own) == set(examples)
