import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from interp.data import sample
from interp.errors import InterpError


@settings(derandomize=True, max_examples=30, deadline=None)
@given(st.integers(0, 30), st.integers(1, 40), st.integers(0, 99))
def test_samples_are_ordered_nested_and_alike_for_lists_and_tables(size, limit, seed):
    items = list(range(size))
    drawn = sample(items, limit, seed=seed)
    assert drawn == sorted(set(drawn)) and len(drawn) == min(size, limit)
    assert set(drawn) <= set(sample(items, limit + 1, seed=seed))
    table = pd.DataFrame({"x": items}, index=items[::-1])
    table.attrs["name"] = "quiz"
    rows = sample(table, limit, seed=seed)
    assert (rows["x"].to_dict(), rows.attrs) == (dict(enumerate(drawn)), table.attrs)


def test_the_seed_matters_and_the_limit_is_checked():
    items = list(range(100))
    assert items[:10] != sample(items, 10) != sample(items, 10, seed=1)
    assert sample(items, None) == items
    with pytest.raises(InterpError, match="limit"):
        sample(items, 0)
