"""A traced model against a ggml program that quantizes its own weights."""

import shlex
import sys

import numpy as np
import pytest
import small_port

import parity


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    np.savez(weights := tmp_path_factory.mktemp("port") / "w.npz", **small_port.build()[0].state_dict())

    def run(*variants, **flags):
        command = shlex.join([sys.executable, small_port.__file__, str(weights), "{input}", *variants])
        flags = {"cause_budget": 0.001, "details": False} | flags
        return parity.run(arch=f"{small_port.__file__}:build", capture=command, **flags)

    return run


def case(report):
    return report.to_dict()["cases"][0]


def errors(report):
    return [row["error"] for row in case(report)["tensors"] if row["error"] is not None]


@pytest.mark.thinned(every=2)
@pytest.mark.parametrize(
    ("variants", "how"),
    [
        ("", "all 10 are the checkpoint's"),
        ("two-graphs", "all 10 are the checkpoint's"),
        ("joined", "2 joined"),
        ("permuted", "4 by rows"),
        ("gain-folded", "4 folded"),
        ("scale-folded joined", "2 folded"),
    ],
)
def test_an_honest_port_at_q4_0_equals_upstream_however_its_weights_are_laid_out(judged, variants, how):
    report = judged(*variants.split())
    assert report, str(report)
    assert max(errors(report)) < 1e-7 and how in case(report)["facts"]["its weights"]


@pytest.mark.parametrize(
    ("variants", "said"),
    [
        ("weight-scaled", "layers.1.gate.weight: is the checkpoint's tensor scaled by about 1.0"),
        ("stranger", "is none of the checkpoint's tensors"),
        ("unread-rows", "embed.weight"),
        ("swapped-rows", "embed.weight"),
        ("unread-rows f32", "embed.weight: differs from the checkpoint"),
    ],
)
def test_a_wrong_weight_is_a_finding_even_where_this_input_never_reads_it(judged, variants, said):
    report = judged(*variants.split())
    assert case(report)["verdict"] == "fail" and said in str(report)


def test_every_departure_is_listed_once_with_all_its_places(judged):
    scale, branch = case(judged("scale", "branch"))["departures"]
    assert "SCALE(scale=0.126)" in scale["title"] and "mul(other=0.125)" in scale["title"]
    assert "upstream has no such operation" in branch["title"]
    assert scale["taps"] == branch["taps"] == ["layers.0", "layers.1"]
    assert scale["upstream_place"].startswith("small_port.py:")
    # The branch is linear in its scale, and tanh is nearly so here.
    assert scale["moves_output"] / branch["moves_output"] == pytest.approx(0.8, rel=0.05)


@pytest.mark.slow
def test_an_id_allows_its_own_departure_at_its_own_size_and_nothing_else(judged):
    (departure,) = case(judged("scale"))["departures"]
    assert departure["ids"] == case(judged("scale", "f32", "two-graphs"))["tensors"][1]["cause_ids"]
    assert judged("scale", allow=departure["ids"])
    changed = judged("larger-scale", allow=departure["ids"], cause_budget=0)
    assert not changed and "no longer needed" not in str(changed)
    (other,) = case(judged("scale", "branch", allow=departure["ids"]))["departures"]
    assert "1.01" in other["title"]
    assert "is no longer needed" in str(judged(allow=departure["ids"]))


def test_such_an_id_is_refused_where_no_graph_is_judged():
    with pytest.raises(parity.ParityError, match="no graph is judged here"):
        parity.judge(*small_port.build(), {"output": np.zeros((12, 32))}, allow=["scale-0123abcd"])


@pytest.mark.thinned("custom")
@pytest.mark.parametrize(
    ("way", "why"), [("custom", "MAP_CUSTOM1, cannot be computed here"), ("host", "the program's own code")]
)
def test_a_step_that_cannot_be_interpreted_is_replayed_and_says_so(judged, way, why):
    report = judged(way)
    rows = {row["name"]: row for row in case(report)["tensors"]}
    assert report and why in str(report), str(report)
    assert rows["layers.0"]["limit"] < 1e-5 < rows["layers.1"]["limit"]
    assert judged(way, "wrong", cause_budget=0).first_bad == "layers.1"


def test_a_flagged_output_that_is_not_the_models_fails(judged):
    report = judged("cut")
    assert case(report)["verdict"] == "fail" and "flagged output" in str(report)
    assert judged("cut", leave_out=["rest-of-graph"])
    assert case(judged("rival", cause_budget=0))["verdict"] == "fail"
