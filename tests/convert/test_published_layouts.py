"""Each converter at the published size, on empty files that have the upstream classes' names and shapes."""

import json
import math
import os
import re

import checkpoint_variants as variants
import numpy as np
import pytest
import transformers

import convert
from convert.models import random_weights
from convert.planning import plan_model

QWEN3 = {"num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128}
QWEN3 |= {"hidden_size": 1024, "intermediate_size": 3072, "vocab_size": 151936}
SANM = {"output_size": 512, "attention_heads": 4, "linear_units": 2048, "num_blocks": 50, "tp_blocks": 20}


def hollow_plan(made, shapes):
    """Write a sparse BF16 file in place of the weights, and plan it. Every tensor's size is accounted for."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {
            "dtype": "BF16",
            "shape": shape,
            "data_offsets": [end, end := end + 2 * math.prod(shape)],
        }
    text = json.dumps(header).encode()
    made.remove("model.*")
    path = made.folder / "model.safetensors"
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(path, 8 + len(text) + end)
    plan = plan_model(made.arch, convert.open_source(made.arch, made.folder))
    assert all(len(tensor.name) <= 63 for tensor in plan.tensors)
    of_decoder = re.compile(r"(^|\.)(decoder|llm|language_model|thinker\.model)\.")
    assert all(t.encoder != bool(of_decoder.search(t.sources[0])) for t in plan.tensors if t.sources)
    return plan, {t.name: (t.sources[0] if t.sources else None, t.shape, t.kind) for t in plan.tensors}


def parameters(plan, prefix):
    return sum(math.prod(t.shape) for t in plan.tensors if t.sources and t.name.startswith(prefix))


@pytest.mark.parametrize(
    ("width", "depths", "mels", "rows", "count"),
    [(384, (4, 4), 80, 51865, 167), (768, (12, 4), 80, 51864, 287), (1280, (32, 4), 128, 51866, 587)],
    ids=["tiny", "distil-small.en", "large-v3-turbo"],
)
def test_whisper(width, depths, mels, rows, count, tmp_path):
    config = {"d_model": width, "num_mel_bins": mels, "vocab_size": rows}
    for side, depth in zip(("encoder", "decoder"), depths, strict=True):
        config |= {
            f"{side}_layers": depth,
            f"{side}_attention_heads": width // 64,
            f"{side}_ffn_dim": 4 * width,
        }
    made = variants.Variant.copy("whisper", tmp_path / "model")
    made.remove("*.json", "*.txt")
    (made.folder / "config.json").write_text(json.dumps(config))
    shapes = random_weights.shapes_of(
        lambda: transformers.WhisperModel(transformers.WhisperConfig(**config)), "model."
    )
    _, table = hollow_plan(made, shapes)
    assert (len(shapes), len(table)) == (count, count + 2)
    assert table["enc.conv.0.weight"] == ("model.encoder.conv1.weight", (width, mels, 3), "conv")
    assert table["enc.pos_emb.weight"] == ("model.encoder.embed_positions.weight", (1500, width), "f32")
    source = "model.decoder.layers.3.encoder_attn.k_proj.weight"
    assert table["dec.blocks.3.cross_attn.k.weight"] == (source, (width, width), "matrix")

    plan = convert.plan("whisper", convert.open_source("whisper", made.folder))  # with the stock tokenizer
    keys = ("sot_token_id", "translate_token_id", "prev_sot_token_id", "no_timestamps_token_id")
    expected = {51864: (50257, 50357, 50360, 50362), 51865: (50258, 50358, 50361, 50363)}
    expected[51866] = (50258, 50359, 50362, 50364)
    assert tuple(plan.metadata[f"stt.whisper.{key}"] for key in keys) == expected[rows]
    assert len(plan.metadata["general.languages"]) == {51864: 1, 51865: 99, 51866: 100}[rows]
    assert plan.metadata["stt.capability.lang_detect"] == (rows > 51864)
    filters = transformers.WhisperFeatureExtractor(feature_size=mels).mel_filters.T
    ours = next(tensor.given for tensor in plan.tensors if tensor.name == "frontend.mel_filterbank")
    np.testing.assert_allclose(ours, filters, rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize("authors", [True, False])
@pytest.mark.parametrize(("width", "depth", "hidden", "count"), [(896, 18, 1024, 611), (1024, 24, 2048, 707)])
def test_qwen3_asr(authors, width, depth, hidden, count, tmp_path):
    audio = {"d_model": width, "encoder_layers": depth, "encoder_ffn_dim": 4 * width, "output_dim": hidden}
    audio |= {"encoder_attention_heads": width // 64}
    text = QWEN3 | {"hidden_size": hidden, "intermediate_size": 3 * hidden, "rope_theta": 1000000}
    config = {"audio_config": audio, "text_config": text}
    made = variants.Variant.copy("qwen3-asr", tmp_path / "model")
    (made.folder / "config.json").write_text(json.dumps({"thinker_config": config} if authors else config))
    shapes = random_weights.shapes_of(
        lambda: transformers.Qwen3ASRModel(transformers.Qwen3ASRConfig(**config)), "model."
    )
    if authors:
        names = {
            r"^model\.": "thinker.",
            r"multi_modal_projector\.linear_": "audio_tower.proj",
            "language_": "",
        }
        shapes = variants.renamed(shapes, names) | {"thinker.lm_head.weight": (151936, hidden)}
    plan, table = hollow_plan(made, shapes)
    assert (len(shapes), len(table)) == (count + authors, count + 2)
    assert table["enc.conv.1.weight"][1:] == ((480, 480, 3, 3), "conv")
    assert table["enc.conv_out.weight"][1:] == ((width, 7680), "matrix")
    assert table["enc.proj2.weight"][1:] == ((hidden, width), "matrix")
    assert table["dec.blocks.27.attn.o.weight"][1:] == ((hidden, 2048), "matrix")
    assert table["dec.blocks.27.attn.k_norm.weight"][1:] == ((128,), "f32")
    assert [plan.metadata[f"stt.qwen3_asr.decoder.rope_mrope_section_{axis}"] for axis in "thw"] == [
        24,
        20,
        20,
    ]


def test_sensevoice(tmp_path):
    from funasr.models.sense_voice.model import SenseVoiceSmall

    made = variants.Variant.copy("sensevoice", tmp_path / "model")
    made.edit(lambda config: config["encoder_conf"].update(SANM))
    arguments = {
        "encoder": "SenseVoiceEncoderSmall",
        "encoder_conf": SANM,
        "input_size": 560,
        "vocab_size": 25055,
    }
    shapes = random_weights.shapes_of(lambda: SenseVoiceSmall(**arguments))
    plan, table = hollow_plan(made, shapes)
    assert (len(shapes), len(table), parameters(plan, "")) == (917, 919, 233_999_167)
    source = "encoder.encoders0.0.self_attn.linear_q_k_v.weight"
    assert table["enc.encoders0.0.attn.qkv.weight"] == (source, (1536, 560), "matrix")
    source = "encoder.tp_encoders.19.self_attn.fsmn_block.weight"
    assert table["enc.tp_encoders.19.attn.fsmn.weight"] == (source, (512, 1, 11), "conv")
    assert table["enc.embed.weight"] == ("embed.weight", (16, 560), "f32")
    assert table["ctc.head.weight"] == ("ctc.ctc_lo.weight", (25055, 512), "matrix")


def test_the_cmvn_is_what_funasr_reads(checkpoint):
    from funasr.frontends.wav_frontend import load_cmvn

    opened = checkpoint("sensevoice")
    given = {tensor.name: tensor.given for tensor in convert.plan("sensevoice", opened).tensors}
    expected = load_cmvn(opened.cmvn_file()).numpy()
    np.testing.assert_array_equal([given["frontend.cmvn.shift"], given["frontend.cmvn.scale"]], expected)


def assert_is_funasr_nano(plan, table):
    assert len(table) == 1260
    assert [parameters(plan, part) for part in ("enc", "adaptor", "dec")] == [
        221_136_992,
        12_604_928,
        596_049_920,
    ]
    assert table["enc.encoders.48.attn.qkv.weight"][1:] == ((1536, 512), "matrix")
    assert table["adaptor.blocks.1.ffn.fc1.weight"][1:] == ((256, 1024), "matrix")
    assert table["dec.layers.27.attn.q.weight"][1:] == ((2048, 1024), "matrix")
    assert plan.metadata["stt.funasr_nano.encoder.n_blocks"] == 50
    assert plan.metadata["stt.funasr_nano.adaptor.d_head"] == 128


def test_funasr_nano(tmp_path):
    from funasr.models.llm_asr.adaptor import Transformer
    from funasr.models.sense_voice.model import SenseVoiceEncoderSmall

    adaptor = {"downsample_rate": 1, "ffn_dim": 2048, "llm_dim": 1024, "encoder_dim": 512, "n_layer": 2}
    made = variants.Variant.copy("funasr-nano", tmp_path / "model")
    made.edit(lambda config: config.update(audio_encoder_conf=SANM, audio_adaptor_conf=adaptor))
    made.edit(lambda config: config.update(QWEN3), "Qwen3-0.6B/config.json")
    shapes = random_weights.shapes_of(
        lambda: SenseVoiceEncoderSmall(input_size=560, **SANM), "audio_encoder."
    )
    shapes |= random_weights.shapes_of(lambda: Transformer(**adaptor), "audio_adaptor.")
    shapes |= random_weights.shapes_of(
        lambda: transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**QWEN3)), "llm."
    )
    plan, table = hollow_plan(made, shapes)
    assert len(shapes) == 1261
    assert_is_funasr_nano(plan, table)
    assert plan.metadata["stt.funasr_nano.adaptor.use_low_frame_rate"] is False  # funasr's default


def test_funasr_nano_as_transformers_has_it(tmp_path):
    config = transformers.FunAsrNanoConfig(text_config=QWEN3 | {"model_type": "qwen3"})
    made = variants.build("funasr-nano", "funasr_nano_transformers_layout", tmp_path)
    config.save_pretrained(made.folder)
    shapes = random_weights.shapes_of(lambda: transformers.FunAsrNanoModel(config), "model.")
    assert len(shapes) == 1540
    assert_is_funasr_nano(*hollow_plan(made, shapes))


def test_qwen3_embedding(tmp_path):
    config = QWEN3 | {"vocab_size": 151669}
    made = variants.Variant.copy("qwen3-embedding", tmp_path / "model")
    made.edit(lambda seeded: seeded.update(config))
    plan, table = hollow_plan(
        made, random_weights.shapes_of(lambda: transformers.Qwen3Model(transformers.Qwen3Config(**config)))
    )
    assert len(table) == 310
    assert table["token_embd.weight"] == ("embed_tokens.weight", (151669, 1024), "matrix")
    assert table["blk.27.attn_output.weight"] == ("layers.27.self_attn.o_proj.weight", (1024, 2048), "matrix")
    assert table["blk.0.ffn_norm.weight"] == ("layers.0.post_attention_layernorm.weight", (1024,), "f32")
    assert (plan.metadata["qwen3.attention.key_length"], plan.metadata["qwen3.pooling_type"]) == (128, 3)


def test_the_embedding_model_ends_a_text_with_the_token_that_its_tokenizer_appends(checkpoint):
    opened = checkpoint("qwen3-embedding")
    ids = transformers.AutoTokenizer.from_pretrained(opened.files[0].parent)("the").input_ids
    metadata = convert.plan("qwen3-embedding", opened).metadata
    assert (metadata["tokenizer.ggml.add_eos_token"], metadata["tokenizer.ggml.eos_token_id"]) == (
        True,
        ids[-1],
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "encoder_parameters"), [("sensevoice", 233_999_167), ("funasr-nano", 221_136_992 + 12_604_928)]
)
def test_seeded_full_has_the_published_encoder(arch, encoder_parameters, checkpoint):
    plan = convert.plan(arch, checkpoint(arch, "seeded-full"))
    assert sum(math.prod(t.shape) for t in plan.tensors if t.encoder and t.sources) == encoder_parameters


@pytest.mark.published
@pytest.mark.parametrize(
    ("arch", "count"),
    [("qwen3-asr", 613), ("sensevoice", 919), ("funasr-nano", 1260), ("qwen3-embedding", 310)],
)
def test_the_published_checkpoint_converts(arch, count, tmp_path):
    assert len(convert.convert(arch, None, tmp_path / "m.gguf").types) == count
