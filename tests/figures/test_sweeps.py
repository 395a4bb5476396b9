import io

import numpy as np
import pytest

import interp as ip
from tests import tiny

BASE, SOURCE = ["the $cat$ sat on a $_$", "the $cat$ sat in a $_$"], ["the $dog$ sat $_$", "the $city$ sat $_$"]


def patch(**options):
    return ip.patch(tiny.model(), base=BASE[0], source=BASE[1], target=" on", **options)


def test_a_heatmap_has_the_values_token_labels_and_a_scale_centred_on_zero():
    result = patch()
    ax = ip.plot(result).axes[0]
    np.testing.assert_allclose(ax.images[0].get_array(), result["delta_p"][0])
    assert sum(ax.images[0].get_clim()) == 0
    assert [label.get_text().split()[0] for label in ax.get_xticklabels()] == [
        t.strip() or "␣" for t in result["token"].values[0]
    ]


def test_dollar_signs_are_not_tex():
    prompts = ip.Prompts([BASE[0]], spans=[{"$\\x$": (4, 9)}])
    drawn = ip.plot(ip.sweep(tiny.model(), prompts, ip.ablate("mlp_out"), target=" on", at=["$\\x$", "last"]))
    drawn.savefig(io.BytesIO())
    assert drawn.axes[0].get_legend().get_texts()[0].get_text() == "$\\x$"


def test_a_knockout_is_drawn_with_its_band_and_its_control():
    result = ip.knockout(tiny.model(), BASE + SOURCE, key=1, target=" on")
    ax = ip.plot(result, value="delta_logp").axes[0]
    np.testing.assert_allclose(ax.lines[0].get_ydata(), result["delta_logp"].mean("example"))
    np.testing.assert_allclose(ax.lines[1].get_ydata(), result["control_delta_logp"].mean("example"))
    assert len(ax.collections) == 2


def test_heads_by_position_and_selections_are_drawn():
    result = patch(site="head")
    assert ip.plot(result).axes[0].images[0].get_array().shape == (12, result.sizes["position"])
    assert ip.plot(result.sel(position=5, example=0)).axes[0].images[0].get_array().shape == (3, 4)
    with pytest.raises(ip.InterpError, match="Unknown value 'recovered'"):
        ip.plot(result, value="recovered")
