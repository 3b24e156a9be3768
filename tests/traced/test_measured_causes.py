"""Causes that are measured, in ports that share no code with the checker."""

import copy

import numpy as np
import pytest
import reported_faults
import torch
import transformers as hf
from reported_faults import FAULTS, judged, outcome, seeded, taps_of
from torch import nn

import parity

UNNAMED = (
    "the encoder's norm after its layers",
    "the norm after the projection",
    "padding in a Conformer's convolution",
)


@pytest.mark.thinned(every=7)
@pytest.mark.parametrize(
    "fault",
    [pytest.param(each, id=each[1], marks=[pytest.mark.slow] * (each[1] in UNNAMED)) for each in FAULTS],
)
def test_a_fault_from_a_public_report_is_caught_and_never_wrongly_named(fault):
    found, said = outcome(*fault[2:])
    assert found == ("not named" if fault[1] in UNNAMED else "named"), said


@pytest.mark.parametrize("family", reported_faults.FAMILIES)
def test_the_same_ports_pass_without_their_faults(family):
    assert judged(family).passed


def test_audio_that_was_not_normalised_is_named_and_no_epsilon(tmp_path):
    seeded("wav2vec2").save_pretrained(tmp_path)
    hf.Wav2Vec2FeatureExtractor().save_pretrained(tmp_path)
    samples = np.random.default_rng(0).normal(0, 0.2, 8000).astype("float32")
    dump = taps_of(seeded("wav2vec2"), {"input_values": torch.from_numpy(samples)[None]})
    dump |= dump.pop("output")
    report = parity.run(arch="transformers", model=tmp_path, audio=samples, dump=dump)
    assert "raw audio" in report.cause and "epsilon" not in report.cause


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.experts = nn.Linear(32, 4), nn.ModuleList(nn.Linear(32, 32) for _ in range(4))

    def forward(self, x, which=slice(0, 2)):
        weights, chosen = (each[:, which] for each in self.router(x).softmax(-1).topk(3))
        y = x.clone()
        for number, expert in enumerate(self.experts):
            rows, slot = torch.where(chosen == number)
            y.index_add_(0, rows, expert(x[rows]) * weights[rows, slot, None])
        return y


@pytest.mark.parametrize("seed", range(3))
def test_a_near_tie_among_experts_may_fall_either_way_and_a_clear_choice_may_not(seed):
    torch.manual_seed(seed)
    model, x = Experts(), torch.randn(500, 32)
    port = copy.deepcopy(model).bfloat16()
    asked = {"precision": "bf16", "cause_budget": 0}
    assert parity.judge(model, x, {"output": port(x.bfloat16())}, **asked).passed
    assert not parity.judge(model, x, {"output": port(x.bfloat16(), slice(0, 3, 2))}, **asked).passed


def test_a_tap_is_what_a_forward_hook_makes_of_it():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 24), nn.Tanh(), nn.Linear(24, 8)), torch.randn(40, 32)
    unhooked = {"0": model[0](x), "output": model(x)}
    model[0].register_forward_hook(lambda _, __, result: result * 2)
    assert parity.judge(model, x, {"0": model[0](x), "output": model(x)}).passed
    assert parity.judge(model, x, unhooked, cause_budget=0).first_bad == "0"


def test_a_convolutions_frames_are_called_frames():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Conv1d(8, 16, 3), nn.Conv1d(16, 12, 3)), torch.randn(1, 8, 50)
    with torch.no_grad():
        first = model[0](x)
        first[..., 40] *= 1.01
        report = parity.judge(model, x, {"0": first, "output": model[1](first)})
    assert report.first_bad == "0" and "frame 40 is scaled by 1.01" in report.cause
