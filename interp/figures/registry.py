"""`plot`, which picks a figure by the kind of result."""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import matplotlib as mpl
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.text import Text

from interp.errors import InterpError, check_choice
from interp.figures.style import RC

Draw = TypeVar("Draw", bound=Callable[..., Figure])

_VIEWS: dict[str, dict[str, Callable[..., Figure]]] = {}


def figure(kind: str, view: str) -> Callable[[Draw], Draw]:
    """Register `draw(results, **options)` as a view of `kind`. A kind's first view is its default."""

    def register(draw: Draw) -> Draw:
        _VIEWS.setdefault(kind, {})[view] = draw
        return draw

    return register


def views(kind: str) -> dict[str, Callable[..., Figure]]:
    """The views of a kind of result, by name, the default first."""
    for module in pkgutil.iter_modules([str(Path(__file__).parent)]):
        importlib.import_module(f"{__package__}.{module.name}")
    return _VIEWS.get(kind, {})


def plot(*results: xr.Dataset | xr.DataArray, view: str | None = None, **options: Any) -> Figure:
    """Draw results of one kind, with a panel for each model.

        ip.plot(small, large).savefig("pathways.pdf")

    `view` picks another figure of the same result, and `options` go to that figure. The figure is not registered with
    pyplot, so a notebook shows it once, as the value of a cell.
    """
    if not results or not all(isinstance(r, xr.Dataset | xr.DataArray) and "kind" in r.attrs for r in results):
        raise InterpError("plot takes one or more results of interp, each with attrs['kind'], as separate arguments.")
    kinds = list(dict.fromkeys(result.attrs["kind"] for result in results))
    if len(kinds) > 1:
        raise InterpError(f"plot takes results of one kind, but got {', '.join(kinds)}: plot each kind on its own.")
    available = views(kinds[0])
    if not available:
        raise InterpError(f"A {kinds[0]!r} result has no figure: use xarray's own .plot() on it.")
    view = view or next(iter(available))
    check_choice("view", view, available)
    accepted = list(inspect.signature(available[view]).parameters)[1:]
    for option in options:
        check_choice(f"option of the {view!r} view", option, ["view", *accepted])
    with mpl.rc_context(RC):
        drawn = available[view](list(results), **options)
    # Tokens and names are the user's text: a pair of dollar signs in them is not TeX.
    for text in drawn.findobj(Text):
        if "$" in text.get_text() and "\\mathdefault" not in text.get_text():
            text.set_parse_math(False)
    return drawn
