"""Character spans: finding them in a text, and keeping them right when the text changes."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from string import Formatter
from typing import Any

import pandas as pd

from interp.errors import InterpError

Span = tuple[int, int]
Spans = dict[str, tuple[Span, ...]]

_UNSPACED = ("CJK", "HIRAGANA", "KATAKANA", "HANGUL", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN", "IDEOGRAPHIC")


def in_word(character: str) -> bool:
    """Whether a character belongs to a word, in a script that marks the edges of its words with spaces."""
    wordlike = character.isalnum() or (unicodedata.category(character) in ("Mn", "Mc") and character != "\ufe0f")
    return wordlike and not unicodedata.name(character, "").startswith(_UNSPACED)


def find(text: str, substring: str, *, whole_words: bool = True) -> list[Span]:
    """Every occurrence of `substring`, with its accents composed or not."""
    forms = dict.fromkeys([substring, unicodedata.normalize("NFC", substring), unicodedata.normalize("NFD", substring)])
    found = [match.span(1) for match in re.finditer(f"(?=({'|'.join(map(re.escape, forms))}))", text)]

    def splits_word(edge: int) -> bool:
        return 0 < edge < len(text) and in_word(text[edge - 1]) and in_word(text[edge])

    return [span for span in found if not (whole_words and any(map(splits_word, span)))]


def fill(template: str, row: Mapping[str, Any], label: str) -> tuple[str, dict[str, list[Span]]]:
    """Format `template`, noting where each field lands."""
    text, formatter = "", Formatter()
    spans: dict[str, list[Span]] = {}
    try:
        parts = list(formatter.parse(template))
    except ValueError as error:
        raise InterpError(f"The template {template!r} is malformed ({error}): write a brace as {{{{ or }}}}.") from None
    for literal, field, spec, conversion in parts:
        text += literal
        if field is None:
            continue
        if field not in row or (pd.api.types.is_scalar(row[field]) and pd.isna(row[field])):
            raise InterpError(f"The template asks for {{{field}}}, but {label} has no value for it.")
        value = format(formatter.convert_field(row[field], conversion), spec or "")
        spans.setdefault(field, []).append((len(text), len(text) + len(value)))
        text += value
    return text, spans


def replace(text: str, spans: Spans, old: Span, new: str) -> tuple[str, Spans]:
    """Put `new` in place of the span `old`. Spans around it stretch, and those that it cuts through are dropped."""
    start, end = old
    shift = len(new) - (end - start)

    def moved(span: Span) -> Span | None:
        if span[0] <= start and end <= span[1] and start < end:
            return span[0], span[1] + shift
        if span[0] >= end:
            return span[0] + shift, span[1] + shift
        return span if span[1] <= start else None

    kept = {name: tuple(span for span in map(moved, pieces) if span) for name, pieces in spans.items()}
    return text[:start] + new + text[end:], {name: pieces for name, pieces in kept.items() if pieces}


def checked(given: Sequence[Any], text: str, name: str, label: str) -> tuple[Span, ...]:
    """One `(start, end)` pair or several, as sorted spans that lie inside `text`."""
    try:
        pairs = [given] if len(given) and pd.api.types.is_integer(given[0]) else given
        spans = tuple(sorted((start.__index__(), end.__index__()) for start, end in pairs))
    except (TypeError, ValueError, AttributeError):
        raise InterpError(f"Anchor {name!r} of {label} must be (start, end) in characters, not {given!r}.") from None
    if not all(0 <= start <= end <= len(text) for start, end in spans):
        raise InterpError(f"Anchor {name!r} of {label} is {given!r}, outside its {len(text)} characters.")
    return spans
