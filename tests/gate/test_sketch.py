import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from parity.verdict.limits import Floor, distance
from parity.verdict.sketch import estimate, sketch

TRUTH = np.random.default_rng(0).normal(size=(300, 200))


def estimated(actual, expected=TRUTH, **sensitive):
    return estimate(sketch("tap", actual), sketch("tap", expected), Floor(1e-6, 1e-6, 1e-6, **sensitive))


def test_directions_are_the_same_for_ever():
    frames = sketch("tap", np.arange(6.0).reshape(2, 3)).frames
    np.testing.assert_allclose(
        frames[1], [0.64431275863, 4.3033847066, 2.0244122833, -2.7651304205, 7.0710678119], rtol=1e-9
    )


@given(st.integers(0, 299), st.integers(0, 199), st.floats(1e-6, 1e3))
def test_one_wrong_value_is_measured_exactly_and_located(frame, channel, size):
    actual = TRUTH.copy()
    actual[frame, channel] += size
    found = estimated(actual)
    np.testing.assert_allclose(found.distance.parts, distance(actual, TRUTH).parts, rtol=1e-5)
    assert (found.frames.argmax(), found.channels.argmax()) == (frame, channel)


@pytest.mark.parametrize("axis", [0, 1])
def test_any_slice_off_by_a_thousandth_is_measured_in_full(axis):
    for index in range(TRUTH.shape[axis]):
        actual = TRUTH.copy()
        np.moveaxis(actual, axis, 0)[index] *= 1.001
        found = estimated(actual)
        errors = (found.frames, found.channels)[axis]
        assert errors.argmax() == index
        assert 0.999e-3 < errors[index] < 3e-3


def test_rounding_noise_is_not_overstated():
    actual = TRUTH * (1 + 1e-6 * np.random.default_rng(1).normal(size=TRUTH.shape))
    found, exact = estimated(actual).distance, distance(actual, TRUTH)
    assert found.tensor == pytest.approx(exact.tensor, rel=0.05)
    assert found.frame < 2.5 * exact.frame
    assert found.channel < 2.5 * exact.channel


@pytest.mark.parametrize("change", [np.negative, np.flipud, np.fliplr, lambda x: np.roll(x, 1, axis=0)])
def test_errors_that_keep_every_norm_are_seen(change):
    assert estimated(change(TRUTH)).distance.tensor > 1


def test_a_constant_scale_is_recognised():
    assert estimated(TRUTH * 1.002).scale == pytest.approx(1.002)
    assert estimated(TRUTH + 0.002).scale is None


def test_a_vocabulary_wide_tap_stays_small_and_still_shows_one_channel():
    truth = np.random.default_rng(0).normal(size=(40, 25_055))
    actual = truth.copy()
    actual[:, 25_054] *= 1.001
    found = estimated(actual, truth)
    assert len(sketch("tap", truth).channels) <= 1024
    assert found.channels.argmax() == 25_050
    assert found.distance.channel > 1e-4
    sensitive = estimated(actual, truth, channels=((25_054, 10.0),))
    assert sensitive.distance.channel == pytest.approx(found.distance.channel / 10)


def test_silence_matches_only_silence():
    zeros = np.zeros((4, 3))
    assert estimated(zeros, zeros).distance.parts == (0, 0, 0)
    assert estimated(zeros + 1e-9, zeros).distance.tensor == np.inf
