import numpy as np
import pytest
import xarray as xr
from sklearn.metrics import roc_auc_score

import interp as ip
from interp.report.findings.neurons import transfer_finding, transfer_table
from interp.truth.neurons import transfer


@pytest.fixture(scope="module")
def data():
    """Units 0 and 1 of layer 1 separate `a` and `b` alike and `reversed` the other way; `apart` has its own."""
    rng, values, labels = np.random.default_rng(0), {}, {}
    for name, n, layer, shift in (("a", 200, 1, 2), ("b", 160, 1, 2), ("reversed", 180, 1, -2), ("apart", 240, 0, 2)):
        values[name], labels[name] = rng.normal(size=(n, 2, 30)), rng.random(n) < 0.4
        values[name][labels[name], layer, :2] += shift
        values[name][:, :, 1] *= 50
    return values, labels


def test_the_matrix_shows_which_sets_share_units(data):
    result = transfer(*data, top=2)
    expected = [[1, 1, 0, 0.5], [1, 1, 0, 0.5], [0, 0, 1, 0.5], [0.5, 0.5, 0.5, 1]]
    np.testing.assert_allclose(result["auroc"], expected, atol=0.15)
    np.testing.assert_allclose(result["random_auroc"].mean("control"), 0.5, atol=0.06)
    assert "In 2 of 12 transfers" in transfer_finding(result)
    row = transfer_table(result).iloc[2]
    assert (row["chosen on"], row["reported on"]) == ("a", "reversed") and row["low"] <= row["auroc"] <= row[
        "high"
    ] < 0.2


def test_a_cell_uses_the_sources_training_examples_and_the_targets_held_out_ones(data, tmp_path):
    values, labels = data
    result = transfer(values, labels, top=2)
    held = {name: result["held_out"].values[result["data_set"] == name] for name in values}
    score = (values["apart"][:, 1, :2] / values["a"][~held["a"], 1, :2].std(0)).mean(1)
    expected = roc_auc_score(labels["apart"][held["apart"]], score[held["apart"]])
    assert result["auroc"].sel(source="a", target="apart") == pytest.approx(expected)
    ip.save(result, tmp_path / "transfer.nc")
    xr.testing.assert_equal(ip.open_result(tmp_path / "transfer.nc"), result)


def test_a_group_is_held_out_in_every_data_set_or_in_none(data):
    values, labels = data
    result = transfer(values, labels, groups={name: np.arange(len(labels[name])) for name in ("a", "b")}, top=2)
    held = result["held_out"].values
    np.testing.assert_array_equal(held[:160], held[200:360])


def test_sets_that_cannot_be_compared_are_refused(data):
    values, labels = data
    with pytest.raises(ip.InterpError, match="two or more"):
        transfer({"a": values["a"]}, labels)
    with pytest.raises(ip.InterpError, match="differ in their layers"):
        transfer(values | {"b": values["b"][:, :1]}, labels)
    with pytest.raises(ip.InterpError, match=r"In 'b': .* 200 labels"):
        transfer(values, labels | {"b": labels["a"]})
    other = xr.DataArray(values["b"], dims=("example", "layer", "unit"), attrs={"fingerprint": "other"})
    with pytest.raises(ip.InterpError, match="differ in their model"):
        transfer(values | {"b": other}, labels)
