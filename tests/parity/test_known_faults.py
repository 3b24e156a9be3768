"""Every fault of the catalogue, made in an engine that shares no code with it."""

import functools

import pytest
from known_faults import PLACE_OF, TOKENS, Bench, mistake
from port import MISTAKES

import parity
from parity.cache import Cache
from parity.faults.catalogue import CATALOGUE

# The first is random, and the second leaves nothing to compare.
NEVER_NAMED = {"dither", "one-nan"}


@pytest.fixture(scope="module")
def bench():
    with Cache() as store:
        yield functools.cache(lambda arch: Bench(arch, "f32", store))


@pytest.fixture(scope="module")
def outcome_of(bench):
    @functools.cache
    def judged(id):
        here = bench(PLACE_OF[id][0])
        return here.judged(here.clip(id), mistake(id))

    return judged


def test_the_port_can_make_every_fault():
    assert {fault.id for fault in CATALOGUE} == set(MISTAKES) == set(PLACE_OF)
    assert {fault.id for fault in CATALOGUE if not fault.provable} == NEVER_NAMED


@pytest.mark.parametrize(
    "id", ["zero-padding", "clamp-before-cut", "log-floor-added", "attention-option", "dither", "rope-base"]
)
def test_each_input_passes_without_its_mistake(bench, id):
    here = bench(PLACE_OF[id][0])
    assert here.judged(here.clip(id)).report


@pytest.mark.thinned(every=8)
@pytest.mark.parametrize("id", [fault.id for fault in CATALOGUE])
def test_a_fault_is_caught_located_and_named(outcome_of, id):
    outcome = outcome_of(id)
    assert not outcome.report
    assert outcome.report.first_bad == PLACE_OF[id][1], str(outcome.report)
    assert outcome.named == ([] if id in NEVER_NAMED else [id]), str(outcome.report)


ALLOWED = """
    end-padding log-floor frame-count lfr-edges language-option norm-epsilon tanh-gelu bias-dropped first-position
    rope-base padding-visible fsmn-leak ragged-chunk chunk-padding-value weight-transposed modules-swapped
    post-norm one-channel gelu-table attention-rounded"""


@pytest.mark.thinned(every=8)
@pytest.mark.parametrize("id", ALLOWED.split())
def test_the_printed_id_allows_the_fault(bench, outcome_of, id):
    here, rows = bench(PLACE_OF[id][0]), outcome_of(id).report.to_dict()["cases"][0]["tensors"]
    ids = tuple(each for row in rows for each in row["cause_ids"])
    report = here.judged(here.clip(id), mistake(id), allow=ids).report
    assert report, str(report)


def test_rows_of_padding_can_be_allowed(bench):
    here, id = bench("qwen3-asr"), "padding-not-trimmed"
    assert here.judged(here.clip(id), mistake(id), allow=(id,)).report
    assert not here.judged(
        here.clip(id), mistake(id), mistake("tanh-gelu"), allow=(id,), cause_budget=0
    ).report


def test_the_public_api_says_the_same(outcome_of):
    outcome = outcome_of("rope-pairing")
    flags = {
        "arch": "qwen3-embedding",
        "model": "seeded",
        "signal": TOKENS,
        "dump": outcome.taps,
        "details": False,
    }
    rows = parity.run(**flags, cause_budget=600).to_dict()["cases"][0]["tensors"]
    assert [row for row in rows if row["status"] == "fail"] == [outcome.row]
    assert parity.run(**flags, allow=outcome.row["cause_ids"])
