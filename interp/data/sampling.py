"""Seeded samples."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from interp.errors import check_count

Rows = TypeVar("Rows", bound=pd.DataFrame | Sequence[Any])


def sample(rows: Rows, limit: int | None, *, seed: int = 0) -> Rows:
    """At most `limit` rows of a table or a list, drawn at random and left in their order; None gives all.

    >>> sample(read_questions("builtin"), 200)

    Files are often sorted by topic, so their first rows are no sample. With one seed, a larger sample holds every
    smaller one. A table keeps its `attrs` and gets a fresh index.
    """
    if limit is not None:
        check_count("limit", limit)
    check_count("seed", seed, minimum=0)
    chosen = np.sort(np.random.default_rng(seed).permutation(len(rows))[:limit])
    if isinstance(rows, pd.DataFrame):
        return rows.iloc[chosen].reset_index(drop=True)
    return [rows[index] for index in chosen.tolist()]  # type: ignore[return-value]
