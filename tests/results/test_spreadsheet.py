import csv

import pandas as pd
import pytest

from interp.errors import InterpError
from interp.results import write_csv


def cells(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.mark.parametrize("dtype", [object, "string", "category"])
def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path, dtype):
    tokens = ["=1+1", "+a", "-5", "@b", "\tc", "\rd"]
    table = pd.DataFrame({"=token": pd.Series(tokens, dtype=dtype), "delta": -1.5})
    write_csv(table, tmp_path / "t.csv")
    assert cells(tmp_path / "t.csv") == [["'=token", "delta"], *([f"'{token}", "-1.5"] for token in tokens)]
    assert table["=token"].tolist() == tokens


def test_named_indexes_lists_and_mixed_columns(tmp_path):
    table = pd.DataFrame({"token": ["-x", "é"], "answers": [["a", "b"], []], "mixed": [-2, None]}, dtype=object)
    write_csv(table.set_index("token"), tmp_path / "t.csv")
    assert cells(tmp_path / "t.csv") == [["token", "answers", "mixed"], ["'-x", '["a", "b"]', "-2"], ["é", "[]", ""]]
    with pytest.raises(InterpError, match="already exists"):
        write_csv(table, tmp_path / "t.csv")
