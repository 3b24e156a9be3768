"""Each task's page, followed word for word in a new folder. Its commands must print what it shows."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from backends.small_model import SmallModel
from command_line import TINY, parity, wav
from manual_pages import PAGES, ROOT, blocks, our_words

import convert
from parity.gates import config

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="programs are captured")
QUICK = ("docs/check-your-port.md", "docs/find-a-bad-kernel.md")  # the others need published weights
TASKS = [each for each in PAGES if any(block.output for block in blocks(each))]


def shape_of(line):
    """Without what depends on the machine: numbers, widths, whisper.cpp's lines and the tap nearest its limit."""
    line = re.sub(r"whisper\.cpp:\d.*|graph \d+, node \d.*|its limit, at .*", "", line)
    return " ".join(re.sub(r"(?<![\w.:])\d[\d.,]*(e-?\d+)?", "N", line).split())


def missing(shown, printed):
    """The first line that is shown and was not printed in its place."""
    lines, skipping = [shape_of(each) for each in printed.splitlines()], False
    for line in shown.splitlines():
        if line != "...":
            if shape_of(line) not in (lines if skipping else lines[:1]):
                return line
            del lines[: lines.index(shape_of(line)) + 1]
        skipping = line == "..."
    return None if skipping else next(iter(lines), None)


@pytest.fixture
def readers_folder(page, tmp_path, monkeypatch, speech):
    """With what the page takes the reader to have."""
    text = (ROOT / page).read_text(encoding="utf-8")
    if "--engine whisper-cpp" in text and not shutil.which("whisper-cli"):
        pytest.skip("whisper-cli is not on PATH")
    shutil.copytree(ROOT / "examples/port", tmp_path, dirs_exist_ok=True)
    (tmp_path / "clips").mkdir()
    shutil.copy(wav(tmp_path / "speech.wav", speech), tmp_path / "clips")
    if "my-fine-tune" in text:
        shutil.copytree(
            convert.open_source("whisper", TINY).weight_files[0].parent, tmp_path / "my-fine-tune"
        )
    if "./my-program model.bin" in text:
        (tmp_path / "my-program").write_text(
            f"#!/bin/sh\nexec {SmallModel(tmp_path).faulty('lost-tail', 'qkv')}\n"
        )
        (tmp_path / "my-program").chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    yield tmp_path
    sys.modules.pop("model", None)


@pytest.mark.parametrize(
    "page", [pytest.param(each, marks=() if each in QUICK else pytest.mark.slow) for each in TASKS]
)
def test_a_page_prints_what_it_shows(page, readers_folder, capsys):
    variables = []
    for block in (each for each in blocks(page) if not each.exempt):
        printed, statuses = "", []
        if block.language == "python":
            capsys.readouterr()
            exec(block.code, {})
            printed = capsys.readouterr().out
        elif block.language == "toml":
            (readers_folder / "parity.toml").write_text(block.code)
            assert config.select(readers_folder, {}).entries
        for line in block.code.splitlines() if block.language == "sh" else ():
            if words := our_words(line):
                outcome = parity(*words)
                printed, statuses = outcome.out, [*statuses, (outcome.status, outcome.err)]
            elif re.match(r"\w+=", line):
                variables.append(line)
            else:
                subprocess.run(["sh", "-ec", "\n".join([*variables, line])], check=True)
        last = 1 if re.search("^FAIL: ", block.output or "", re.M) else 0
        assert [status for status, _ in statuses] == [*[0] * len(statuses), last][1:], (statuses, printed)
        assert block.output is None or missing(block.output, printed) is None, printed


def test_output_that_differs_in_more_than_its_numbers_is_noticed():
    printed = "FAIL: 3.5 off at port.cpp:22\nsecond\nthird\n"
    assert missing("FAIL:  1e-7 off at port.cpp:22\n...\nthird", printed) is None
    for shown in (
        "FAIL: 3.5 off at port.cpp:23\n...",
        "second\n...",
        "...\nsecond",
        "...\nthird\n...\nsecond",
    ):
        assert missing(shown, printed)
