import pandas as pd
import pytest

from interp.data import read_examples, read_statements
from interp.errors import InterpError


def test_every_spelling_of_a_label():
    labels = [1, "1", 1.0, "1.0", True, "TRUE", " Yes", 0, "0", False, "False", "NO"]
    table = read_statements([{"Statement": "Paris is big.", "Label": label, "subject": "paris"} for label in labels])
    assert table["label"].dtype == bool
    assert table["label"].tolist() == [True] * 7 + [False] * 5
    assert set(table["subject"]) == {"Paris"}
    pd.testing.assert_frame_equal(read_statements(table), table)


@pytest.mark.parametrize("label", ["maybe", 2, 0.5, -1, None])
def test_other_labels_are_reported(label):
    with pytest.raises(InterpError, match=r"index 1 has .*label"):
        read_statements([{"statement": "a", "label": 1}, {"statement": "b", "label": label}])


def test_examples_are_statements_or_questions():
    both = [{"statement": "s", "label": 1, "question": "q", "answer": "a"}]
    assert list(read_examples(both)) == ["statement", "label"]
    assert list(read_examples(both, columns={"answers": "label"})) == ["question", "answers"]
    assert list(read_examples([{"question": "q", "answer": "a", "label": 1}])) == ["question", "answers"]
    assert read_examples([{"claim": "s", "label": 0}], columns={"statement": "claim"})["statement"][0] == "s"
    with pytest.raises(InterpError, match="no column 'answers'"):
        read_examples([{"question": "q"}])
    with pytest.raises(InterpError, match="Did you mean 'statement'"):
        read_examples(both, columns={"statment": "s"})
