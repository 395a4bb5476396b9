"""What `plot` does to every figure once its view has drawn it."""

import math
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont
from matplotlib.text import Text

from interp.errors import InterpError
from interp.figures.canvas import Canvas, Request, titles
from interp.figures.layouts import keep_fitted
from interp.figures.parts import named_ticks, owned, texts
from interp.figures.screen import adopt
from interp.figures.theme import SIZE_SETTINGS, follow_colours, follow_sizes
from interp.views.glyphs import drawable

_LETTER_WIDTH, _LINE_HEIGHT = 0.07, 0.17  # inches, in a title of the usual size


def finish(canvas: Canvas, request: Request, own: dict[str, Any], headline: str) -> Figure:
    """Apply the `request`'s title and colour limits and the user's `own` rcParams, and keep the text whole.

    The `headline` stands above the panels, unless the user has a title of their own.
    """
    if request.clim is not None:
        _limit_colours(canvas, request.clim)
    for ax in canvas.axes:
        if ax.images:  # a style's grid would run through the middle of each cell
            ax.grid(False)
    _label_stacked_panels(canvas)
    _title_stacked_columns(canvas)
    if request.title is None and not (canvas.whole and canvas.host.get_suptitle()):
        _write_above(canvas, f"{headline}\n{canvas.heading}".strip())
    _keep_as_text(canvas)
    _restore_titles(canvas)
    if request.title is not None:  # after that, since the user's title may hold TeX
        if len(canvas.axes) == 1:
            canvas.axes[0].set_title(request.title, parse_math=True)
        else:
            _write_above(canvas, request.title)
    follow_sizes(texts(canvas), own)
    if not any(ax.collections and ax.images for ax in canvas.axes):  # a heatmap's marks contrast with its cells
        follow_colours((artist for part in owned(canvas) for artist in part.findobj()), own)
    # Among the user's own axes, the fonts stay as large as their neighbours'.
    keep_fitted(canvas, may_shrink=canvas.whole and not any(name in own for name in SIZE_SETTINGS))
    adopt(canvas.root)
    return canvas.root


def _write_above(canvas: Canvas, text: str) -> None:
    if text and canvas.has_margins:
        canvas.host.suptitle(text)
        lines = sum(math.ceil(len(line) * _LETTER_WIDTH / canvas.get_figwidth()) for line in text.split("\n"))
        canvas.set_figheight(canvas.get_figheight() + lines * _LINE_HEIGHT)
    elif text:
        title = _title_of(canvas.axes[0])
        title.set_text(f"{text}\n{title.get_text()}".strip())


def _title_of(ax: Axes) -> Text:
    """The title that `set_title` writes, which a style may have moved to one side."""
    return titles(ax)[("center", "left", "right").index(mpl.rcParams["axes.titlelocation"])]


def _restore_titles(canvas: Canvas) -> None:
    """A panel that the user had titled keeps that title, and gets no other."""
    for own in canvas.users_titles.values():
        for title, words, font in own:
            title.set(text=words, fontproperties=font, parse_math=mpl.rcParams["text.parse_math"])


def _limit_colours(canvas: Canvas, limits: tuple[float, float]) -> None:
    scales = [one for ax in canvas.axes for one in (*ax.images, *ax.collections) if one.get_array() is not None]
    if not scales:
        raise InterpError("This figure has no colour scale for clim= to set: choose a view that is a heatmap.")
    for scale in (*scales, *(bar.mappable for bar in canvas.colorbars)):
        scale.set_clim(*limits)


def _label_stacked_panels(canvas: Canvas) -> None:
    """Panels side by side share the first one's y label. One that has come to start a row needs its own."""
    for ax in canvas.axes:
        place = ax.get_subplotspec()
        if place is not None and place.is_first_col() and not ax.get_ylabel():
            siblings = ax.get_shared_y_axes().get_siblings(ax)
            before = [one for one in canvas.axes[: canvas.axes.index(ax)] if one in siblings and one.get_ylabel()]
            if before:
                ax.set_ylabel(before[-1].get_ylabel())


def _title_stacked_columns(canvas: Canvas) -> None:
    """A column's title is on its top panel. Once columns no longer stand side by side, each panel needs it."""
    top, *lower = canvas.grid
    place = top[0].get_subplotspec()
    if canvas.whole and place.get_gridspec().ncols < len(top):
        for row in [row for row in lower if not any(_title_of(ax).get_text() for ax in row)]:
            for ax, first in zip(row, top, strict=True):
                ax.set_title(_title_of(first).get_text())


def _keep_as_text(canvas: Canvas) -> None:
    """Tokens and names are the user's text: a pair of dollar signs in them is not TeX, and no letter is a box."""
    for ax in canvas.axes:
        for axis in (ax.xaxis, ax.yaxis):
            labels = named_ticks(axis)
            if any(_drawable(label) != label.get_text() for label in labels):
                axis.set_ticklabels([_drawable(label) for label in labels])
    for part in owned(canvas):
        for text in [one for one in part.findobj(Text) if one.get_text() not in canvas.users_words]:
            text.set_text(_drawable(text))
            if "$" in text.get_text() and "\\mathdefault" not in text.get_text():
                text.set_parse_math(False)


def _drawable(text: Text) -> str:
    if text.get_text().isascii() and text.get_text().replace("\n", "").isprintable():
        return text.get_text()
    fonts = []
    for family in text.get_fontfamily():
        font = text.get_fontproperties().copy()
        font.set_family(family)
        fonts.append(findfont(font))
    return drawable(text.get_text(), fonts)
