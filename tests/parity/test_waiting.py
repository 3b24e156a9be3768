"""The verdict never waits for a cause, and running short of time or memory is said plainly."""

import itertools
import logging
import shlex
import sys
import threading
import time

import numpy as np
import pytest
import torch
from command_line import seeded, wav
from port import Port

from dumps import spool
from dumps.architectures import ARCHITECTURES
from dumps.reference import Pass, parameters, pieces
from dumps.traced.named import NamedModel
from parity import progress
from parity.causes import search, step
from parity.inputs import signals
from parity.replay import passes

SIGNAL = ("--signal", "speech:9000")


@pytest.fixture
def unexplained(gguf_of, tmp_path, request):
    """A dump with an error that no fault explains. Each test has its own, so that none recalls another's search."""
    taps = Port(gguf_of("qwen3-asr")).taps(signals.make(SIGNAL[1], None))
    noise = np.random.default_rng(list(request.node.name.encode())).normal(size=taps["proj_out"].shape)
    np.savez(tmp_path / "taps.npz", **taps | {"proj_out": taps["proj_out"] + np.float32(noise)})
    return ("qwen3-asr", *SIGNAL, "--dump", tmp_path / "taps.npz")


def test_the_verdict_is_printed_before_the_search_and_ctrl_c_keeps_it(unexplained, monkeypatch):
    printed = []

    def interrupt(*arguments):
        printed.append(sys.stdout.getvalue())
        raise KeyboardInterrupt

    monkeypatch.setattr(search.Search, "find", interrupt)
    outcome = seeded(*unexplained)
    assert printed[0] == "FAIL: parity does not hold\n" and outcome.out.count(printed[0]) == 1
    assert (outcome.status, outcome.case["first_bad"]) == (1, "proj_out") and "was interrupted" in outcome.out


@pytest.mark.parametrize("where", [(search.Search, "find"), (step.Step, "__init__")], ids=["search", "step"])
def test_no_failure_inside_the_search_changes_the_verdict(unexplained, monkeypatch, where):
    monkeypatch.setattr(*where, lambda *arguments: 1 / 0)
    outcome = seeded(*unexplained)
    assert (outcome.status, "Traceback" in outcome.err) == (
        1,
        False,
    ) and "the search broke off" in outcome.out


@pytest.mark.slow
def test_a_spent_budget_says_what_was_left_untried_and_is_not_recalled(unexplained):
    assert "cause:" not in seeded(*unexplained, "--cause-budget", 0).out
    assert "within --cause-budget; left untried were" in seeded(*unexplained, "--cause-budget", 0.05).out
    assert "no fault that was measured or tried" in seeded(*unexplained).out
    assert "within --cause-budget; left untried were" in seeded(*unexplained, "--cause-budget", 0.05).out


def test_the_search_gets_as_far_whatever_the_clock_says(unexplained, monkeypatch):
    usual = seeded(*unexplained, "--cause-budget", 0.02).rows["proj_out"]["no_cause"]
    hours = itertools.count(step=3600)
    monkeypatch.setattr(time, "monotonic", lambda: next(hours))
    assert (
        "left untried" in usual == seeded(*unexplained, "--cause-budget", 0.02).rows["proj_out"]["no_cause"]
    )


def test_a_long_wait_gets_lines_in_a_log_with_an_estimate(monkeypatch, capsys):
    monkeypatch.setattr(progress, "LOG_SECONDS", 0)
    shown, logger = threading.Event(), logging.getLogger("parity")
    monkeypatch.setattr(logger, "filters", [lambda record: shown.set() or True])
    with progress.on_stderr(), progress.waiting("counting", 4) as advance:
        advance()
        shown.wait()
    said = capsys.readouterr().err
    assert "counting: 1 of 4, " in said and " left\n" in said and "\r" not in said


def test_memory_that_runs_out_is_exit_2_and_no_bug(monkeypatch):
    monkeypatch.setattr(passes.Passes, "run", lambda *arguments: torch.empty(1 << 60, dtype=torch.uint8))
    outcome = seeded("qwen3-asr", "--signal", "speech:9001")
    assert outcome.refused("out of memory", "shorter input") and "bug" not in outcome.err


@pytest.mark.parametrize("end", ["os.kill(os.getpid(), 9)", "sys.exit('MemoryError')"])
def test_an_engine_that_runs_out_of_memory_is_no_failure_of_parity(end):
    command = shlex.join([sys.executable, "-c", f"import os, sys; {end}", "{audio}", "{out}"])
    assert seeded("qwen3-asr", *SIGNAL, "--command", command).refused("run out of memory")


@pytest.mark.parametrize(("arch", "length"), [("sensevoice", 40000), ("qwen3-asr", 280000)])
def test_working_in_pieces_and_on_disk_changes_no_result(checkpoint, monkeypatch, arch, length):
    request = Pass(signals.make(f"speech:{length}", None))
    with monkeypatch.context() as patched:
        patched.setattr("dumps.traced.chains._LONG_BATCH", 1000)
        whole = dict(NamedModel(ARCHITECTURES[arch], checkpoint(arch)).run(request))
    for module, name, value in (
        (pieces, "PIECE_BYTES", 10000),
        (spool, "IN_MEMORY", 0),
        (parameters, "KEPT_BYTES", 0),
    ):
        monkeypatch.setattr(module, name, value)
    for name, value in NamedModel(ARCHITECTURES[arch], checkpoint(arch)).run(request).items():
        np.testing.assert_allclose(value, whole[name], rtol=0, atol=1e-11 * np.abs(value).max())


@pytest.mark.slow
def test_what_is_only_shown_is_computed_on_request():
    plain, detailed = (
        seeded("qwen3-asr", *SIGNAL, "--type", "q8_0", flag) for flag in ("--no-details", "--details")
    )
    assert [each.rows["proj_out"]["accumulated"] is None for each in (plain, detailed)] == [True, False]
    assert plain.rows["proj_out"]["limit"] == detailed.rows["proj_out"]["limit"]


def test_audio_takes_several_paths_and_folders_and_the_report_leads_with_the_worst(speech, tmp_path):
    (tmp_path / "clips" / "more").mkdir(parents=True)
    names = ["clips/b.wav", "clips/more/a.FLAC", "c.wav", "d.wav"]
    for index, name in enumerate(names):
        wav(tmp_path / name, speech[16000:], 0.5 + index / 10)
    for stray in ("notes.txt", "._b.wav"):
        (tmp_path / "clips" / stray).write_text("not audio")
    outcome = seeded(
        "qwen3-asr", "--no-details", "--audio", tmp_path / "clips", *(tmp_path / name for name in names[2:])
    )
    assert [case["name"] for case in outcome.report["cases"][:4]] == [str(tmp_path / name) for name in names]
    assert "8 cases: 8 pass. The worst is " in outcome.out and outcome.out.count("\nproj_out  ") == 1
    (tmp_path / "empty").mkdir()
    assert seeded("qwen3-asr", "--audio", tmp_path / "empty").refused("holds no recordings")
