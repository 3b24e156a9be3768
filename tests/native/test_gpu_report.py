"""How scripts/gpu-report spends a host's time, on steps that only write a line."""

import importlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPTS = Path(__file__).parents[2] / "scripts"
# As Ctrl-C or the host's time limit does, the first time only.
INTERRUPT = """
if not os.path.exists('cut'):
    open('cut', 'w').close(), os.kill(os.getppid(), signal.SIGINT), signal.pause()
"""


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Runs steps, each as (name, code, settings). Gives the status, the steps that started, and the summary's lines."""
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.chdir(tmp_path)
    runner = importlib.import_module("gpu_host.runner")
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)

    def run(*steps, sources="these", seconds=600):
        (started := tmp_path / "started").write_text("")
        start = "import os, signal, sys; print({!r}, file=open('started', 'a'), flush=True)\n"
        made = [
            runner.Step(name, (sys.executable, "-c", start.format(name) + code), **settings)
            for name, code, settings in steps
        ]
        status = runner.Runner(tmp_path / "state", tmp_path / "out", {}, seconds).run(made, sources)
        summary = (tmp_path / "out/summary.txt").read_text().splitlines()
        return status, started.read_text().split(), [line.partition(";")[0] for line in summary[:-1]]

    yield run
    signal.signal(signal.SIGINT, earlier)


def writes(*peers):
    runtimes = [{"name": name, "best": 1.0, "ratio": 1.0} for name in ("ours", *peers)]
    return f"open(sys.argv[-1], 'w').write({json.dumps({'runtimes': runtimes})!r})"


def test_a_report_that_was_cut_short_goes_on_and_keeps_its_failures(report):
    steps = ("a", "sys.exit(1)", {}), ("b", INTERRUPT, {}), ("c", "", {})
    assert report(*steps) == (3, ["a", "b"], ["FAILED (exit 1) a", "not run b", "not run c"])
    assert report(*steps) == (1, ["b", "c"], ["FAILED (exit 1) a", "ok b", "ok c"])


@pytest.mark.parametrize(("code", "sources"), [("", "others"), ("pass", "these")])
def test_a_result_of_other_sources_or_another_command_is_not_kept(report, code, sources):
    report(("a", "", {}), ("b", INTERRUPT, {}))
    assert report(("a", code, {}), ("b", INTERRUPT, {}), sources=sources)[:2] == (0, ["a", "b"])


def test_a_finished_report_starts_again(report):
    assert report(("a", "", {})) == report(("a", "", {})) == (0, ["a"], ["ok a"])


def test_a_crash_loses_no_other_result_unless_nothing_can_work_without_it(report):
    crash = "os.kill(os.getpid(), signal.SIGKILL)"
    assert report(("a", crash, {}), ("b", "", {})) == (1, ["a", "b"], ["FAILED (exit -9) a", "ok b"])
    assert report(("a", crash, {"vital": True}), ("b", "", {}))[:2] == (1, ["a"])


@pytest.mark.parametrize(
    ("code", "line"),
    [
        (writes("pytorch"), "ok a"),
        (writes(), "FAILED (pytorch did not run) a"),
        ("", "FAILED (no report) a"),
    ],
)
def test_a_benchmark_needs_its_report_and_its_peer(report, code, line):
    assert report(("a", code, {"reports": True, "needs_peer": "pytorch"}))[::2] == (line != "ok a", [line])


@pytest.mark.slow
def test_a_step_that_never_ends_is_a_failure_and_a_build_is_only_unfinished(report):
    assert report(("a", "signal.pause()", {}), seconds=6)[::2] == (1, ["FAILED (too slow for one command) a"])
    assert report(("a", "signal.pause()", {"resumes": True}), seconds=1)[::2] == (3, ["not run a"])


def test_python_on_the_host_imports_what_was_built_and_not_the_checkout_it_runs_in(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    monkeypatch.setenv("PYTHONPATH", str(SCRIPTS))
    (tmp_path / "site").mkdir()
    for place in (tmp_path, tmp_path / "site"):
        (place / "engine.py").write_text(f"print({place.name!r})")
    environment = os.environ | importlib.import_module("gpu_host.plan").environment("cuda", tmp_path, True)
    assert (
        subprocess.check_output([sys.executable, "-c", "import engine"], cwd=tmp_path, env=environment)
        == b"site\n"
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["cuda", "--only=wisper-*"], "no check matches 'wisper-*'"),
        (["cuda", "missing"], "missing is no kit"),
    ],
)
def test_a_mistyped_command_is_refused_before_any_step(words, message, tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "gpu_host", *words, "--out", tmp_path / "out"],
        cwd=SCRIPTS,
        capture_output=True,
        text=True,
    )
    assert (done.returncode, (tmp_path / "out").exists()) == (2, False)
    assert message in done.stderr
