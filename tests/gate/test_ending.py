"""Whatever an engine or the machine does, a command ends, leaves nothing behind, and blames the right party."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from command_line import parity
from gates import CASE

from parity.engines.child import Child
from parity.engines.command import Command
from parity.errors import EngineCrash, ParityError
from parity.processes import Process, run_program


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def gone(pid_file):
    status = Path(f"/proc/{int(pid_file.read_text())}/stat")

    def ended():
        try:
            return ") Z " in status.read_text()
        except OSError:
            return True

    return eventually(ended)


@pytest.mark.parametrize("how", ["command", "capture"])
def test_a_hang_fails_the_case_and_shows_the_last_output(project, how):
    hang = "sh -c 'echo loading layer 7; sleep 600 & echo $! > helper.pid; wait' {audio} {out}"
    project.write(CASE | {how: hang, "timeout": 0.5})
    outcome = project.gate()
    assert outcome.status == 1
    assert "did not finish in 0.5 s" in outcome.problems["engine"]
    assert "loading layer 7" in outcome.problems["engine"]
    assert gone(project.folder / "helper.pid")


def test_our_own_engine_is_bounded_too(project):
    project.write(CASE | {"timeout": 0.001})
    assert "did not finish" in project.gate().problems["engine"]
    with Child(__import__, "time") as child, pytest.raises(EngineCrash, match=r"finish in 0\.2 s"):
        child.call("sleep", 600, timeout=0.2)


def test_a_program_that_ignores_sigterm_is_killed(monkeypatch):
    monkeypatch.setattr("parity.processes._GRACE", 0.1)
    with pytest.raises(EngineCrash, match="it printed nothing"):
        run_program(["sh", "-c", "trap '' TERM; sleep 600"], 0.2)


def test_the_default_timeout_grows_with_the_input():
    second, tokens = np.zeros(16_000, np.float32), np.zeros(120, np.int64)
    assert [Command().timeout(each) for each in ([], [second], [second] * 10, [tokens])] == [
        600,
        630,
        900,
        660,
    ]
    assert Command(timeout=5).timeout([second]) == 5


@pytest.mark.parametrize(
    ("script", "status"),
    [
        ("cp good $1; sleep 600 & echo $! > helper.pid", 0),
        ("cp good $1; echo {} > ${1%.*}.json", 0),
        ("cp good $1.safetensors; echo {} > $1.json", 0),
        ("cp good $1.bin; echo {} > $1.a", 0),
        ("echo {} > $1.json", 1),
        ("echo No space left on device; exit 1", 2),
    ],
)
def test_helpers_and_sidecars_are_not_the_result(project, good_dump, script, status):
    (project.folder / "good").write_bytes(good_dump)
    project.write(CASE | {"command": f"sh -c '{script}' {{audio}} {{out}}"})
    assert project.gate().status == status
    assert "helper" not in script or gone(project.folder / "helper.pid")


@pytest.fixture(scope="module")
def good_dump(frozen, tmp_path_factory):
    out = tmp_path_factory.mktemp("dump") / "good"
    assert (
        parity("dump", "--file", frozen / "model.gguf", "--audio", frozen / "a.wav", "--out", out).status == 0
    )
    return out.read_bytes()


@pytest.mark.thinned("15")
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_a_signal_ends_the_engines_group_and_removes_temporary_files(project, tmp_path, number):
    (temporary := tmp_path / "tmp").mkdir()
    project.write(CASE | {"command": "sh -c 'sleep 600 & echo $! > helper.pid; wait' {audio} {out}"})
    pid = project.folder / "helper.pid"
    with subprocess.Popen(
        [sys.executable, "-m", "parity", "gate", project.file],
        env=os.environ | {"TMPDIR": str(temporary)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as gate:
        assert eventually(lambda: pid.exists() and pid.read_text())
        gate.send_signal(number)
    assert gone(pid)
    if number != signal.SIGKILL:
        assert (gate.returncode, list(temporary.iterdir())) == (130, [])


@pytest.mark.thinned(every=2)
@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("parity gate absent 2> /dev/full", 2, ""),
        ("parity cache >&- 2>&-", 0, ""),
        ("parity cache > /dev/full", 2, "cannot write to stdout"),
        ("convert qwen3-asr seeded out.gguf > /dev/full", 2, "cannot write to stdout"),
        ("ulimit -f 20; parity gate", 2, "set TMPDIR"),
    ],
)
def test_a_closed_or_full_stream_or_folder_gives_no_traceback(project, line, status, said):
    project.write(CASE | {"command": "true {audio} {out}"})
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        line, shell=True, cwd=project.folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == status
    assert said in done.stderr and "Traceback" not in done.stderr and "Exception" not in done.stderr


def test_a_library_that_the_engine_lacks_is_no_failure_of_parity():
    with pytest.raises(ParityError, match="No module named 'absent'"):
        Child(__import__, "absent")


def test_a_helper_that_leaves_the_process_group_is_ended_too(tmp_path):
    helper = (
        "setsid sh -c 'echo $$ > helper.pid; exec sleep 600' & until [ -s helper.pid ]; do sleep 0.01; done"
    )
    run_program(["sh", "-c", helper], 60, tmp_path)
    assert gone(tmp_path / "helper.pid")


def test_only_both_ends_of_a_flood_of_output_are_kept():
    with Process(["sh", "-c", "echo first; head -c 20000000 /dev/zero; echo last"]) as process:
        process.finish(60)
        kept = process.output()
    assert len(kept) < 1 << 20 and kept.startswith(b"first") and kept.endswith(b"last\n")


@pytest.mark.parametrize("make", ['mkfifo "$1"', 'mkdir "$1"; mkfifo "$1/proj_out.npy"', 'mkfifo "$1.npz"'])
def test_a_pipe_in_place_of_the_dump_is_not_waited_for(project, make):
    project.write(CASE | {"command": f"sh -c '{make}' {{audio}} {{out}}"})
    assert "is a pipe or a device" in project.gate().problems["engine"]


@pytest.mark.thinned("json")
@pytest.mark.parametrize("kind", ["json", "junit", "markdown", "html"])
def test_a_refusal_leaves_no_earlier_report_and_removes_no_other_file(project, kind):
    report, other = project.folder / "report", project.folder / "other"
    other.write_text('{"version": 2}')
    assert parity("gate", project.file, f"--{kind}", report).status == 0 and report.exists()
    project.file.write_text("not TOML")
    assert [parity("gate", project.file, f"--{kind}", each).status for each in (report, other)] == [2, 2]
    assert (report.exists(), other.exists()) == (False, True)
