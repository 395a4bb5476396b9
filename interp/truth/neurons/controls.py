"""The control for a set of chosen units."""

import numpy as np
from jaxtyping import Int

from interp.errors import InterpError


def random_units(chosen: Int[np.ndarray, " unit"], width: int, rng: np.random.Generator) -> Int[np.ndarray, " unit"]:
    """As many other units from each layer as `chosen` has. Units are counted through layers of `width` each."""
    drawn = np.empty_like(chosen)
    for layer in np.unique(chosen // width):
        here = chosen // width == layer
        others = np.setdiff1d(np.arange(layer * width, (layer + 1) * width), chosen[here])
        if len(others) < here.sum():
            raise InterpError(
                f"{here.sum()} of a layer's {width} units are chosen, which leaves too few for a control: lower top."
            )
        drawn[here] = rng.choice(others, here.sum(), replace=False)
    return drawn
