"""Gates on ggml programs: the port in C++, and our own engine."""

import shutil

import numpy as np
import pytest
from gates import CASE
from ggml_port import PLACE_OF, Bench

from parity.cache import Cache
from parity.gates import golden


@pytest.fixture(scope="module")
def bench():
    with Cache() as store:
        yield Bench("qwen3-embedding", "q4_0", store)


def only(report):
    (case,) = report.to_dict()["cases"]
    return case


def test_an_unchanged_graph_is_not_run_again_and_its_kernels_are_judged(bench, monkeypatch):
    bench.gated()
    monkeypatch.setattr("parity.gates.frozen_graph.find_in", None)
    case = only(bench.gated())
    assert case["verdict"] == "pass" and case["facts"]["graph"].startswith("unchanged")
    assert "the worst is" in case["facts"]["kernels"] and case["tensors"][-1]["name"].endswith("(untapped)")


def test_another_graph_for_the_same_function_passes_at_f32s_sharpness(bench):
    case = only(bench.gated(rounding=False))
    assert case["verdict"] == "pass" and "has changed" in case["facts"]["graph"]
    assert max(row["limit"] for row in case["tensors"] if row["limit"]) < 1e-4


@pytest.mark.parametrize("fault", ["rope-base", "weight-scaled", "output-scaled", "one-frame", "post-norm"])
def test_a_new_fault_fails_its_own_tap_and_is_given_a_line(bench, fault):
    report = bench.gated(fault)
    assert (only(report)["verdict"], report.first_bad) == ("fail", PLACE_OF[fault][1])
    assert ".cpp:" in only(report)["narrowed"] and ".cpp:" in str(report).splitlines()[0]


@pytest.mark.parametrize("seed", [0, 3, 6, 45, 57])
def test_an_edited_node_is_given_its_own_line(bench, seed):
    case = only(bench.gated(edit=seed))
    assert case["verdict"] == "fail"
    assert any(f"at {place}" in case["narrowed"] for place in bench.program.truth(seed).places)


def port_case(bench, project, **how):
    project.write(
        {"name": "port", "model": "seeded", "file": str(bench.file.path), "signal": ["tokens:40"]}
        | {"capture": bench.program.template(how.pop("fault", None), **how.pop("built", {})), **how}
    )


@pytest.mark.slow
def test_freeze_refuses_to_prove_a_wrong_graph_and_keeps_the_proof_that_it_has(bench, project):
    port_case(bench, project, fault="weight-scaled")
    assert (frozen := project.freeze()).status == 1 and "allow = [" in frozen.out
    assert (unproved := project.gate()).status == 2 and "Run parity freeze" in unproved.out

    port_case(bench, project)
    assert "stored it" in project.freeze().out
    proved = project.goldens()
    port_case(bench, project, fault="weight-scaled")
    assert (project.freeze().status, project.gate().status, project.goldens()) == (1, 1, proved)


@pytest.mark.slow
def test_a_departure_of_a_graph_can_be_allowed_and_lets_in_no_other(bench, project):
    (departure,) = only(bench.judged(edit=0))["departures"]
    port_case(bench, project, built={"edit": 0}, allow=departure["ids"])
    assert (project.freeze().status, project.gate().status) == (0, 0)
    for built, status in (({"edit": 0, "rounding": False}, 0), ({"edit": 6}, 1), ({}, 1)):
        port_case(bench, project, built=built, allow=departure["ids"])
        assert project.gate().status == status


def test_a_proof_of_an_unfinished_port_does_not_stand_for_the_whole(bench, project):
    port_case(bench, project, built={"stop_at": "block_1_out"}, until="block_1_out")
    assert (project.freeze().status, project.gate().status) == (0, 0)
    port_case(bench, project, built={"stop_at": "block_1_out"})
    assert project.gate().status == 1


@pytest.mark.slow
def test_the_front_end_keeps_its_tap_when_the_graph_is_unchanged():
    with Cache() as store:
        asr = Bench("qwen3-asr", "q4_0", store)
        assert asr.gated()
        (features,) = asr.program._folder.iterdir()
        values = np.fromfile(features, np.float32)
        for factor, verdict in ((1 + 2e-7, "pass"), (1.001, "fail")):
            (values * np.float32(factor)).tofile(features)
            report = asr.gated()
            assert (only(report)["verdict"], only(report)["facts"]["graph"][:9]) == (verdict, "unchanged")
        assert report.first_bad == "mel_in"


@pytest.mark.slow
def test_our_engine_passes_with_other_kernels_than_it_was_frozen_with(project, gguf_of):
    shutil.copy(gguf_of("qwen3-asr", "q4_0"), project.folder / "model.gguf")
    assert project.freeze().status == 0
    (frozen,) = golden.read(project.folder / "parity.goldens/asr.safetensors").inputs
    assert frozen.proofs[0].own is None and not frozen.unrounded
    project.write(CASE | {"kernels": "stock", "flash": False})
    assert (outcome := project.gate()).status == 0 and "has changed" in outcome.case["facts"]["graph"]
