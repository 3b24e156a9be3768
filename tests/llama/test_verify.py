"""`parity verify` on a GGUF of a model that we have no table for."""

import numpy as np
import pytest
from command_line import parity

from convert.formats import weight_types
from convert.formats.weight_check import compare_stored


def test_an_honest_file_passes(model, written):
    outcome = parity("verify", written(), "--model", model)
    assert outcome.status == 0 and "21 tensors, all match" in outcome.out, outcome.out + outcome.err


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("llama.attention.layer_norm_rms_epsilon", 1e-6),
        ("llama.rope.freq_base", 1e4),
        ("llama.rope.scaling.factor", 4.0),
        ("llama.rope.scaling.factor", None),
        ("llama.rope.scaling.type", "yarn"),
        ("llama.attention.head_count", 4),
        ("tokenizer.ggml.add_bos_token", True),
        ("tokenizer.ggml.eos_token_id", 0),
        ("tokenizer.ggml.tokens", lambda tokens: [*tokens[:300], tokens[301], tokens[300], *tokens[302:]]),
        ("tokenizer.ggml.merges", lambda merges: merges[:200] + merges[201:]),
        ("tokenizer.chat_template", lambda template: template.replace("<|e|>\n", "<|e|>")),
        ("tokenizer.chat_template", None),
    ],
)
def test_a_spoiled_setting_fails_by_name(model, written, key, value):
    outcome = parity("verify", written(keys={key: value}), "--model", model)
    assert outcome.status == 1 and [line.split(":")[0] for line in outcome.out.splitlines()[:2]] == [
        "FAIL",
        key,
    ]


def test_a_template_in_other_words_passes(model, written):
    file = written(keys={"tokenizer.chat_template": lambda template: template.replace("m['role']", "m.role")})
    assert parity("verify", file, "--model", model).status == 0


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("blk.1.ffn_up.weight", lambda values: values * 1.05),
        ("blk.1.ffn_up.weight", lambda values: None),
        ("blk.0.attn_norm.weight", lambda values: values * 1.001),
        ("blk.0.attn_norm.weight", np.ones_like),
        ("blk.0.attn_norm.weight", lambda values: values[::-1]),
        ("token_embd.weight", lambda values: np.concatenate([values[:400], values[400:][::-1]])),
    ],
)
def test_a_spoiled_weight_fails_by_name(model, written, name, change):
    file = written(change=lambda each, values: change(values) if each == name else values)
    assert (outcome := parity("verify", file, "--model", model)).status == 1 and f"\n{name}: " in outcome.out


def test_weights_that_have_changed_places_fail(model, written):
    seen = {}
    written(change=lambda name, values: seen.setdefault(name, values))
    other = {"blk.0.ffn_up.weight": "blk.1.ffn_up.weight", "blk.1.ffn_up.weight": "blk.0.ffn_up.weight"}
    outcome = parity(
        "verify", written(change=lambda name, values: seen[other.get(name, name)]), "--model", model
    )
    assert (
        outcome.status == 1 and "blk.0.ffn_up.weight: holds model.layers.1.mlp.up_proj.weight" in outcome.out
    )


def test_rows_in_another_order_are_left_to_a_run(model, written):
    file = written(change=lambda name, values: values[::-1] if name == "blk.1.ffn_up.weight" else values)
    assert parity("verify", file, "--model", model).refused("blk.1.ffn_up.weight", "parity run")


def test_the_model_may_be_left_out_only_if_the_file_names_it(model, written):
    assert parity("verify", written()).refused("does not say which checkpoint", "--model")
    assert parity("verify", written(keys={"ggml_parity.source": str(model)})).status == 0


def test_a_type_beyond_the_readers_is_newer_and_not_damaged(model, written):
    data = bytearray((file := written()).read_bytes())
    data[data.index(b"output_norm.weight") + len("output_norm.weight") + 12] = 43
    file.write_bytes(data)
    assert parity("verify", file, "--model", model).refused("newer than this reader")


@pytest.mark.parametrize("type", ["iq4_nl", "iq4_xs", "iq3_s", "iq3_xxs", "mxfp4"])
def test_a_type_that_we_do_not_write_is_held_to_its_bits(type):
    values = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    last_row_lost = np.concatenate([values[:-1], values[:1]])
    honest, scaled, lost = (
        compare_stored(values, weight_types.encode(each, type), type).fault
        for each in (values, 1.2 * values, last_row_lost)
    )
    assert honest is None and scaled and lost
