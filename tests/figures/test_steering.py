import numpy as np
import pytest

import interp as ip
from tests import tiny

TEXTS = [f"The cat has {n} mats in" for n in range(8)]
OPTIONS = {"target": " Paris", "contrast": " Rome", "controls": 2, "replies": 0, "neutral": tiny.CORPUS[:2]}


@pytest.fixture(scope="module")
def found():
    return ip.direction(
        tiny.model(), [text + " Paris" for text in TEXTS], [text + " Rome" for text in TEXTS], resamples=5
    )


def test_stability_is_drawn_beside_its_control(found):
    real, control = ip.plot(found).axes[0].lines
    np.testing.assert_allclose(
        [real.get_ydata(), control.get_ydata()], [found["stability"], found["control_stability"]]
    )


def test_steering_is_drawn_through_zero_beside_each_control(found):
    study = ip.steering_study(tiny.model(), TEXTS[:3], found, layers=[0, 2], strengths=[0.5, -0.5], **OPTIONS)
    axes = np.reshape(ip.plot(study).axes, (3, 2))
    for ax, name, over in zip(axes[:, 1], ("delta_logit_diff", "neutral_kl"), ("example", "text"), strict=False):
        one = study.sel(layer=2).mean(over)
        for line, means in zip(ax.lines, [*one[f"control_{name}"], one[name]], strict=False):
            np.testing.assert_allclose(line.get_xydata(), [[-0.5, means[1]], [0, 0], [0.5, means[0]]], atol=1e-6)
    assert len(ip.plot(study.sel(layer=0, strength=0.5), value="kl").axes) == 3
    with pytest.raises(ip.InterpError, match="Unknown value"):
        ip.plot(study, value="norm")


@pytest.mark.parametrize("together", [False, True])
def test_a_projection_is_drawn_by_layer_or_as_one_point(found, together):
    study = ip.projection_study(tiny.model(), TEXTS[:3], found, together=together, **OPTIONS)
    drawn = ip.plot(study).axes[0].lines[2].get_ydata()
    np.testing.assert_allclose(drawn, np.ravel(study["delta_logit_diff"].mean("example")), atol=1e-6)


def test_a_noise_floor_is_a_band_around_zero(found):
    study = ip.steering_study(tiny.model(), TEXTS[:2], found, layers=0, strengths=[0.5], **OPTIONS | {"neutral": []})
    (band,) = ip.plot(study.assign(delta_logit_diff_noise_floor=0.25)).axes[0].patches
    assert (band.get_y(), band.get_height()) == (-0.25, 0.5)
