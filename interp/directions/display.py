"""Top examples as coloured tokens, and a study's replies side by side."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Int

from interp.errors import InterpError
from interp.prompts.display import token_texts, visible
from interp.results import settings_of
from interp.views import Line, Tables, line_table, text_table

_SHOWN = 5  # units, in a notebook
_BROKEN = "\N{REPLACEMENT CHARACTER}"  # what part of a character decodes to
_ESCAPE = "\\x"  # and how `token_texts` writes it


class TopExamples(xr.Dataset):
    """What `top_examples` returns: a Dataset that a notebook shows as coloured tokens."""

    __slots__ = ()

    def to_dataframe(self, dim_order: Sequence[Hashable] | None = None) -> pd.DataFrame:
        """A row for each top example: its `example`, `position`, `activation`, `token`, and the `context` around it."""
        if not _has_examples(self):
            return super().to_dataframe(dim_order)
        columns = {name: self[name].variable for name in ("example", "position", "activation")}
        columns |= {"token": self["token"].sel(offset=0).variable, "context": self["token"].sum("offset").variable}
        table = xr.Dataset(columns, {dim: self[dim].values for dim in self["example"].dims})
        return (table if table.dims else table.expand_dims("rank")).to_dataframe(dim_order)

    def _repr_html_(self) -> str:
        if not _has_examples(self):
            return super()._repr_html_()
        if self.sizes.get("unit", 1) <= _SHOWN:
            return show_examples(self).html
        more = f"<div>… and {self.sizes['unit'] - _SHOWN:,} more units: choose with .sel(unit=…)</div>"
        return show_examples(self.isel(unit=slice(_SHOWN))).html + more


def show_examples(result: xr.Dataset) -> Tables:
    """A result of `top_examples` as coloured tokens, an example a line.

        ip.show_examples(ip.open_result("neurons.nc").sel(unit=[131, 2070])).save("neurons.html")

    It serves for a result that was saved, too.
    """
    if not isinstance(result, xr.Dataset) or not _has_examples(result):
        raise InterpError("show_examples takes a result of top_examples, with all its variables and the offset 0.")
    settings = settings_of(result)
    place = f"{settings['site']} in layer {settings['layer']}"
    place += "" if settings["head"] is None else f", head {settings['head']}"
    units = [result.isel(unit=row) for row in range(result.sizes["unit"])] if "unit" in result.dims else [result]
    tables = []
    for one in units:
        notes = {"Not zero": f"at {100 * float(one['density']):.3g}% of {settings['tokens']:,} tokens"}
        for label, name in (("Promotes", "promoted"), ("Suppresses", "suppressed")):
            notes |= (
                {label: ", ".join(f"“{visible(token)}”" for token in one[name].values.tolist())} if name in one else {}
            )
        sections = {f"{'Largest' if settings['largest'] else 'Smallest'} (activation, text:position)": _lines(one, "")}
        for share in np.ravel(one["quantile"]) if "control_example" in one and "quantile" in one.coords else ():
            near = one.sel(quantile=share) if "quantile" in one.dims else one
            sections[f"Near quantile {share:g}"] = _lines(near, "control_")
        name = f"norm of head {int(one['unit'])}" if settings["whole_heads"] else f"unit {int(one['unit'])}"
        tables.append(line_table(f"{place}, {name}", notes, sections))
    return Tables(f"Top examples of {place}", tables)


def show_replies(study: xr.Dataset) -> Tables:
    """The replies of a steering or projection study.

        ip.show_replies(study.sel(layer=12))

    There is a table for each prompt, with the replies under the direction beside those under a control.
    """
    if not isinstance(study, xr.Dataset) or "reply" not in study:
        raise InterpError("show_replies takes a steering or projection study that was run with replies= above 0.")
    study = study if "asked" in study.dims else study.expand_dims("asked")
    columns = {"Direction": "reply"} | ({"Control": "control_reply"} if "control_reply" in study else {})
    dims = [dim for dim in study["reply"].dims if dim != "asked"]
    tables = []
    for row in range(study.sizes["asked"]):
        one = study.isel(asked=row)
        rows = []
        for index in np.ndindex(*(one.sizes[dim] for dim in dims)):
            cell = one.isel(dict(zip(dims, index, strict=True)))
            label = ", ".join(f"{dim} {cell[dim].item():g}" for dim in ("layer", "strength") if dim in cell.coords)
            rows.append([label, *(cell[name].item() for name in columns.values())])
        notes = {"Prompt": one["asked_text"].item(), "Without an edit": one["base_reply"].item()}
        tables.append(text_table(f"Example {int(one['asked'])}", notes, ["", *columns], rows))
    return Tables("Replies", tables)


def context_texts(ids: Int[np.ndarray, "... offset"], marked: int, tokenizer: Any) -> np.ndarray:
    """Each token as text, and "" for the id −1.

    Where several tokens spell a character, it goes to the last of them, or to the one at `marked`, and the rest get "".
    """
    rows = ids.reshape(-1, ids.shape[-1])
    distinct, again = np.unique(rows.clip(0), return_inverse=True)
    own = token_texts(distinct, tokenizer)
    texts = np.array(own, dtype=object)[again].reshape(rows.shape)
    texts[rows < 0] = ""
    pairs = zip(distinct.tolist(), own, strict=True)
    broken = np.array([_ESCAPE in text and _BROKEN in tokenizer.decode([one]) for one, text in pairs])
    edges = np.diff((broken[again].reshape(rows.shape) & (rows >= 0)).astype(int), prepend=0, append=0)
    for (row, start), (_, stop) in zip(np.argwhere(edges > 0), np.argwhere(edges < 0), strict=True):
        if _BROKEN not in (whole := tokenizer.decode(rows[row, start:stop].tolist())):
            texts[row, start:stop] = ""
            texts[row, marked if start <= marked < stop else stop - 1] = whole
    return texts.reshape(ids.shape)


def _lines(one: xr.Dataset, prefix: str) -> list[Line]:
    """A line for each example at which the unit is not zero."""
    names = ("example", "position", "activation", "token", "token_activation")
    columns = [one[prefix + name].values for name in names]
    parts: Any = zip(*columns, strict=True) if columns[0].ndim else [columns]
    marked = one["offset"].values.tolist().index(0)
    return [
        Line(f"{activation:.3g}  {example}:{position}", tokens, values, marked)
        for example, position, activation, tokens, values in parts
        if example >= 0 and activation
    ]


def _has_examples(result: xr.Dataset) -> bool:
    names = {"example", "position", "activation", "token", "token_activation", "density"}
    return names <= set(result) and 0 in result.indexes.get("offset", ()) and "settings" in result.attrs
