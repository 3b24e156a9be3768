"""How causes are fitted, combined and withheld. The faults come from edited files and from the NumPy port."""

import numpy as np
import pytest
from command_line import edited, seeded, with_setting
from port import MISTAKES, Mistake, Port

TANH, CAUSAL = MISTAKES["tanh-gelu"], MISTAKES["causal-mask"]


@pytest.fixture(scope="module")
def ported(gguf_of, speech, tmp_path_factory):
    port, path = Port(gguf_of("qwen3-asr")), tmp_path_factory.mktemp("port") / "port.npz"

    def judged(by_block, leave_out=()):
        taps = port.taps(speech, *(Mistake(changes, f"block_{n}_out") for n, changes in by_block.items()))
        np.savez(path, **{name: value for name, value in taps.items() if name not in leave_out})
        return seeded("qwen3-asr", "--dump", path)

    return judged


def scores_times(factor):
    return {"scale": lambda scale: scale * factor}


def mask(rule):
    return {"visible": lambda run, honest, query, key: rule(query, key)}


def noise(x, size=1e-3):
    return np.float32(size * np.random.default_rng(0).normal(size=x.shape))


def in_head_1(change):
    return lambda heads: np.stack([change(head) if n == 1 else head for n, head in enumerate(heads)])


def test_the_port_passes_without_mistakes(ported):
    assert ported({}).status == 0


@pytest.mark.thinned("1e-12", "tanh", "not full")
@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"epsilon": 1e-12}, "LayerNorm epsilon is 1e-12, not 1e-5"),
        ({"epsilon": 3.7e-4}, "LayerNorm epsilon is 0.00037, not 1e-5"),
        (TANH, "GELU is the tanh approximation, not the erf form"),
        (
            scores_times(0.707),
            "attention scores are scaled by 0.707 (the attention scale, or the query or key weights)",
        ),
        (mask(lambda q, k: q // 37 == k // 37), "attention is cut into windows of 37 rows"),
        (mask(lambda q, k: q // 104 == k // 104), "attention is windowed, not full"),
        (
            mask(lambda q, k: abs(q - k) <= 9),
            "attention reaches only 9 rows from each query, as a sliding window",
        ),
        (CAUSAL, "attention has a causal mask, and should have none"),
        ({"heads": in_head_1(lambda head: head * 1.02)}, "the output of head 1 is scaled by 1.02"),
        ({"output": lambda x: np.roll(x, -3, 0)}, "the output is shifted by -3 frames, wrapping round"),
        ({"output": lambda x: x - 0.125}, "the output is offset by -0.125"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_mistake_is_located_and_its_parameter_fitted(ported, mistake, cause):
    outcome = ported({1: mistake})
    assert outcome.failing == ["block_1_out"]
    assert outcome.case["cause"].startswith(f"{cause} (error ")
    assert outcome.case["cause"] in outcome.out


@pytest.mark.thinned("mistake0")
@pytest.mark.parametrize(
    ("mistake", "causes"),
    [
        ({"epsilon": 1e-12} | TANH, ["epsilon is 1e-12", "tanh approximation"]),
        (scores_times(1.3) | CAUSAL, ["scaled by 1.3 ", "causal mask"]),
        ({"epsilon": 2e-4, "output": lambda x: x * 1.003}, ["epsilon is 0.0002", "scaled by 1.003"]),
    ],
)
def test_two_causes_that_act_together_are_both_found(ported, mistake, causes):
    found = ported({1: mistake}).case["cause"]
    assert all(cause in found for cause in causes), found


@pytest.mark.slow
def test_every_independent_failure_is_reported(ported):
    outcome = ported({0: TANH, 2: scores_times(2.0)})
    assert outcome.failing == ["block_0_out", "block_2_out"]
    assert (
        "tanh" in outcome.rows["block_0_out"]["cause"]
        and "scaled by 2 " in outcome.rows["block_2_out"]["cause"]
    )
    assert "also: block_2_out" in outcome.out


def test_a_cause_is_found_across_a_span_of_absent_taps(ported):
    outcome = ported(
        {n: {"epsilon": 1e-6} for n in range(4)}, leave_out=["block_0_out", "block_1_out", "block_2_out"]
    )
    assert outcome.failing == ["block_3_out"]
    assert outcome.case["cause"].startswith("LayerNorm epsilon is 1e-6, not 1e-5 (")


@pytest.mark.thinned("head 1")
@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        ({"output": lambda x: x + noise(x)}, "all frames"),
        ({"output": lambda x: x + noise(x) * (np.arange(len(x)) // 10 == 4)[:, None]}, "frames 40-49"),
        ({"output": lambda x: x + noise(x) * (np.arange(x.shape[1]) == 77)}, "channel 77"),
        ({"heads": in_head_1(lambda head: head + noise(head))}, "head 1"),
        (TANH | {"output": lambda x: x + noise(x, 1e-5)}, "worst at frame"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_nothing_explains_is_described_and_given_no_cause(ported, mistake, words):
    outcome = ported({1: mistake})
    assert (outcome.failing, outcome.case["cause"]) == (["block_1_out"], None)
    assert words in outcome.case["description"] and "none found" in outcome.out


def test_a_nan_is_one_finding_however_far_it_spreads(ported):
    with np.errstate(invalid="ignore"):
        outcome = ported({1: {"output": lambda x: np.where(x == x.max(), np.nan, x)}})
    assert [name for name in outcome.failing if not outcome.rows[name]["follows"]] == ["block_1_out"]
    assert "1 NaN" in outcome.case["description"] and outcome.case["cause"] is None


@pytest.mark.thinned("qwen3-asr")
@pytest.mark.parametrize(
    ("arch", "name", "change", "tap", "cause"),
    [
        (
            "sensevoice",
            "enc.encoders.1.attn.out.weight",
            np.transpose,
            "encoders_1_out",
            "linear_out is transposed",
        ),
        (
            "sensevoice",
            "enc.tp_encoders.2.attn.fsmn.weight",
            lambda w: w[..., ::-1],
            "tp_encoders_2_out",
            "reversed",
        ),
        ("sensevoice", "ctc.head.bias", np.zeros_like, "ctc_logits", "bias of ctc.ctc_lo is dropped"),
        (
            "funasr-nano",
            "adaptor.linear2.weight",
            lambda w: w * 0.97,
            "adaptor.linear2.out",
            "scaled by 0.97",
        ),
        ("qwen3-asr", "enc.conv.1.bias", np.zeros_like, "subsample_out", "conv2d2 is dropped"),
        (
            "whisper",
            "frontend.window",
            lambda w: np.hanning(400),
            "mel_in",
            "window is symmetric, not periodic",
        ),
    ],
)
def test_an_edited_weight_is_located_and_explained(gguf_of, tmp_path, arch, name, change, tap, cause):
    outcome = seeded(arch, "--gguf", edited(gguf_of(arch), tmp_path / "m.gguf", name, change))
    assert outcome.failing == [tap]
    assert cause in outcome.case["cause"]


@pytest.mark.slow
def test_a_wrong_rope_base_in_the_file_is_located_and_explained(gguf_of, tmp_path):
    path = with_setting(gguf_of("qwen3-embedding"), tmp_path / "m.gguf", "qwen3.rope.freq_base", 1e4)
    outcome = seeded("qwen3-embedding", "--gguf", path)
    assert outcome.case["first_bad"] == "block_0_out"
    assert outcome.case["cause"].startswith("the RoPE base is 10000, not 1000000")


def test_causes_that_no_replay_tells_apart_are_all_named(gguf_of, tmp_path):
    path = edited(
        gguf_of("qwen3-embedding"), tmp_path / "m.gguf", "blk.1.ffn_down.weight", lambda w: w * 1.01
    )
    causes = (
        seeded("qwen3-embedding", "--gguf", path).case["cause"].rpartition(" (")[0].split("; or, equally, ")
    )
    assert {f"the weight of mlp.{name}_proj is scaled by 1.01" for name in ("up", "down")} <= set(causes)


@pytest.mark.slow
def test_a_matrix_of_zeros_is_a_branch_that_is_left_out(gguf_of, tmp_path):
    path = edited(gguf_of("qwen3-embedding"), tmp_path / "m.gguf", "blk.1.ffn_down.weight", lambda w: w * 0)
    assert "left out" in seeded("qwen3-embedding", "--gguf", path).rows["block_1_out"]["cause"]
