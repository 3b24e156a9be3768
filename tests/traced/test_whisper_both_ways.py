"""Whisper's encoder, traced, gets the verdicts that our own table of its taps gives."""

import numpy as np
import pytest
from command_line import TINY, parity

import dumps
import parity as api
from dumps.architectures import ARCHITECTURES
from dumps.weights import read_all
from parity.studies.selftest.planting import Selftest
from parity.subjects.reference import Reference

# No module gives the convolutions' results after their GELU, so a fault there shows where they are next read.
STEM = dict.fromkeys(("conv1_out", "conv2_out", "embed_out"), "layers.0.input")
QUICK = ("tanh GELU", "positions missing")


def path_of(tap):
    named = STEM | {"pos_emb": "embed_positions", "final_out": "output", None: None}
    return named[tap] if tap in named else f"layers.{tap.split('_')[1]}"


def encoder_of(reference):
    return read_all(reference.architecture.load(reference.weights()).model)


def traced(encoder, taps, precision="f32"):
    kept = {
        path_of(tap): value for tap, value in taps.items() if tap not in ("mel_in", "conv1_out", "conv2_out")
    }
    mel = np.ascontiguousarray(taps["mel_in"].T[None])
    return api.judge(encoder, mel, kept, precision, details=False, cause_budget=0)


@pytest.mark.thinned(every=2)
@pytest.mark.parametrize(("model", "only"), [("seeded", QUICK), ("seeded", None)])
def test_each_planted_fault_gets_the_same_verdict_at_the_same_place(model, only):
    reference = Reference(ARCHITECTURES["whisper"], model)
    test, encoder = Selftest(reference, None, reference.inputs.signal("speech:48000")), encoder_of(reference)
    planted = [each for each in test.planted(1, only) if each.layer != "mel_in"]
    assert len(planted) >= len(only or range(60))
    differing = []
    for each in planted:
        ours = next((row.name for row in test.replay(each.taps).rows if row.status == "fail"), None)
        # A fault of shape can stop upstream inside the stem. All that tracing then sees is a missing output.
        expected = path_of(ours) if "embed_out" in each.taps else "output"
        if (theirs := traced(encoder, each.taps).first_bad) != expected:
            differing.append((each.hypothesis.fault.name, ours, theirs))
    print(len(planted), "faults")
    assert not differing


@pytest.mark.thinned("f32-seeded")
@pytest.mark.parametrize("model", ["seeded", TINY])
@pytest.mark.parametrize("type", ["f32", "f16"])
def test_our_engine_passes_both_ways(tmp_path, model, type):
    flags = {"arch": "whisper", "model": model, "type": type}
    parity(
        "dump", *(f"--{name}={value}" for name, value in flags.items()), "--out", path := tmp_path / "taps"
    )
    assert api.run(**flags, dump=path, precision=type, details=False)
    assert traced(encoder_of(Reference(ARCHITECTURES["whisper"], model)), dumps.load(path).tensors, type)
