"""Figures of `patch`, `knockout` and `sweep`: lines by layer, and heatmaps."""

import itertools
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from interp.errors import InterpError, check_choice
from interp.figures.registry import figure
from interp.figures.style import DIVERGING, GREY, PALETTE, curve, layer_axis, model_name, panels
from interp.results import settings_of
from interp.stats import mean_interval

_LABELS = {
    "delta_p": "ΔP (percentage points)",
    "delta_logp": "Δ log-probability (nats)",
    "kl": "KL of the next token (nats)",
    "delta_logit_diff": "Δ logit difference",
    "recovered": "Share of the logit difference recovered",
    "delta_metric": "Δ metric",
}
_MOST_ROWS = 24
_MOST_LINES = 8


def auto(results: list[xr.Dataset], *, value: str = "delta_p") -> Figure:
    """Lines where the sweep is by layer or anchor, and a heatmap where it is by position, head or unit."""
    by_line = "layer" in results[0].dims and not {"position", "head", "unit"} & set(results[0].dims)
    return (lines if by_line else heatmap)(results, value=value)


def lines(results: list[xr.Dataset], *, value: str = "delta_p") -> Figure:
    """The mean `value` by layer with its 95% bootstrap band, for each anchor, head or unit, beside any control."""
    drawn, axes = panels(1, len(results), size=(5.0, 3.3), sharey=True)
    for ax, result in zip(axes[0], results, strict=True):
        values = _values(result, value)
        others = values.dims[2:]
        if np.prod(values.shape[2:]) > _MOST_LINES:
            raise InterpError(f"That is more than {_MOST_LINES} lines: choose with .sel({others[-1]}=[...]) first.")
        for index, colour in zip(np.ndindex(values.shape[2:]), itertools.cycle(PALETTE), strict=False):
            where = dict(zip(others, index, strict=True))
            name = ", ".join(
                f"{'' if dim == 'anchor' else f'{dim} '}{values[dim].values[i]}" for dim, i in where.items()
            )
            style: dict[str, Any] = {"color": colour, "marker": ".", "label": name or _subject(result)}
            curve(ax, values["layer"], mean_interval(values.isel(where)), **style)
            if f"control_{value}" in result:
                control = _values(result, f"control_{value}").isel(where)
                label = f"{name}: random tokens" if name else "random tokens"
                curve(ax, values["layer"], mean_interval(control), color=colour if name else GREY, ls="--", label=label)
        ax.axhline(0, color=GREY, linewidth=0.6)
        ax.set(title=_title(result), ylabel=_LABELS[value])
        layer_axis(ax, values["layer"])
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=min(4, len(ax.get_legend_handles_labels()[0])))
    return drawn


def heatmap(results: list[xr.Dataset], *, value: str = "delta_p") -> Figure:
    """The mean `value` of each cell. A dot marks a cell whose 95% bootstrap interval excludes zero, uncorrected."""
    tables = [_table(result, value) for result in results]
    limit = max(float(np.nan_to_num(np.abs(table[0][0])).max()) for table in tables) or 1.0
    rows, columns = (max(table[0][0].shape[axis] for table in tables) for axis in (0, 1))
    size = (float(np.clip(2.2 + 0.27 * columns, 5.2, 14)), float(np.clip(2.0 + 0.16 * rows, 3.4, 8)))
    drawn, axes = panels(1, len(results), size=size)
    for ax, result, ((mean, low, high), y, x) in zip(axes[0], results, tables, strict=True):
        ax.set_facecolor("0.85")
        image = ax.imshow(mean, cmap=DIVERGING, vmin=-limit, vmax=limit, aspect="auto", origin="lower")
        clear = np.argwhere(((low > 0) | (high < 0)) & (np.abs(mean) > 1e-4 * limit))
        strong = np.abs(mean[tuple(clear.T)]) > 0.6 * limit
        ax.scatter(clear[:, 1], clear[:, 0], s=4, c=np.where(strong, "white", "black").tolist(), linewidths=0)
        for axis, (name, labels) in ((ax.yaxis, y), (ax.xaxis, x)):
            ticks = range(0, len(labels), len(labels) // 49 + 1)
            axis.set_ticks(ticks, [labels[tick] for tick in ticks], fontsize=8)
            axis.set_label_text(name)
        ax.tick_params(axis="x", rotation=90 if max(map(len, x[1])) > 2 else 0)
        ax.set_title(_title(result))
    drawn.colorbar(image, ax=axes[0], label=_LABELS[value])
    if any(result.sizes.get("example", 1) > 1 for result in results):
        drawn.supxlabel("Dot: the 95% interval over examples excludes zero, uncorrected", fontsize=8, color="0.3")
    return drawn


for _kind in ("patch", "knockout", "sweep"):
    for _view in (auto, lines, heatmap):
        figure(_kind, _view.__name__)(_view)


def _values(result: xr.Dataset, name: str) -> xr.DataArray:
    if not isinstance(result, xr.Dataset):
        raise InterpError("plot takes the whole result of a sweep: choose the variable with value=.")
    check_choice("value", name.removeprefix("control_"), [one for one in _LABELS if one in result])
    values = result[name]
    values = values.expand_dims([dim for dim in ("example", "layer") if dim not in values.dims])
    return values.transpose("example", "layer", ...)


def _table(result: xr.Dataset, value: str) -> tuple[Any, tuple[str, list[str]], tuple[str, list[str]]]:
    """The mean and interval `(row, column)`, and the name and tick labels of the rows and of the columns."""
    values = _values(result, value)
    others = [str(dim) for dim in values.dims[2:]]
    if not others:
        values, others = values.expand_dims(cell=[""], axis=2), ["cell"]
    across, down = others[0], ["layer", *others[1:]]
    values = values.transpose("example", *down, across)
    found = np.stack(mean_interval(values)).reshape(3, -1, values.sizes[across])
    names = [".".join(map(str, key)) for key in itertools.product(*(values[dim].values for dim in down))]
    title = ".".join(down).capitalize()
    if len(down) > 1 and len(names) > _MOST_ROWS:
        kept = np.sort(np.argsort(-np.nan_to_num(np.abs(found[0])).max(1), kind="stable")[:_MOST_ROWS])
        found, names, title = found[:, kept], [names[i] for i in kept], f"{title} (the {_MOST_ROWS} largest effects)"
    labels = _tokens(result) if across == "position" else [str(label) for label in values[across].values]
    return found, (title, names), ("" if across == "cell" else across.capitalize(), labels)


def _tokens(result: xr.Dataset) -> list[str]:
    """Each position's token, or the first two where examples differ."""
    labels = []
    for position in result["position"].values:
        seen = [token for token in dict.fromkeys(np.ravel(result["token"].sel(position=position))) if token]
        shown = [token.strip(" ").replace("\n", "↵").replace("\t", "→")[:14] or "␣" for token in seen[:2]]
        labels.append(f"{'/'.join(shown)}{'/…' * (len(seen) > 2)}  {position}")
    return labels


def _subject(result: xr.Dataset) -> str:
    settings = settings_of(result)
    if "key" in settings:
        return " and ".join(map(str, settings["key"]))
    return str(result["anchor"].values) if "anchor" in result.coords else str(settings["at"])


def _title(result: xr.Dataset) -> str:
    settings, n = settings_of(result), result.sizes.get("example", 1)
    if result.attrs["kind"] == "knockout":
        query = settings["query"] if isinstance(settings["query"], str | int) else "each anchor"
        what = f"Blocking {'each token' if query == 'each' else query} → {_subject(result)}"
    else:
        what = f"{'Patching' if result.attrs['kind'] == 'patch' else 'Editing'} {settings['site']}"
    window = f", window of {settings['window']}" if settings["window"] > 1 else ""
    return f"{what}{window}\n{model_name(result)} (n = {n:,})"
