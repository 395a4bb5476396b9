"""Colour scales that follow `clim=`, and ink that can be read on them."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import ListedColormap, Normalize, TwoSlopeNorm
from matplotlib.image import AxesImage

from interp.figures.canvas import requested
from interp.figures.style import DIVERGING

_LUMA = (0.299, 0.587, 0.114)  # the shares of red, green and blue in brightness


def diverging(centre: float, reach: float) -> dict[str, Any]:
    """The `cmap` and `norm` of a scale that is white at `centre`. One that does not cross it takes half the colours."""
    lowest, highest = requested().clim or (centre - reach, centre + reach)
    norm = TwoSlopeNorm(centre, lowest, highest) if lowest < centre < highest else Normalize(lowest, highest)
    shades = np.linspace(0 if lowest < centre else 0.5, 1 if highest > centre else 0.5, 256)
    return {"cmap": ListedColormap(colormaps[DIVERGING](shades)), "norm": norm}


def inks(image: AxesImage) -> np.ndarray:
    """For each cell of `image`, "white" if it is dark and "black" if it is light or empty."""
    colours = image.to_rgba(np.ma.asarray(image.get_array()))
    return np.where((colours[..., :3] @ _LUMA < 0.5) & (colours[..., 3] > 0), "white", "black")
