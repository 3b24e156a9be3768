"""Graphs that a scheduler splits between two backends, in scheduled.c."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from parity.capture.program import Captured, can_capture
from parity.graph.flow import Flow
from parity.graph.kernels import Kernels
from parity.graph.store import Store
from parity.graph.values import evaluate
from parity.graph.watching import watch

pytestmark = pytest.mark.skipif(not (can_capture() and shutil.which("gcc")), reason="needs Linux and gcc")


def filled(rows, step):
    return ((np.arange(rows * 16) * step % 17 - 8) / 16).reshape(rows, 16)


X = filled(10, 5)
Y = [np.tanh(X @ filled(16, step).T) + X * X for step in (3, 4)]


def built(prefix, folder):
    source, binary = Path(__file__).with_name("scheduled.c"), folder / "scheduled"
    libraries = [f"-L{prefix}/lib", "-lggml", "-lggml-base", "-lggml-cpu", f"-Wl,-rpath,{prefix}/lib"]
    subprocess.run(["gcc", f"-I{prefix}/include", source, *libraries, "-o", binary], check=True)
    return binary


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    site = next(Path(each) for each in sys.path if Path(each, "lib/libggml-base.so").exists())
    return built(site, tmp_path_factory.mktemp("scheduled"))


@dataclass
class Seen:
    flow: Flow
    kernels: Kernels
    output: str

    @property
    def exact(self):
        results = [each for graph in self.flow.graphs for each in graph.results]
        found = dict(evaluate(results, {}))
        return [found[each].squeeze() for each in results]


def seen(binary, folder, *words):
    flow, kernels = Flow(Store(folder)), Kernels()
    with Captured(lambda _: [str(binary), *words], folder).running() as program:
        for live in program.graphs():
            watch(flow, flow.add(live), live, listener=kernels)
        program.require_an_orderly_end()
        return Seen(flow, kernels, program.process.output().decode())


@pytest.mark.parametrize(
    "words",
    [
        pytest.param("", id="allocated by the program"),
        pytest.param("lazy", id="allocated and reordered as it is computed"),
        pytest.param("binding", id="allocated through a binding"),
        pytest.param("refilled", id="a weight is written again on the device"),
        pytest.param("refilled on-the-host", id="a weight is written again on the host"),
    ],
)
def test_a_split_graph_is_read_through_its_copies(binary, words, tmp_path):
    run = seen(binary, tmp_path, *words.split())
    assert "copied x" in run.output and "copied bent" in run.output
    np.testing.assert_allclose(run.exact, Y, atol=1e-12)
    assert not run.kernels.findings and run.kernels.count == 8
    devices = {node.tensor.op: node.tensor.device for node in run.flow.graphs[0].nodes}
    assert (devices["TANH"], devices["ADD"]) == ("CPU", "Far")
    assert [each.tensor.name for each in run.flow.graphs[0].inputs if each.tensor.is_input] == ["x"]


def test_a_damaged_copy_is_charged_to_the_node_that_reads_it(binary, tmp_path):
    run = seen(binary, tmp_path, "bad-copy")
    np.testing.assert_allclose(run.exact, Y, atol=1e-12)
    assert [each.node.tensor.op for each in run.kernels.findings] == ["ADD", "ADD"]


def test_the_programs_own_callback_is_still_called(binary, tmp_path):
    run = seen(binary, tmp_path, "listening")
    assert "heard 2" in run.output and run.kernels.count == 8 and not run.kernels.findings


@pytest.fixture(scope="module")
def on_vulkan(tmp_path_factory):
    """Against the ggml beside llama.cpp. scripts/vulkan-ci shows how to get a software device."""
    prefix = Path(shutil.which("llama-mtmd-cli") or "/absent").resolve().parent.parent
    if not ((prefix / "lib/libggml-vulkan.so").exists() and (prefix / "include/ggml.h").exists()):
        pytest.skip("there is no llama.cpp with Vulkan on PATH")
    binary = built(prefix, tmp_path_factory.mktemp("scheduled"))
    if subprocess.run([binary, "vulkan"], capture_output=True).returncode == 77:
        pytest.skip("there is no Vulkan device")
    return binary


@pytest.mark.slow
@pytest.mark.parametrize("words", ["", "unmarked", "lazy"])
def test_two_buffers_with_the_same_addresses_are_two_memories(on_vulkan, words, tmp_path):
    run = seen(on_vulkan, tmp_path, "vulkan", *words.split())
    np.testing.assert_allclose(run.exact, Y, atol=1e-12)
    assert not run.kernels.findings and set(run.kernels.devices) == {"CPU", "Vulkan0"}
    memories = {each.tensor.lasting for graph in run.flow.graphs for each in graph.inputs} - {None}
    assert len(memories) == 2
