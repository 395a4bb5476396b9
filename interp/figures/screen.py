"""How a figure reaches a notebook, a window or a file: once, and without piling up in pyplot."""

import contextvars
import functools
import io
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib as mpl
import matplotlib.pyplot as plt
from matplotlib._pylab_helpers import Gcf
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from interp.progress import notebook_shell

MOST_OPEN = 12  # pyplot warns of a leak at 20, and the user's own figures need room too
_TRUETYPE: dict[Any, int] = {"pdf.fonttype": 42, "ps.fonttype": 42}  # publishers refuse the default, Type 3
_off_screen = contextvars.ContextVar("off_screen", default=False)


@contextmanager
def off_screen() -> Iterator[None]:
    """Figures that `plot` makes in this block are not given to pyplot, so they appear only if you display them."""
    token = _off_screen.set(True)
    try:
        yield
    finally:
        _off_screen.reset(token)


class CellFigure(Figure):
    """A figure that `plot` made. A notebook can show it even if pyplot has never been used."""

    saved = False

    def tight_layout(self, **options: Any) -> None:
        """Nothing while the figure lays itself out: matplotlib's would drop the room for its legend and colour bar."""
        if not self.get_constrained_layout():
            super().tight_layout(**options)

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def new_figure(size: tuple[float, float]) -> Figure:
    # pyplot's windows belong to the main thread.
    if _off_screen.get() or threading.current_thread() is not threading.main_thread():
        return CellFigure(figsize=size, layout="constrained")
    _release_oldest()
    return plt.figure(FigureClass=CellFigure, figsize=size, layout="constrained")


def adopt(figure: Figure) -> None:
    """Make a figure, ours or the user's, appear once in a notebook and save TrueType fonts."""
    methods: dict[str, Any] = {"_repr_mimebundle_": _being_displayed, "show": _show, "savefig": _savefig}
    vars(figure).update({name: functools.partial(method, figure) for name, method in methods.items()})


def _open_figures() -> list[Figure]:
    """pyplot's figures, the least recently used first."""
    return [manager.canvas.figure for manager in Gcf.get_all_fig_managers()]


def _release_oldest() -> None:
    """Keep a long loop from filling pyplot. A released figure can still be changed and saved."""
    ours = [figure for figure in _open_figures() if isinstance(figure, CellFigure)]
    for figure in ours[: max(0, len(ours) + 1 - MOST_OPEN)]:
        if _is_inline() and mpl.is_interactive():
            figure.show()
        awaits_its_window = figure.canvas.required_interactive_framework or (notebook_shell() and not _is_inline())
        if figure.saved or not awaits_its_window:
            plt.close(figure)


def _is_inline() -> bool:
    return bool(notebook_shell()) and "inline" in mpl.get_backend()


def _being_displayed(figure: Figure, **_: Any) -> dict[str, Any]:
    """The inline backend shows every open figure at the end of the cell, so one that is shown sooner is closed."""
    if _is_inline() and figure in _open_figures():
        from matplotlib_inline.backend_inline import InlineBackend, flush_figures

        if InlineBackend.instance().close_figures:
            plt.close(figure)
            if getattr(notebook_shell().displayhook, "msg", None):  # the cell's value comes after its other figures
                flush_figures()
    return {}


def _show(figure: Figure, warn: bool = True) -> None:
    if _is_inline():
        from IPython.display import display

        display(figure)
    else:
        type(figure).show(figure, warn)


def _savefig(figure: Figure, fname: Any, **options: Any) -> None:
    vars(figure)["saved"] = True
    if isinstance(fname, PdfPages) and not fname.get_pagecount():
        _truetype_until_closed(fname)
    is_another_type = isinstance(fname, PdfPages) and "close" not in vars(fname)  # begun with the user's own figure
    with mpl.rc_context({} if is_another_type else _TRUETYPE):
        type(figure).savefig(figure, fname, **options)


def _truetype_until_closed(pages: PdfPages) -> None:
    """PdfPages embeds its fonts when it closes, and text is garbled unless every page was drawn for that type."""
    before, close, save = mpl.rcParams["pdf.fonttype"], pages.close, pages.savefig
    mpl.rcParams["pdf.fonttype"] = _TRUETYPE["pdf.fonttype"]  # for the user's own `figure.savefig(pages)`

    def close_and_restore() -> None:
        try:
            mpl.rc_context(_TRUETYPE)(close)()
        finally:
            mpl.rcParams["pdf.fonttype"] = before

    vars(pages).update(close=close_and_restore, savefig=mpl.rc_context(_TRUETYPE)(save))
