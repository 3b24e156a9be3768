"""transcribe.cpp as an outside judge of our files. It bundles its own ggml, so it runs in a child process."""

import json
import os
import re
import subprocess
import sys
from importlib import resources

import checkpoint_variants as variants
import numpy as np
import pytest
import torch
import transformers

import convert
import dumps
from convert.formats.gguf_reader import GgufFile
from convert.verify import verify
from dumps.architectures import ARCHITECTURES
from parity.verdict.align import our_names

SPEECH = ("whisper", "qwen3-asr", "sensevoice", "funasr-nano")
CHILD = """
import json, pathlib, sys, numpy, transcribe_cpp
samples, texts = numpy.load(sys.argv[1]), []
for path in sys.argv[2:]:
    model = transcribe_cpp.Model(path)
    greedy = transcribe_cpp.WhisperRunOptions(temperature_inc=0.0) if model.arch == "whisper" else None
    try:
        texts.append(model.session(n_threads=1).run(samples, timestamps="none", family=greedy).text)
    except (transcribe_cpp.errors.OutputRepetition, transcribe_cpp.errors.OutputTruncated):
        texts.append(None)  # a random decoder need not come to an end
    if len(sys.argv) > 3:  # each file's dumps go to a folder of their own
        (own := pathlib.Path(sys.argv[1]).with_name(str(len(texts) - 1))).mkdir()
        for file in own.parent.glob("*.f32"):
            for part in (file, file.with_suffix(".json")):
                part.rename(own / part.name)
print(json.dumps(texts))
"""
# transcribe.cpp keeps keys and values in f16, whose rounding is 5e-4.
LOGITS_LIMIT = 5e-3
# How far a type may move the encoder's output from f32's. A file that is read wrongly is about 1.4 away.
NEAR = {"f1": 0.02, "bf": 0.1, "q8": 0.1, "q6": 0.3, "q5": 0.4, "q4": 0.6}


def transcribe(folder, samples, *files, dump=False):
    np.save(folder / "samples.npy", samples)
    environment = os.environ | ({"TRANSCRIBE_DUMP_DIR": str(folder)} if dump else {})
    command = [sys.executable, "-c", CHILD, folder / "samples.npy", *files]
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, errors="replace", check=False
    )
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


def dumped(folder, name):
    shape = json.loads((folder / f"{name}.json").read_text())["shape"]
    return torch.from_numpy(np.fromfile(folder / f"{name}.f32", "<f4").reshape(shape))


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def words(text):
    return re.findall(r"[a-z]+", text.lower().replace("7", "seven"))


@pytest.mark.thinned("qwen3-asr", "sensevoice")
@pytest.mark.parametrize("arch", SPEECH)
def test_it_loads_and_runs_every_type(arch, gguf_of, speech, tmp_path):
    transcribe(tmp_path, speech[:16000], *(gguf_of(arch, type) for type in convert.TYPES), dump=True)
    table = ARCHITECTURES[arch].taps
    exact, *others = (
        torch.from_numpy(dict(our_names(dumps.load(tmp_path / str(index)), table))[table.output])
        for index in range(len(convert.TYPES))
    )
    for type, output in zip(convert.TYPES[1:], others, strict=True):
        assert distance(output, exact) < NEAR[type[:2]], type


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The published whisper-tiny, and its GGUF from the Hugging Face folder and from a lone .pt file."""
    folder, published = tmp_path_factory.mktemp("tiny"), convert.open_source("whisper")
    pt = variants.write_openai_pt(published.files[0].parent, folder / "tiny.pt")
    convert.convert("whisper", published, folder / "hf.gguf", type="f16")
    convert.convert("whisper", pt, folder / "pt.gguf", type="f16")
    return published, folder / "hf.gguf", folder / "pt.gguf"


@pytest.mark.slow
def test_it_transcribes_the_sample_from_a_folder_and_from_a_pt(tiny, speech, tmp_path):
    expected = words((resources.files("parity") / "data" / "speech.txt").read_text(encoding="utf-8"))
    assert [words(text) for text in transcribe(tmp_path, speech, *tiny[1:])] == [expected, expected]


def test_what_is_rebuilt_for_a_pt_equals_the_published_side_files(tiny):
    published, _, from_pt = tiny
    result = verify("whisper", published, from_pt)
    assert (result.checked, result.problems, result.lossy) == (169, [], False)
    metadata = GgufFile(from_pt).metadata
    assert len(metadata["tokenizer.ggml.merges"]) == 50000
    assert len(metadata["stt.whisper.suppress_tokens"]) == 88
    assert len(metadata["general.languages"]) == 99


def test_its_first_qwen3_asr_logits_match_upstream(gguf_of, speech, tmp_path):
    samples = speech[:48000].copy()
    transcribe(tmp_path, samples, gguf_of("qwen3-asr"), dump=True)
    folder = variants.build("qwen3-asr", "qwen3_asr_transformers_layout", tmp_path).source
    model, report = transformers.Qwen3ASRForConditionalGeneration.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    audio = transformers.Qwen3ASRFeatureExtractor()(
        samples, sampling_rate=16000, padding=True, return_attention_mask=True, return_tensors="pt"
    )
    prompt = (
        "<|im_start|>system\n<|im_end|>\n<|im_start|>user\n<|audio_start|>"
        + "<|audio_pad|>" * 39
        + "<|audio_end|><|im_end|>\n<|im_start|>assistant\n"
    )
    ids = transformers.AutoTokenizer.from_pretrained(folder)(prompt, return_tensors="pt").input_ids
    with torch.no_grad():
        logits = model(
            ids, input_features=audio.input_features, input_features_mask=audio.attention_mask
        ).logits
    assert distance(dumped(tmp_path, "dec.logits_raw"), logits[0, -1]) < LOGITS_LIMIT


def test_its_first_funasr_nano_logits_match_upstream(gguf_of, speech, tmp_path):
    """Its encoder has known faults, so upstream's decoder is given its audio rows."""
    transcribe(tmp_path, speech[:48000], gguf_of("funasr-nano"), dump=True)
    made = variants.Variant.copy("funasr-nano", tmp_path / "model")
    model = transformers.Qwen3ForCausalLM(transformers.AutoConfig.from_pretrained(made.text_folder)).eval()
    model.load_state_dict({name[4:]: value for name, value in made.take().items() if name.startswith("llm.")})
    tokenizer = transformers.AutoTokenizer.from_pretrained(made.text_folder)
    before = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n语音转写，不进行文本规整："  # noqa: RUF001
    with torch.no_grad():
        head, tail = (
            model.model.embed_tokens(torch.tensor(tokenizer(text).input_ids))
            for text in (before, "<|im_end|>\n<|im_start|>assistant\n")
        )
        rows = torch.cat([head, dumped(tmp_path, "adaptor.out")[:7], tail])  # 50 frames give 7 tokens
        logits = model(inputs_embeds=rows[None]).logits
    assert distance(dumped(tmp_path, "dec.logits_raw.prefill"), logits[0, -1]) < LOGITS_LIMIT


def test_its_first_whisper_logits_match_upstream(checkpoint, gguf_of, speech, tmp_path):
    transcribe(tmp_path, speech, gguf_of("whisper"), dump=True)
    folder = checkpoint("whisper").files[0].parent
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    ids = torch.cdist(dumped(tmp_path, "dec.token_emb"), model.proj_out.weight).argmin(dim=1)
    features = transformers.WhisperFeatureExtractor()(speech.copy(), sampling_rate=16000, return_tensors="pt")
    with torch.no_grad():
        logits = model(features.input_features, decoder_input_ids=ids[None]).logits
    assert ids[0] == model.config.decoder_start_token_id
    assert distance(dumped(tmp_path, "dec.logits_raw"), logits[0]) < LOGITS_LIMIT
