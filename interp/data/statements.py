"""Statements labelled true or false."""

import re
from typing import Any

import pandas as pd

from interp.data.cells import BadRow, required_text
from interp.data.questions import QUESTIONS, phrase_in, questions_from
from interp.data.schema import Columns, OnError, Options, Schema
from interp.data.table import Row, read_table

STATEMENTS = Schema(
    {"statement": ("statement", "statements"), "label": ("label", "labels"), "subject": ("subject", "subj")},
    required=("statement", "label"),
)

LABELS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}


def read_statements(
    source: Any,
    *,
    columns: Columns | None = None,
    encoding: str = "utf-8",
    skip_rows: int = 0,
    sheet: str | None = None,
    on_error: OnError = "raise",
) -> pd.DataFrame:
    """Read a table with `statement`, `label` (bool) and, where the source has it, `subject`.

    >>> read_statements([{"statement": "Paris is in Spain.", "label": "no"}])

    Labels are 1/0, true/false or yes/no, in any case. Sources and options are those of `read_questions`.
    """
    return read_table(source, Options(columns, encoding, skip_rows, sheet, on_error), STATEMENTS).to_frame(_statement)


def read_examples(
    source: Any,
    *,
    columns: Columns | None = None,
    encoding: str = "utf-8",
    skip_rows: int = 0,
    sheet: str | None = None,
    on_error: OnError = "raise",
) -> pd.DataFrame:
    """`read_statements` if the source has statement and label columns, and `read_questions` otherwise.

    >>> "statement" in read_examples("data.csv")
    """
    table = read_table(source, Options(columns, encoding, skip_rows, sheet, on_error), STATEMENTS, QUESTIONS)
    return table.to_frame(_statement) if table.schema is STATEMENTS else questions_from(table)


def _statement(row: Row) -> Row:
    statement, label = required_text(row["statement"], "statement"), required_text(row["label"], "label")
    truth = LABELS.get(re.sub(r"(?<=^[01])[.,]0+$", "", label.lower()))
    if truth is None:
        raise BadRow(f"has the label {label!r}: use 1/0, true/false or yes/no")
    subject = {"subject": phrase_in(statement, row, "subject", "statement")} if "subject" in row else {}
    return {"statement": statement, "label": truth, **subject}
