import re

import pytest
from command_line import parity

from parity.cli import COMMANDS


def test_the_help_lists_each_command_under_its_task():
    asked, bare = parity("--help"), parity()
    assert (asked.status, bare.status, bare.out, bare.err) == (0, 2, "", asked.out)
    assert re.findall(r"^  (\S+)", asked.out, re.M) == list(COMMANDS)
    assert re.search(r"To gate CI:\n  init .*\n  freeze .*\n  gate ", asked.out)


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("rn --arch whisper", "run --arch whisper"),
        ("--arch whisper", "run --arch whisper"),
        ("tiny.gguf", "run --file tiny.gguf"),
        ("run tiny.gguf --sweep", "run --file tiny.gguf --sweep"),
        ("verify --file tiny.gguf", "verify tiny.gguf"),
        ("run --arch whisper --tpe=q8_0", "run --arch whisper --type=q8_0"),
        ("run --arch whisper --itn --type f16", "run --arch whisper --type f16"),
        ("run --language zh --arch whisper", "run --arch whisper"),
        ("run --audio a.wav b.wav --arch qwen3-embedding", "run --arch qwen3-embedding"),
        ("run --arch whisper --dump a.npz --no-flash", "run --arch whisper --dump a.npz"),
    ],
)
def test_a_refusal_names_the_command_that_was_meant(typed, meant):
    assert parity(*typed.split()).refused(f"Try: parity {meant}\n")


@pytest.mark.parametrize("typed", ["frobnicate", "cache --frobnicate", "gate a.toml b.toml"])
def test_with_no_likely_meaning_it_points_to_the_help(typed):
    assert parity(*typed.split()).refused("--help lists")


def test_an_engine_that_cannot_run_the_model_is_refused_with_those_that_can():
    assert parity("run", "--arch", "whisper", "--engine", "onnxruntime").refused(
        "--engine native or ", "whisper-cpp"
    )
