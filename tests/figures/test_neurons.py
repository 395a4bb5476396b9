import numpy as np
import pytest
import xarray as xr

import interp as ip
from interp.report.findings import neurons as findings
from interp.results import stamp
from interp.truth.neurons import separation, transfer


def data(n, shift, seed=2):
    rng = np.random.default_rng(seed)
    values, labels = rng.normal(size=(n, 3, 20)), np.arange(n) < n // 4
    values[labels, 1, 7] += shift
    return values, labels


@pytest.fixture(scope="module")
def results():
    return [
        separation(*data(n, shift), top=5).assign_attrs(model=name)
        for n, shift, name in ((160, 3, "org/small"), (240, 0, "org/large"))
    ]


def test_each_row_of_histograms_has_its_own_models_labels(results):
    axes = np.reshape(ip.plot(*results).axes, (2, 4))
    for row, name, counts in zip(axes, ("small", "large"), ([20, 60], [30, 90]), strict=True):
        assert row[0].get_ylabel() == f"{name}\nCount (held-out examples)"
        assert all([patch.get_data().values.sum() for patch in ax.patches] == counts for ax in row)
    assert axes[0, 0].get_title().startswith("Layer 1, unit 7\n")
    true, false = (patch.get_data() for patch in axes[0, 0].patches)
    assert np.average(true.edges[1:], weights=true.values) > 2 + np.average(false.edges[1:], weights=false.values)


def test_densities_have_unit_area(results):
    (ax,) = ip.plot(results[0], density=True, units=1, examples="all").axes
    assert [patch.get_data().values @ np.diff(patch.get_data().edges) for patch in ax.patches] == pytest.approx([1, 1])
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["true (n = 40)", "false (n = 120)"]
    with pytest.raises(ip.InterpError, match="kept 5 top units"):
        ip.plot(results[0], units=6)


def test_a_lone_constant_unit_can_be_drawn():
    result = separation(np.ones((80, 1)), np.arange(80) < 40, permutations=5)
    assert len(ip.plot(result).axes) == 1 and ip.plot(result, view="layers")._repr_png_().startswith(b"\x89PNG")
    assert "too few shuffles" in findings.separation_finding(result)


def test_separation_by_layer(results):
    best, share, *_ = ip.plot(*results, view="layers").axes
    np.testing.assert_array_equal(best.lines[0].get_ydata(), results[0]["layer_auroc"])
    assert [bar.get_height() for bar in share.patches] == [0, 5, 0]


@pytest.mark.parametrize("view", [{}, {"view": "layers"}])
def test_axis_labels_stay_within_the_figure(view):
    drawn = ip.plot(*[separation(*data(1200, 3), top=5, permutations=5)] * 2, **view)
    drawn.draw_without_rendering()
    for box in (ax.yaxis.label.get_window_extent() for ax in drawn.axes):
        assert drawn.bbox.y0 <= box.y0 <= box.y1 <= drawn.bbox.y1


def test_findings_tell_a_planted_unit_from_noise(results):
    planted, noise = map(findings.separation_finding, results)
    assert planted.startswith("1 of 60 units") and "(layer 1, unit 7)" in planted and "which beats" in planted
    assert noise.startswith("0 of 60 units") and "does not beat" in noise
    assert findings.separation_table(results[0]).loc[0, ["rank", "layer", "unit"]].tolist() == [1, 1, 7]


def test_the_causal_check_shows_each_contrast_with_its_interval():
    effect = np.array([[-9.0, -2, -3, -1], [-1, -1, -1, -1], [-8, -1, -2, 0]])
    ends = {"effect": effect, "low": effect - 2, "high": effect + 2}
    result = xr.Dataset(
        {name: (("contrast", "measure"), values) for name, values in ends.items()}
        | {"label": ("example", [True, False, False]), "correct": (("condition", "example"), [[True, False, False]])},
        {"contrast": ["top", "random", "top - random"], "measure": ["accuracy", "p", "p_true", "p_false"]},
    ).assign_coords(condition=["unedited"])
    stamp(result, "intervention", {}, site="neuron", factor=0, top=20, task="answer")
    (ax,) = ip.plot(result).axes
    np.testing.assert_array_equal([line.get_ydata() for line in ax.lines[:3]], effect)
    assert ax.collections[2].get_segments()[0][:, 1].tolist() == [-10, -6]
    assert ax.get_xticklabels()[0].get_text() == "Accuracy\nfrom 33%\nn = 3"
    assert findings.intervention_finding(result).endswith("excludes zero for accuracy.")


def test_the_transfer_matrix_has_sources_in_rows():
    (a, labels_a), (b, labels_b) = data(80, 3), data(120, 0, seed=1)
    result = transfer({"a": a, "b": b}, {"a": labels_a, "b": labels_b}, top=1)
    ax = ip.plot(result).axes[0]
    assert ax.images[0].get_array()[0, 1] == result["auroc"].sel(source="a", target="b")
    assert [label.get_text() for label in ax.get_xticklabels()] == ["a\nn = 40", "b\nn = 60"]
