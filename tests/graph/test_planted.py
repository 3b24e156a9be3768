"""Faults and edits in a C++ port, at q4_0. scripts/graph_faults.py counts them all."""

import functools

import pytest
from ggml_port import PLACE_OF, Bench, arch_of_edit

import parity
from parity import ParityError
from parity.cache import Cache

# One of each way in which a tap has to be found: near, far, misshapen, not finite, constant, or after a right value.
QUICK = (
    "norm-epsilon",
    "rope-pairing",
    "one-frame",
    "rows-lost",
    "one-nan",
    "not-chunked",
    "language-option",
)
EDITS = (0, 3, 9, 22, 45, 59, 112, 147, 163, 182)


@pytest.fixture(scope="module")
def bench():
    with Cache() as store:
        yield functools.cache(lambda arch, type="q4_0": Bench(arch, type, store))


def departures(report):
    return report.to_dict()["cases"][0]["departures"]


@pytest.mark.parametrize("arch", ["qwen3-embedding", "qwen3-asr", "sensevoice"])
def test_the_honest_port_passes_at_float32s_sharpness(bench, arch):
    report = bench(arch).judged(details=False)
    assert report, str(report)
    assert report.to_dict()["smallest_fault"]["block_work"] < 1e-4


@pytest.mark.slow
def test_quiet_frames_widen_no_limit_of_a_graph():
    report = parity.run(arch="funasr-nano", model="seeded", type="q4_0", details=False)
    assert report and report.to_dict()["smallest_fault"]["tap"] < 1e-4


@pytest.mark.parametrize(
    "id", [id if id in QUICK else pytest.param(id, marks=pytest.mark.slow) for id in PLACE_OF]
)
def test_a_known_fault_is_located(bench, id):
    arch, tap = PLACE_OF[id]
    assert bench(arch).judged(id, cause_budget=0, details=False).first_bad == tap


@pytest.mark.thinned(every=3)
@pytest.mark.parametrize("seed", EDITS)
def test_an_edit_is_given_its_source_line(bench, seed):
    here = bench(arch_of_edit(seed))
    report = here.judged(edit=seed, cause_budget=0.001, details=False)
    place = departures(report)[0]["place"]
    assert place in here.program.truth(seed).places and place in str(report).splitlines()[-1]


@pytest.mark.parametrize(
    ("id", "said"),
    [
        ("sliding-window", "and upstream's keys 0 to"),
        ("attention-scale", "times upstream's"),
        ("last-keys-hidden", "keys, and upstream's 18"),
    ],
)
def test_attention_is_looked_into(bench, id, said):
    (departure,) = departures(bench(PLACE_OF[id][0]).judged(id, cause_budget=0.001, details=False))
    assert said in departure["title"]


@pytest.mark.thinned("rope-base")
@pytest.mark.parametrize(
    ("id", "budget"), [("rope-base", 60), ("norm-epsilon", 60), ("sliding-window", 0.001)]
)
def test_the_printed_id_allows_the_fault(bench, id, budget):
    here = bench(PLACE_OF[id][0])
    (departure,) = departures(here.judged(id, cause_budget=budget, details=False))
    assert departure["ids"][0].startswith(id) == (budget > 1)
    assert here.judged(id, allow=departure["ids"], details=False)


def test_an_unfinished_port_is_told_how_far_it_is_right_and_passes_that_far(bench):
    judged = functools.partial(
        bench("qwen3-embedding").judged, stop_at="block_1_out", details=False, cause_budget=0
    )
    assert not (report := judged()) and "right as far as block_1_out" in str(report)
    assert (
        str(judged(until="block_1_out")).splitlines()[-1]
        == "PASS: parity holds; left out: all after block_1_out"
    )
    assert not judged(until="block_2_out") and not judged("rope-base", until="block_1_out")
    assert bench("qwen3-embedding").judged("rope-base", until="block_0_out", details=False)
    with pytest.raises(ParityError, match="--until block_9_out names no tap"):
        judged(until="block_9_out")
