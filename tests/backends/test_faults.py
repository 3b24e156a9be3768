"""Faults of the kinds in public reports, planted in a real ggml. Each is given its node, with no reference."""

import pytest
from backends.small_model import FAULTS, TYPES

import parity


@pytest.mark.parametrize("type", TYPES)
@pytest.mark.parametrize("way", [(), (5, "scheduler")])
def test_honest_kernels_pass(model, type, way):
    report = parity.kernels(capture=model.command(type, *way)).to_dict()
    assert (report["verdict"], report["findings"], report["nodes"]["unchecked"]) == ("pass", [], 0)
    assert report["graphs"] == ({"run": 5, "checked": 3} if way else {"run": 1, "checked": 1})


@pytest.mark.thinned("q4_0")
@pytest.mark.parametrize("type", ["f16", "q4_0"])
@pytest.mark.parametrize(("fault", "node", "kind"), FAULTS)
def test_a_fault_is_given_its_node(model, fault, node, kind, type):
    first = parity.kernels(capture=model.faulty(fault, node, type)).found.kernels.findings[0]
    tensor = first.node.tensor
    assert ((tensor.same_as or tensor).name, first.kind) == (node, kind), first.description


def test_a_fault_of_fusion_is_narrowed_to_the_nodes_that_run_together(model):
    assert "FUSED RMS_NORM + MUL on CPU" in parity.kernels(capture=model.faulty("gain", "gained")).last_line
    assert "(SOFT_MAX + MUL_MAT) run together" in str(
        parity.kernels(capture=model.faulty("stale-when-queued", "mix"))
    )


@pytest.mark.parametrize("type", TYPES)
def test_overwritten_memory_names_its_writer_its_reader_and_the_culprit(model, type):
    (first,) = parity.kernels(capture=model.faulty("overrun", "flash", type)).found.kernels.findings
    assert (first.kind, first.node.tensor.name) == ("overwritten", "residual")
    assert "(GELU) wrote for it was overwritten while node" in first.description
    assert "(FLASH_ATTN_EXT) ran" in first.description


@pytest.mark.parametrize("type", TYPES)
def test_a_race_that_needs_an_uninterrupted_run_is_caught(model, type):
    (first,) = parity.kernels(capture=model.faulty("race-when-queued", "mix", type)).found.kernels.findings
    assert first.kind == "varies" and "differs from run to run" in first.description


def test_a_last_bit_that_varies_passes_and_is_named(model):
    report = parity.kernels(capture=model.faulty("order-of-sums", "residual"))
    assert report and "differs from run to run, first at node" in str(report)
