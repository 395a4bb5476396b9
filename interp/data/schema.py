"""What a reader asks of a source: its options, and the columns that it needs."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from interp.errors import InterpError, check_choice, check_count

Columns = Mapping[str, str | None]
OnError = Literal["raise", "drop"]


@dataclass(frozen=True)
class Options:
    """The options that every reader takes; `read_questions` describes them."""

    columns: Columns | None = None
    encoding: str = "utf-8"
    skip_rows: int = 0
    sheet: str | None = None
    on_error: OnError = "raise"

    def __post_init__(self) -> None:
        check_count("skip_rows", self.skip_rows, minimum=0)
        check_choice("on_error", self.on_error, ("raise", "drop"))
        if self.columns is not None and not isinstance(self.columns, Mapping):
            raise InterpError(f"columns maps our names to yours, as in {{'question': 'prompt'}}, not {self.columns!r}.")


@dataclass(frozen=True)
class Schema:
    """One kind of table. `headings` gives the headings that each column goes by, the preferred one first."""

    headings: Mapping[str, tuple[str, ...]]
    required: tuple[str, ...]

    def chosen(self, columns: Columns | None) -> dict[str, str | None]:
        """The user's choices that concern this kind of table, under our names: "answer" stands for "answers"."""
        return {
            name: theirs
            for ours, theirs in (columns or {}).items()
            for name, headings in self.headings.items()
            if heading_key(ours) in map(heading_key, headings)
        }

    def locate(self, header: Sequence[Any], columns: Columns | None) -> dict[str, list[int]]:
        """Where in `header` each column that it has stands. Several positions mean a repeated heading."""
        chosen = self.chosen(columns)
        keys = [heading_key(cell) for cell in header]
        taken = {heading_key(theirs) for theirs in chosen.values() if theirs is not None}
        found = {}
        for name, headings in self.headings.items():
            if name not in chosen:
                wanted = [key for key in map(heading_key, headings) if key not in taken]
            else:
                wanted = [] if chosen[name] is None else [heading_key(chosen[name])]
            present = next((key for key in wanted if key in keys), None)
            if present is not None:
                positions = [index for index, key in enumerate(keys) if key == present]
                found[name] = [index for index in positions if header[index] == chosen.get(name, ...)] or positions
        return found

    def missing(self, header: Sequence[Any], columns: Columns | None) -> list[str]:
        """The columns that are required, or that the user named, and that `header` lacks."""
        named = [name for name, theirs in self.chosen(columns).items() if theirs is not None]
        found = self.locate(header, columns)
        return [name for name in dict.fromkeys([*self.required, *named]) if name not in found]


def heading_key(heading: Any) -> str:
    """A heading without its case, spaces and punctuation, so that "Possible Answers" is `possible_answers`."""
    text = "" if heading is None else unicodedata.normalize("NFKC", str(heading)).casefold()
    return re.sub(r"[\W_]+", "", text) or text.strip()
