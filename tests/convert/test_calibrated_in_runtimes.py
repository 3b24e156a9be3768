"""Calibrated files in the programs that people run, and in a gate."""

from importlib.util import find_spec

import pytest
from command_line import parity, reported, wav
from gates import Project
from other_runtimes import needs

import convert
from convert.formats.gguf_reader import GgufFile

pytestmark = pytest.mark.slow
SHORT = ("--signal", "speech:24000", "--threads", 1)


@pytest.fixture
def calibrated(speech, tmp_path):
    def converted(arch, model, name, **how):
        heard = [wav(tmp_path / "heard.wav", speech)]
        done = convert.convert(arch, model, tmp_path / name, type="q4_0", calibrate=heard, **how)
        assert done.notes[-1].startswith("calibrated")
        return tmp_path / name

    return converted


@needs("whisper-cli")
def test_whisper_cpp_passes_with_its_known_departures(calibrated, small_whisper):
    path = calibrated("whisper", small_whisper, "ggml.bin", format="whisper-cpp")
    flags = ("--engine", "whisper-cpp", "--allow", "gelu-table,padding-visible=36")
    outcome = reported("run", "--file", path, "--model", small_whisper, *SHORT, *flags)
    assert outcome.status == 0, outcome.out + outcome.err


@pytest.mark.skipif(not find_spec("crispasr"), reason="crispasr is not installed")
@pytest.mark.parametrize(
    ("arch", "known"),
    [("qwen3-asr", "fft-angles-rounded"), ("sensevoice", "itn-option=true"), ("funasr-nano", None)],
)
def test_crispasr_passes_with_its_known_departures(arch, known, calibrated):
    path = calibrated(arch, "seeded", "model.gguf", format="crispasr")
    allowed = ("--allow", known) if known else ()
    outcome = reported("run", "--file", path, "--engine", "crispasr", *SHORT, *allowed)
    assert outcome.status == 0, outcome.out + outcome.err


def test_a_gate_passes_on_it_and_fails_once_a_bit_has_changed(calibrated, tmp_path, capsys):
    path, project = calibrated("qwen3-asr", "seeded", "model.gguf"), Project(tmp_path, capsys)
    assert parity("init", project.file, "--file", path, *SHORT).status == 0
    for step in (project.freeze, project.gate):
        outcome = step()
        assert outcome.status == 0, outcome.out + outcome.err
    content, name = bytearray(path.read_bytes()), "enc.blocks.1.ffn.fc1.weight"
    content[GgufFile(path).tensors[name].offset + 3000] ^= 1
    path.write_bytes(content)
    outcome = project.gate()
    assert outcome.status == 1 and name in outcome.out
