"""Published models that the project has no code for, on engines that it did not write."""

import functools
import re
import shutil

import onnx
import pytest
import torch
import transformers
from command_line import TINY
from outside_engines import exported, gpt2_for_llama_cpp, on_onnx_runtime
from zoo import ported

import parity
from parity.inputs import signals

pytestmark = pytest.mark.slow

GPT2 = "openai-community/gpt2"
TEXT = "The quick brown fox jumps over the lazy dog, and then it sleeps until the evening."
MODELS = ["facebook/wav2vec2-base-960h", "google-bert/bert-base-uncased", GPT2, "google-t5/t5-small"]
MODELS += ["google/vit-base-patch16-224", "whisper's decoder"]
DECODER = f"""
import transformers

def decoder():
    whisper = transformers.WhisperModel.from_pretrained({TINY!r}, use_cache=False)
    return whisper.decoder
"""


def loaded(name, folder):
    """The model with attention written out, where the reference's is fused; its inputs; and the flags that name it."""
    settings = {"attn_implementation": "eager"}
    if name == "whisper's decoder":
        whisper = transformers.WhisperModel.from_pretrained(TINY, use_cache=False, **settings)
        processor = transformers.AutoProcessor.from_pretrained(TINY)
        heard = processor(signals.make("speech:48000", None), sampling_rate=16000, return_tensors="pt")
        with torch.no_grad():
            inputs = {"encoder_hidden_states": whisper.encoder(heard.input_features).last_hidden_state}
        inputs["input_ids"] = processor.tokenizer(TEXT, return_tensors="pt").input_ids
        (folder / "whisper_decoder.py").write_text(DECODER)
        return whisper.decoder, inputs, {"arch": f"{folder}/whisper_decoder.py:decoder", "input": inputs}
    config = transformers.AutoConfig.from_pretrained(name, use_cache=False)
    model = getattr(transformers, config.architectures[0]).from_pretrained(name, config=config, **settings)
    flags = {"arch": "transformers", "model": name}
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.from_numpy(signals.picture((1, 3, 224, 224)))}
        return model, inputs, flags | {"input": inputs}
    if model.main_input_name == "input_values":
        samples, extractor = signals.make("speech:32000", None), transformers.AutoFeatureExtractor
        inputs = extractor.from_pretrained(name)(samples, sampling_rate=16000, return_tensors="pt")
        return model, dict(inputs), flags | {"audio": samples}
    inputs = {
        "input_ids": transformers.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    }
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(inputs["input_ids"])
    return model, inputs, flags | {"text": TEXT}


def worst_share(report):
    return round(report.to_dict()["cases"][0]["share_of_limit"], 2)


@pytest.mark.parametrize("name", MODELS)
def test_honest_engines_pass_and_a_changed_weight_is_located(name, tmp_path):
    model, inputs, flags = loaded(name, tmp_path)
    run = functools.partial(parity.run, **flags, details=False, cause_budget=0)
    blocks = [
        path
        for path, _ in model.named_modules()
        if re.fullmatch(r"\D*(layers?|\.h|block)\.\d+", path.replace("2vec2", ""))
    ]
    if "input_ids" in inputs:  # with no mask, transformers seeks packed texts in a way that ONNX cannot hold
        inputs = inputs | {"attention_mask": torch.ones_like(inputs["input_ids"])}
    graph = exported(model, inputs, blocks)
    if "wav2vec2" in name:  # its last scores pass 65,504, so they cannot be written out in f16
        model.set_attn_implementation("sdpa")
    in_f16 = ported(model, inputs, blocks, torch.half)
    on_f16 = run(dump=in_f16, precision="f16")
    run = functools.partial(run, leave_out=[key for key in in_f16 if key.startswith("output.")] or None)
    on_f32 = run(dump=on_onnx_runtime(graph, inputs))
    assert on_f32, str(on_f32)
    assert on_f16, str(on_f16)
    print(
        f"{name}: ONNX Runtime is at {worst_share(on_f32)} of its limit, and torch in f16 at {worst_share(on_f16)}"
    )

    block = blocks[-3]
    norm = next(
        each
        for each in graph.graph.initializer
        if re.fullmatch(rf"module\.{block}\..*(?i:norm|ln).*\.weight", each.name)
    )
    norm.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(norm) * 1.01, norm.name))
    rows = run(dump=on_onnx_runtime(graph, inputs)).to_dict()["cases"][0]["tensors"]
    assert [row["name"] for row in rows if row["status"] == "fail"] == [block]


@pytest.mark.skipif(not shutil.which("llama-embedding"), reason="needs llama.cpp on PATH")
@pytest.mark.parametrize(
    ("type", "precision", "factor"), [("f16", "f16", 1), ("q8_0", "q8", 1), ("f16", "f16", 1.05)]
)
def test_llama_cpp_is_judged_by_capture_down_to_the_weight(tmp_path, type, precision, factor):
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2).requires_grad_(False)
    model.transformer.h[5].mlp.c_fc.weight *= factor
    file = gpt2_for_llama_cpp(
        model, transformers.AutoTokenizer.from_pretrained(GPT2), tmp_path / "gpt2.gguf", type
    )
    command = f"llama-embedding -m {file} -f {{text}} --pooling none --no-warmup -t 1 -fa off"
    report = parity.run(arch="transformers", model=GPT2, text=TEXT, precision=precision, capture=command)
    print(
        f"{type}: llama.cpp is at {worst_share(report)} of its limit",
        *str(report).splitlines()[-8:],
        sep="\n",
    )
    assert report.first_bad == (None if factor == 1 else "transformer.h.5") and report.passed == (factor == 1)
    if factor != 1:
        assert "blk.5.ffn_up.weight" in str(report)
