"""`parity run` on faulty kernels under a right graph, and on recordings."""

import shlex

import pytest
from command_line import parity
from ggml_port import Bench

from parity.api import Report
from parity.cache import Cache
from parity.runs.run import run
from parity.settings.job import Job

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bench():
    with Cache() as store:
        yield Bench("qwen3-embedding", "q4_0", store)


def judged(bench, **engine):
    return Report(run(Job.of(bench.settings() | {"capture": None} | engine), bench.reference))


def recorded(bench, folder, around=lambda command: command, **how):
    (folder / "tokens").write_text(" ".join(map(str, bench.clip().source)))
    command = bench.program.template(**how).replace("{file}", shlex.quote(str(bench.file.path)))
    outcome = parity(
        "record", "--capture", around(command.replace("{tokens}", f"{folder}/tokens")), "-o", folder / "r"
    )
    assert outcome.status == 0, outcome.err
    return {"recording": folder / "r", "file": bench.file.path, "type": None}


@pytest.mark.parametrize(
    ("fault", "op", "said"),
    [
        ("gain", "MUL", "FUSED RMS_NORM + MUL on CPU"),
        ("race", "MUL_MAT", "differs from run to run"),
    ],
)
def test_a_right_graph_on_a_wrong_kernel_fails(bench, model, fault, op, said):
    report = judged(bench, capture=model.faulty(fault, op, command=bench.program.template()))
    assert not report and said in str(report)


def test_an_honest_recording_passes(bench, tmp_path):
    report = judged(bench, **recorded(bench, tmp_path))
    assert report, str(report)


def test_a_recording_shows_a_departure_of_its_graph(bench, tmp_path):
    direct, report = bench.judged(edit=6), judged(bench, **recorded(bench, tmp_path, edit=6))
    assert not report and report.first_bad == direct.first_bad is not None


@pytest.mark.parametrize(("op", "said"), [("MUL_MAT", "kernel: MUL_MAT"), ("MUL", "(untapped)")])
def test_a_recording_shows_a_wrong_kernel(bench, model, tmp_path, op, said):
    files = recorded(bench, tmp_path, lambda command: model.faulty("lost-tail", op, command=command))
    assert said in (report := str(judged(bench, **files))) and report.splitlines()[-1].startswith("FAIL")
