"""Attention that sums in f16 is a precision of its own: the NumPy port shows what its limits let in and keep out."""

import ml_dtypes
import numpy as np
import port
import pytest
import torch
from command_line import edited
from port.arithmetic import Arithmetic

import parity
from dumps.reference import rounding
from dumps.reference.ops import Attention
from parity.verdict.precision import Declared, Precision, allowed, coarsest, to_store


def summing_in(dtype, keys_at_once):
    def mix(self, scores, values):
        powers = np.exp(scores - scores.max(-1, keepdims=True))
        narrow, mixed = powers.astype(np.float16).astype(np.float32), np.float32(0)
        for start in range(0, scores.shape[-1], keys_at_once):
            keys = slice(start, start + keys_at_once)
            mixed = (mixed + narrow[..., keys] @ values[..., keys, :]).astype(dtype).astype(np.float32)
        return mixed / powers.sum(-1, keepdims=True)

    return mix


@pytest.fixture
def judged(gguf_of, speech, monkeypatch):
    """The seeded Whisper on a second of speech: the silence after it is where rounding errors add up."""

    def judge(mix, *precisions, path=None):
        monkeypatch.setattr(Arithmetic, "mix", mix)
        audio, file = np.array(speech[:16_000]), gguf_of("whisper")
        taps = port.Port(path or file).taps(audio, rounding="f16")
        flags = {
            "model": "seeded",
            "file": file,
            "audio": audio,
            "dump": taps,
            "details": False,
            "cause_budget": 0,
        }
        return [parity.run(**flags, precision=each) for each in precisions]

    return judge


@pytest.mark.slow
def test_sums_in_f16_need_the_precision_and_pass_with_it(judged):
    without, with_it = judged(summing_in(np.float16, 4), "f16", "f16+sums")
    assert not without
    assert with_it


@pytest.mark.slow
def test_the_same_sums_in_bf16_fail_it(judged):
    (report,) = judged(summing_in(ml_dtypes.bfloat16, 4), "f16+sums")
    assert report.first_bad == "block_0_out"


@pytest.mark.slow
def test_a_fault_in_attention_fails_its_own_block(judged, gguf_of, tmp_path):
    path = edited(gguf_of("whisper"), tmp_path / "m.gguf", "enc.blocks.2.attn.v.weight", lambda w: w * 1.1)
    (report,) = judged(summing_in(np.float16, 16), "f16+sums", path=path)
    rows = report.to_dict()["cases"][0]["tensors"]
    assert [row["name"] for row in rows if row["status"] == "fail"] == ["block_2_out"]


@pytest.mark.parametrize("how", ["plain", "causal", "mask", "bias"])
@pytest.mark.parametrize(("keys", "rounds"), [(37, True), (2048, True), (2049, False)])
def test_the_floor_is_attention_but_for_rounding_and_ends_at_2048_keys(keys, rounds, how):
    dice = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, 2, rows, 8, generator=dice) for rows in (37, keys, keys))
    mask = torch.rand(37, keys, generator=dice) < 0.3 if how == "mask" else None
    bias = torch.randn(2, 1, keys, generator=dice) if how == "bias" else None
    op = Attention("attention", "", q, k, v, 0.4, how == "causal", mask, bias)
    error = (rounding.F16_SUMS.apply(op, lambda each: each.run()) - op.run()).norm() / op.run().norm()
    assert 1e-4 < error < 3e-3 if rounds else error == 0


@pytest.mark.parametrize(
    ("weights", "on_cpu", "declared", "judged_at"),
    [
        ("f32", False, "f16+sums", "f16+sums"),
        ("f32", False, "q8+sums", "f16+sums"),
        ("q8", False, "q8+sums", "q8+sums"),
        ("q8", False, "q8", "q8"),
        ("f16", True, "f16+sums", "f16"),
    ],
)
def test_a_golden_allows_the_sums_off_the_cpu_and_no_more_than_that(weights, on_cpu, declared, judged_at):
    found, _ = allowed(None, Declared(declared, on_cpu), weights, frozen=True)
    assert found.name == judged_at
    assert found in to_store(None, [weights], any_device=True, f16_sums=True)
    assert not any(each.f16_sums for each in to_store(None, [weights], any_device=True))


def test_the_sums_are_ordered_apart_from_the_inputs():
    assert coarsest(["q8", "f16+sums"]) == "q8+sums"
    assert [each.name for each in Precision("f16+sums").finer()] == ["f32", "f16"]
    assert [each.name for each in Precision("bf16+sums", stored=True).coarser()] == ["q8+sums"]
    assert [each.name for each in Precision().coarser()] == ["f16", "bf16", "q8", "int8"]
