"""The circuitsvis components that interp uses, with their inputs checked."""

from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np

from interp.errors import InterpError
from interp.views.view import View

MOST_WEIGHTS = 1_000_000  # each becomes an object in the browser
_COLOURS = {"positiveColor": "#0072B2", "negativeColor": "#D55E00"}


def attention_view(
    tokens: Sequence[str], patterns: Any, *, names: Sequence[str] | None = None, title: str, caption: str = ""
) -> View:
    """Attention patterns `(head, query, key)` as heat maps, with one of `names` on each head.

    attention_view(["a", " b"], [[[1, 0], [0.3, 0.7]]], names=["4.11"], title="GPT-2")
    """
    shown, weights = _visible(tokens), _finite(patterns, "attention patterns")
    if weights.ndim != 3 or not len(weights) or weights.shape[1:] != (len(shown), len(shown)):
        wanted = f"(head, {len(shown)}, {len(shown)})"
        raise InterpError(f"Patterns over {len(shown)} tokens must have the shape {wanted}, not {weights.shape}.")
    check_drawable(len(weights), len(shown))
    labels = [f"Head {head}" for head in range(len(weights))] if names is None else list(map(str, names))
    if len(labels) != len(weights):
        raise InterpError(f"There are {len(weights)} heads but {len(labels)} names: give one for each.")
    # This component paints its tokens on a canvas, where an escape would show as typed.
    props = {"tokens": shown, "attention": weights.round(4).tolist(), "attentionHeadNames": labels}
    return View("AttentionHeads", props | _COLOURS, title, caption)


def token_view(tokens: Sequence[str], values: Any, *, title: str, caption: str = "") -> View:
    """Text with each token coloured by its value: blue above zero and red below, on one scale.

    token_view(["The", " cat"], [0.1, 2.5], title="Layer 4, unit 17")
    """
    shown, numbers = _visible(tokens), _finite(values, "values")
    if numbers.shape != (len(shown),):
        raise InterpError(f"There are {len(shown)} tokens but values of shape {numbers.shape}: give one for each.")
    limit = float(np.abs(numbers).max()) or 1.0
    props = {
        "tokens": [escape(token, quote=False).replace("\\", "&#92;") for token in shown],  # inserted as HTML
        "values": [float(f"{number:.5g}") for number in numbers],
        "minValue": -limit,
        "maxValue": limit,
    }
    return View("ColoredTokens", props | _COLOURS, title, caption)


def check_drawable(heads: int, length: int) -> None:
    if heads * length**2 > MOST_WEIGHTS:
        raise InterpError(
            f"{heads} heads over {length} tokens are {heads * length**2:,} weights, and a browser stalls past "
            f"{MOST_WEIGHTS:,}: choose fewer heads or a shorter text."
        )


def _visible(tokens: Sequence[str]) -> list[str]:
    if isinstance(tokens, str) or not len(tokens) or not all(isinstance(token, str) for token in tokens):
        raise InterpError("tokens must be a list of strings, one for each token.")
    return [token.replace("\n", "↵").replace("\t", "⇥") for token in tokens]


def _finite(values: Any, what: str) -> np.ndarray:
    try:
        array = np.asarray(values.detach().cpu().double() if hasattr(values, "detach") else values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InterpError(f"The {what} must be an array of numbers: {error}.") from error
    if not np.isfinite(array).all():
        raise InterpError(f"The {what} hold NaN or infinity, which cannot be drawn: leave out any padding.")
    return array
