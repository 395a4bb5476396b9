"""A header and its rows: the one shape that every source is brought to."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from interp.data.cells import BadRow, is_blank
from interp.data.schema import heading_key
from interp.errors import InterpError

IsHeader = Callable[[Sequence[Any]], bool]
HEADER_SEARCH_ROWS = 50


@dataclass(frozen=True)
class Grid:
    header: Sequence[Any]
    places: Sequence[str]  # each row as its user would name it: "row 7", "line 3"
    column: Callable[[int], Sequence[Any]]  # by position; a column that nobody asks for is not converted
    problems: Mapping[int, BadRow] = field(default_factory=dict)  # rows that could not be split into cells
    typed_header: bool = False  # the header is just the first row, so it may really be data
    delimiter: str | None = None


def from_rows(rows: Iterable[tuple[int, Sequence[Any]]], *, delimiter: str | None = None) -> Grid:
    """A grid from numbered rows of cells, of which the first that is not empty is the header."""
    filled = [(number, cells) for number, cells in rows if not all(map(is_blank, cells))]
    header = list(filled[0][1]) if filled else []
    while header and is_blank(header[-1]):
        header.pop()
    # Joining files with `cat` repeats the header.
    body = [(number, cells) for number, cells in filled[1:] if len(header) < 2 or cells != filled[0][1]]
    advice = f": put quotes around a value that holds {delimiter!r}" if delimiter else ": give every column a heading"
    problems = {
        index: BadRow(f"has more cells than the header's {len(header)}{advice}")
        for index, (_, cells) in enumerate(body)
        if not all(map(is_blank, cells[len(header) :]))
    }
    return Grid(
        header,
        [f"row {number}" for number, _ in body],
        lambda position: [cells[position] if position < len(cells) else None for _, cells in body],
        problems,
        typed_header=True,
        delimiter=delimiter,
    )


def from_records(records: Iterable[tuple[str, Any]]) -> Grid:
    """A grid from (place, dict) pairs. Keys that differ only in case or spacing from row to row are one column."""
    places: list[str] = []
    problems: dict[int, BadRow] = {}
    spellings: dict[tuple[str, int], Any] = {}
    rows: list[dict[tuple[str, int], Any]] = []
    for index, (place, record) in enumerate(records):
        places.append(place)
        rows.append({})
        if isinstance(record, Mapping):
            for heading, value in record.items():
                key = (heading_key(heading), 0)
                while key in rows[-1]:
                    key = (key[0], key[1] + 1)
                spellings.setdefault(key, heading)
                rows[-1][key] = value
        elif isinstance(record, BadRow):
            problems[index] = record
        elif not is_blank(record):
            problems[index] = BadRow(f"is {record!r:.40}, not a record with named fields")
    keys = list(spellings)
    return Grid(list(spellings.values()), places, lambda position: [row.get(keys[position]) for row in rows], problems)


def late_header(title: str, number: int) -> InterpError:
    return InterpError(
        f"{title}: the header is on row {number}, with other text above it. Pass skip_rows={number - 1}."
    )
