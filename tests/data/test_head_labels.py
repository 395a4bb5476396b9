import pytest

from interp.data import read_head_labels
from interp.errors import InterpError


def test_labels_are_whole_numbers_and_text(tmp_path):
    (tmp_path / "heads.csv").write_text("Head,Layer,Label\n1,5.0,induction\n11,4,None\n")
    assert read_head_labels(tmp_path / "heads.csv").to_dict("list") == {
        "layer": [5, 4],
        "head": [1, 11],
        "role": ["induction", "None"],
    }


@pytest.mark.parametrize(("layer", "problem"), [(-1, "whole"), (5.1, "whole"), ("L5", "whole"), (0, "again")])
def test_bad_heads_are_reported(layer, problem):
    with pytest.raises(InterpError, match=f"index 1 .*{problem}"):
        read_head_labels({"layer": [0, layer], "head": [0, 0], "role": ["sink", "sink"]})
