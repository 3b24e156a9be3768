import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from parity.verdict.limits import FLOAT32_ROUNDING, Distance, Floor, distance, floors_of, limit_of
from parity.verdict.rows import measured

RANDOM = np.random.default_rng(0)
TRUTH = RANDOM.normal(size=(1500, 96)) * np.r_[1000, 0.02, np.ones(94)]  # a loud channel and a quiet one
HONEST = TRUTH * (1 + 3e-7 * RANDOM.normal(size=TRUTH.shape))


def floor_from(honest):
    return floors_of([{"x": honest}], {"x": TRUTH})["x"]


def row(actual, honest=HONEST):
    return measured("x", actual, TRUTH, floor_from(honest))


def times(index, factor):
    value = HONEST.copy()
    value[index] *= factor
    return value


def test_distance_is_relative_l2_of_the_whole_the_worst_frame_and_the_worst_channel():
    found = distance(np.array([[3.0, 4.0], [3.0, 4.5]]), np.array([[3.0, 4.0], [3.0, 4.0]]))
    assert found.parts == pytest.approx((0.5 / 50**0.5, 0.5 / 5, 0.5 / 32**0.5))


def test_limits_are_ten_and_thirty_floors_and_never_under_float32s_rounding():
    assert limit_of(floor_from(TRUTH)).parts == tuple(factor * FLOAT32_ROUNDING for factor in (10, 30, 30))


def test_another_honest_run_passes():
    assert row(TRUTH * (1 + 9e-7 * RANDOM.normal(size=TRUTH.shape))).status == "pass"


@given(st.integers(0, 1499))
def test_any_one_frame_off_by_a_thousandth_fails(frame):
    found = row(times(frame, 1.001))
    assert found.status == "fail"
    assert f"worst at frame {frame}," in found.description


def test_a_quiet_channel_off_by_a_thousandth_fails_beside_a_loud_one():
    found = row(times((slice(None), 1), 1.001))
    assert found.error.tensor < found.limit.tensor
    assert (found.status, found.description.split(";")[0]) == ("fail", "channel 1")


def test_a_sensitive_frame_loosens_no_other_frames_limit():
    sensitive = times(7, 1 + 1e-4)
    assert row(times(7, 1 + 2e-4), sensitive).status == "pass"
    assert row(times(8, 1 + 2e-4), sensitive).status == "fail"


@pytest.mark.parametrize(
    ("actual", "words"),
    [
        (times((3, 4), np.nan), "1 NaN of 144000 values; first at frame 3, channel 4"),
        (times((0, 0), np.inf), "1 Inf"),
        (0 * HONEST, "all zeros"),
        (1.0001 * HONEST, "constant scale of 1.0001"),
        (HONEST + 0.5, "constant offset of 0.5"),
        (HONEST + RANDOM.normal(size=96), "the same offset in every frame"),
        (times([0, 1, 1499], 2), "only the edges (frames 0-1, 1499)"),
        (times(slice(100, 120), 2), "frames 100-119"),
        (HONEST[:-1], "shape is [1499, 96], not [1500, 96]"),
        (HONEST[:1], "shape is [1, 96]"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_loose_harness_lets_through_fails_and_is_described(actual, words):
    found = row(actual)
    assert found.status == "fail"
    assert words in found.description


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_floor_or_a_truth_that_is_not_finite_passes_nothing(bad):
    assert row(HONEST, times((0, 0), bad)).status == "fail"
    assert measured("x", times((0, 0), bad), times((0, 0), bad), floor_from(HONEST)).status == "fail"
    assert not Distance(0, bad, 0).within(Distance(1, 1, 1))


def test_a_stored_floor_comes_back_and_a_damaged_one_does_not():
    floor = floor_from(times(7, 1.0001))
    back = Floor.restored(json.loads(json.dumps(floor.stored())))
    assert back.frames == floor.frames != ()
    assert back.parts == pytest.approx(floor.parts, rel=1e-3)
    for damaged in (None, [1, 1, 1], [1, np.inf, 1, [], []], [1, 1, 1, [[0, 0]], []]):
        with pytest.raises(ValueError):
            Floor.restored(damaged)


def test_no_frame_is_so_sensitive_that_zeros_pass_there():
    coarse = TRUTH * (1 + 0.01 * RANDOM.normal(size=TRUTH.shape))
    coarse[7] *= 1.1
    zeroed = coarse.copy()
    zeroed[7] = 0
    assert floor_from(coarse).frames and row(coarse, coarse).status == "pass"
    assert row(zeroed, coarse).status == "fail"


def test_an_error_past_the_ceiling_that_honest_runs_have_too_is_inconclusive():
    far, as_far = (TRUTH * (1 + 0.3 * RANDOM.normal(size=TRUTH.shape)) for _ in range(2))
    assert [row(actual, far).status for actual in (as_far, -TRUTH, 0 * TRUTH)] == [
        "inconclusive",
        "fail",
        "fail",
    ]
