"""Matching by value, on a small residual network in NumPy."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dumps.taps import Tap, TapTable
from parity.capture.candidates import Candidate, Role
from parity.capture.pieces import by_role, joined
from parity.match.matching import Matcher
from parity.match.notes import matching_notes
from parity.match.targets import ReplayedTargets, SketchedTargets
from parity.verdict.sketch import sketch

ROWS, WIDTH, DEPTH = 24, 32, 6
RNG = np.random.default_rng(0)
INPUT = RNG.standard_normal((ROWS, WIDTH))
WEIGHTS = RNG.standard_normal((DEPTH, 2, WIDTH, WIDTH)) / WIDTH**0.5
TAPS = ["in", *(f"block{n}" for n in range(DEPTH)), "out"]


def half(x, block, part, gain=1.0):
    return x + 0.15 * gain * np.tanh(x @ WEIGHTS[block, part])


def finish(x):
    return np.roll(x, 1, axis=1) / x.std(axis=1, keepdims=True)


def step(tap, known):
    if tap == "in":
        return INPUT
    before = TAPS[TAPS.index(tap) - 1]
    x = known[before] if before in known else step(before, known)
    return finish(x) if tap == "out" else half(half(x, int(tap[5:]), 0), int(tap[5:]), 1)


def engine(gains=(), start=INPUT):
    """Every tensor of its stream, under its true name. `gains` spoil the second half of some blocks."""
    tensors = {"in": (x := start)}
    for n in range(DEPTH):
        tensors[f"middle{n}"] = x = half(x, n, 0)
        tensors[f"block{n}"] = x = half(x, n, 1, dict(gains).get(n, 1.0))
    return tensors | {"out": finish(x)}


TABLE, SHAPES = TapTable(*map(Tap, TAPS)), dict.fromkeys(TAPS, INPUT.shape)
REPLAYED = ReplayedTargets(TABLE, SHAPES, step)
SKETCHED = SketchedTargets(TABLE, SHAPES, {tap: sketch(tap, engine()[tap]) for tap in TAPS})
RIGHT = {tap: tap for tap in TAPS}


def matched(tensors, targets=REPLAYED, ordered=True, **named):
    matcher = Matcher(targets, ordered, named)
    matcher.add([Candidate(name, value) for name, value in tensors.items()])
    return matcher


def names(matcher):
    return {tap: match.view.candidate.name for tap, match in matcher.found.items()}


@pytest.mark.parametrize("targets", [REPLAYED, SKETCHED], ids=["replay", "sketches"])
@given(st.permutations(list(engine())))
def test_every_tap_is_found_in_any_order(targets, order):
    assert names(matched({name: engine()[name] for name in order}, targets, ordered=False)) == RIGHT


@given(st.integers(0, DEPTH - 1), st.sampled_from([1.01, 1.5, 3.0, 30.0, -1.0]))
def test_a_faulty_tap_and_those_after_it_are_found(block, gain):
    assert names(matched(engine({block: gain}))) == RIGHT


@pytest.mark.parametrize(
    "stored",
    [
        lambda x: x.T,
        lambda x: x.astype(np.float16),
        lambda x: x.reshape(-1),
        lambda x: x.reshape(1, 3, 8, WIDTH),
        lambda x: x.reshape(3, 8, WIDTH).swapaxes(1, 2),
    ],
)
def test_other_layouts_come_back_in_the_taps_own(stored):
    tensors = matched({name: stored(value) for name, value in engine().items()}).tensors()
    assert list(tensors) == TAPS
    for tap, value in tensors.items():
        np.testing.assert_allclose(value, engine()[tap], atol=5e-3)


def test_padding_rows_are_cut_off_unless_they_reach_the_output():
    padded = engine(start=np.concatenate([INPUT, INPUT[:5] + 1]))
    assert {value.shape for value in matched(padded).tensors().values()} == {(ROWS + 5, WIDTH)}
    trimmed = matched(padded | {"trimmed": padded["out"][:ROWS]})
    assert {value.shape for value in trimmed.tensors().values()} == {INPUT.shape}


@pytest.mark.parametrize("targets", [REPLAYED, SKETCHED], ids=["replay", "sketches"])
@pytest.mark.parametrize("spoil", [lambda x: x * 1.001, lambda x: x * 5, np.negative, lambda x: x[:-1]])
def test_a_right_output_that_is_then_spoiled_is_not_the_output(targets, spoil):
    assert names(matched(engine() | {"later": spoil(engine()["out"])}, targets))["out"] == "later"


def test_with_no_order_two_outputs_are_no_match():
    matcher = matched(engine() | {"later": engine()["out"] * 1.001}, ordered=False)
    assert (
        "out" not in matcher.found and "out is in doubt between out and later" in matching_notes(matcher)[0]
    )


def test_two_tensors_about_as_near_are_no_match():
    tensors = {name: value for name, value in engine().items() if name != "block2"}
    for name in "ab":
        tensors[name] = engine()["block2"] + 0.01 * RNG.standard_normal(INPUT.shape)
    matcher = matched(tensors, ordered=False)
    assert names(matcher) == {tap: tap for tap in TAPS if tap != "block2"}
    assert "missing" in matching_notes(matcher)[1] and "block2" in matching_notes(matcher)[1]


@pytest.mark.parametrize("targets", [REPLAYED, SKETCHED], ids=["replay", "sketches"])
@given(st.sets(st.sampled_from(TAPS)))
def test_an_absent_tap_is_not_taken_from_its_neighbours(targets, kept):
    tensors = {tap: engine()[tap] for tap in TAPS if tap in kept} | {"noise": INPUT[::-1]}
    assert names(matched(tensors, targets, ordered=False)) == {tap: tap for tap in kept}


def test_a_skipped_block_is_matched_to_its_input():
    x, tensors = INPUT, {"in": INPUT}
    for n in (0, 1, 3, 4, 5):
        tensors[f"block{n}"] = x = half(half(x, n, 0), n, 1)
    assert names(matched(tensors | {"out": finish(x)})) == RIGHT | {"block2": "block1"}


def test_named_taps_are_kept_and_guide_the_rest():
    tensors = engine({1: 30.0})
    named = {tap: tensors.pop(tap) for tap in ("block1", "out")}
    assert names(matched(tensors, ordered=False, **named)) == {tap: tap for tap in TAPS if tap not in named}


def test_a_tensor_of_nan_is_pointed_out():
    assert "the first tensor with NaN or Inf is block3" in matching_notes(matched(engine({3: np.nan})))


def test_an_input_in_pieces_is_joined():
    pieces = [
        Candidate(name, value[rows].T, role=Role(nth=node))
        for rows in [np.s_[:16], np.s_[16:]]
        for node, (name, value) in enumerate(engine().items())
    ]
    matcher = Matcher(REPLAYED, ordered=True)
    matcher.add([whole for each in by_role(pieces) for whole in joined(each)])
    np.testing.assert_array_equal(matcher.tensors()["block4"], engine()["block4"])
