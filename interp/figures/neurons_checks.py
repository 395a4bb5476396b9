"""The figures of the two checks on top units: `truth.intervene` and `truth.transfer`."""

import textwrap

import numpy as np
import xarray as xr
from matplotlib.figure import Figure

from interp.figures.neurons import row_names
from interp.figures.registry import figure
from interp.figures.style import BLUE, DIVERGING, GREY, model_name, panels
from interp.results import settings_of

_CONTRASTS = {
    "top": ("top units", BLUE, "o"),
    "random": ("random units", GREY, "s"),
    "top - random": ("difference", "black", "D"),
}


@figure("intervention", "effects")
def effects(results: list[xr.Dataset]) -> Figure:
    """A panel for each result: the change in accuracy and in probability under the top units and under random ones."""
    drawn, axes = panels(1, len(results), size=(5.2, 3.9), sharey=True)
    for ax, result, name in zip(axes[0], results, row_names(results), strict=True):
        settings, true, n = settings_of(result), int(result["label"].sum()), result.sizes["example"]
        places = np.arange(result.sizes["measure"])
        for shift, (contrast, (label, colour, marker)) in zip((-0.2, 0, 0.2), _CONTRASTS.items(), strict=True):
            one = result.sel(contrast=contrast)
            ax.vlines(places + shift, one["low"], one["high"], color=colour, linewidth=1.2)
            ax.plot(places + shift, one["effect"], marker, color=colour, markersize=5, label=label)
        ax.axhline(0, color=GREY, linewidth=0.6)
        what = "answer" if settings["task"] == "answer" else "right verdict"
        ticks = {
            "accuracy": f"Accuracy\nfrom {float(result['correct'].sel(condition='unedited').mean()):.0%}\nn = {n:,}",
            "p": f"P({what})\nall\nn = {n:,}",
            "p_true": f"P({what})\ntrue\nn = {true:,}",
            "p_false": f"P({what})\nfalse\nn = {n - true:,}",
        }
        ax.set_xticks(places, [ticks[measure] for measure in result["measure"].values], fontsize=8)
        ax.set_title(f"{name}\n{settings['top']} units of {settings['site']} × {settings['factor']:g}".strip())
    axes[0, 0].set_ylabel("Change (points), 95% interval")
    drawn.legend(*axes[0, 0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return drawn


@figure("transfer", "matrix")
def matrix(results: list[xr.Dataset]) -> Figure:
    """A panel for each result: held-out AUROC by the data set that chose the units and the one that tests them."""
    most = max(result.sizes["source"] for result in results)
    drawn, axes = panels(1, len(results), size=(2.6 + 1.15 * most, 1.7 + 0.8 * most))
    for ax, result in zip(axes[0], results, strict=True):
        image = ax.imshow(result["auroc"], cmap=DIVERGING, vmin=0, vmax=1, aspect="auto")
        for row, column in np.ndindex(result["auroc"].shape):
            cell = result.isel(source=row, target=column)
            auroc, low, high = (float(cell[f"auroc{end}"]) for end in ("", "_low", "_high"))
            style = {"ha": "center", "color": "white" if abs(auroc - 0.5) > 0.3 else "black"}
            ax.text(column, row - 0.08, f"{auroc:.2f}", va="bottom", fontsize=11, **style)
            detail = f"[{low:.2f}, {high:.2f}]\nrandom {float(cell['random_auroc'].mean()):.2f}"
            ax.text(column, row - 0.02, detail, va="top", fontsize=7.5, **style)
        names = result["source"].values
        wrapped = [textwrap.fill(name.replace("_", " "), 14) for name in names]
        sizes = [int((result["held_out"] & (result["data_set"] == name)).sum()) for name in names]
        ax.set_xticks(range(len(names)), [f"{name}\nn = {n:,}" for name, n in zip(wrapped, sizes, strict=True)])
        ax.set_yticks(range(len(names)), wrapped)
        ax.set(xlabel="Reported on the held-out examples of", ylabel="Units chosen on")
        ax.set_title(f"{model_name(result)}\ntop {result.sizes['rank']} units, and as many at random".strip())
    drawn.colorbar(image, ax=axes[0], label="AUROC [95% interval]", aspect=30)
    return drawn
