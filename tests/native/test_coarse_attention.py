"""After a product that rounds, the tuned attention runs in 16-bit integers, and says so to the kernel check."""

import pytest
from command_line import reported
from tiny_models import tiny

from native import measure

SETS = measure.instruction_sets()
ROUNDING = [each for each in SETS if each in ("avx2", "avx512-vnni")]


def attention_of(path):
    outcome = reported("kernels", "--file", path, "--threads", 1)
    assert outcome.status == 0, outcome.out + outcome.err
    return outcome.report["operations"]["attention"]


@pytest.mark.thinned("q-")
@pytest.mark.parametrize("isa", ROUNDING)
@pytest.mark.parametrize(("matrix", "gain"), [("q", 30), ("k", 1e-6), ("v", 1e5)])
def test_it_is_as_sharp_as_f16_at_any_size(isa, matrix, gain, tmp_path, monkeypatch):
    monkeypatch.setenv("GGML_PARITY_ISA", isa)
    model = tiny("qwen3-asr")
    model.tensors[f"enc.blocks.0.attn.{matrix}.weight"] *= gain
    found = attention_of(model.write(tmp_path / "m.gguf", "q8_0"))
    assert 1e-5 < found["error"] < 1e-3


@pytest.mark.parametrize(("arch", "type"), [("qwen3-asr", "f16"), ("qwen3-embedding", "q8_0")])
def test_float_weights_and_causal_attention_keep_float32_and_its_limit(arch, type, gguf_of):
    found = attention_of(gguf_of(arch, type))
    assert found["error"] < found["limit"] < 1e-4
