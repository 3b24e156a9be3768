from importlib import resources

import checkpoint_variants as variants
import numpy as np
import pytest
import torch
import transformers
from command_line import TINY, edited, parity, reported, wav
from other_runtimes import needs

import convert
from dumps import decoders
from dumps.decoders.speech import DecodeOptions
from dumps.weights import read_all
from parity.engines.transcribe import TranscribeCpp
from parity.errors import EngineCrash
from parity.transcripts.upstream import UpstreamTexts

TEXT = (resources.files("parity") / "data" / "speech.txt").read_text(encoding="utf-8").strip()


def transcripts(*flags):
    return reported("transcripts", "--threads", 1, *flags)


def test_a_good_file_says_what_upstream_says_and_a_ruined_one_fails(gguf_of, speech, tmp_path, monkeypatch):
    good, page = gguf_of("whisper", "f32", TINY), tmp_path / "page.html"
    ruined = edited(good, tmp_path / "<b>.gguf", "dec.blocks.1.ffn.fc2.weight", lambda w: 0 * w)
    clip, broken = wav(tmp_path / "a.wav", speech), tmp_path / "broken.wav"
    broken.write_text("not audio")
    (tmp_path / "true.csv").write_text(f'file,text\na.wav,"{TEXT} Goodbye."\n')
    flags = ("--references", tmp_path / "true.csv", "--max-wer", 0.05, "--html", page)
    outcome = transcripts("--file", good, "--file", ruined, "--audio", broken, clip, *flags)
    first, second = outcome.report["files"]
    assert outcome.status == 1 and (first["wer"], first["cer"]) == (0, 0) and second["wer"] > 0.05
    assert first["clips"][0]["text"] == first["clips"][0]["upstream_text"] != second["clips"][0]["text"]
    assert first["reference_wer"] == 1 / (first["clips"][0]["words"] + 1)
    assert first["bytes"] == good.stat().st_size and first["speed"] > 0 and first["wer_interval"][1] > 0.05
    assert all(words in outcome.out for words in ("[-", "too little audio", "broken.wav was left out", "fc2"))
    assert "<del>" in page.read_text() and "<b>" not in page.read_text()

    monkeypatch.setattr(UpstreamTexts, "model", None)  # its texts are cached
    assert transcripts("--file", good, "--audio", clip, "--max-wer", 0).status == 0


@pytest.mark.thinned("sensevoice")
@pytest.mark.parametrize("arch", ["qwen3-asr", "funasr-nano", "sensevoice"])
def test_every_model_transcribes_a_long_clip(arch, gguf_of, speech, tmp_path):
    outcome = transcripts(
        "--file", gguf_of(arch), "--audio", wav(tmp_path / "a.wav", speech, 31), "--language", "en"
    )
    (clip,) = outcome.report["files"][0]["clips"]
    assert outcome.status == 0 and clip["text"] and clip["upstream_text"]
    assert "cut at pauses" not in outcome.out and "seeded" in outcome.out


@pytest.mark.slow
def test_both_sides_take_a_long_clip_whole_and_detect_its_language(gguf_of, speech, tmp_path):
    clip = wav(tmp_path / "a.wav", np.concatenate([speech, np.zeros(16000 * 17), speech]))
    flags = ("--file", gguf_of("whisper", "f32", TINY), "--audio", clip, "--max-wer", 0)
    outcome = transcripts(*flags)
    (heard,) = outcome.report["files"][0]["clips"]
    assert outcome.status == 0 and heard["detected_language"] == "en" and heard["text"].count(TEXT[:15]) == 2
    assert "each side detects" in outcome.out and "[transformers]" not in outcome.err
    assert "cut at pauses" in (cut := transcripts(*flags, "--pieces")).out and "upstream detects" in cut.out


def test_a_crash_on_one_clip_fails_and_loses_no_other(gguf_of, speech, tmp_path, monkeypatch):
    def transcribe(self, samples, asked, real=TranscribeCpp.transcribe):
        if len(samples) == 16000:
            raise EngineCrash("was killed")
        return real(self, samples, asked)

    monkeypatch.setattr(TranscribeCpp, "transcribe", transcribe)
    clips = [wav(tmp_path / f"{seconds}.wav", speech, seconds) for seconds in (1, 2)]
    outcome = transcripts("--file", gguf_of("sensevoice"), "--audio", *clips)
    first, second = outcome.report["files"][0]["clips"]
    assert outcome.status == 1 and first["empty"] and first["crash"] == "was killed" and second["text"]


def test_a_clip_that_is_left_out_gives_no_pass(gguf_of, tmp_path, speech):
    clips = wav(tmp_path / "a.wav", speech, 2), tmp_path / "absent.wav"
    outcome = transcripts("--file", gguf_of("sensevoice"), "--audio", *clips, "--max-wer", 1)
    assert outcome.status == 2 and len(outcome.report["files"][0]["clips"]) == 1
    assert [each["name"] for each in outcome.report["unreadable"]] == [str(clips[1])]


def test_what_cannot_be_transcribed_is_refused(gguf_of):
    file = ("transcripts", "--file", gguf_of("sensevoice"))
    assert parity("transcripts").refused("--file")
    assert parity(*file, "--engine", "native").refused("no decoder", "transcribe-cpp")
    assert parity(*file, "--file", gguf_of("whisper")).refused("one model")
    assert parity(*file, "--language", "xx").refused("xx", "yue")
    assert parity(*file, "--prompt", "hello").refused("--prompt")
    assert parity(*file, "--max-wer", 5).refused("--max-wer")
    assert parity("transcripts", "--file", gguf_of("qwen3-embedding")).refused("speech model")


@pytest.mark.thinned("folder")
@pytest.mark.parametrize("layout", ["folder", "pt"])
def test_upstream_decodes_as_transformers_own_generate_does(layout, checkpoint, speech, tmp_path):
    source = checkpoint("whisper", TINY)
    folder, samples = source.files[0].parent, speech[:48000].copy()
    model = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    processor = transformers.WhisperProcessor.from_pretrained(folder)
    with torch.no_grad():
        encoded = model.model.encoder(
            processor(samples, sampling_rate=16000, return_tensors="pt").input_features
        )
    context = processor.get_prompt_ids("Parity, ggml", return_tensors="pt")
    expected = model.generate(
        encoder_outputs=encoded, prompt_ids=context, return_dict_in_generate=True
    ).sequences
    if layout == "pt":
        source = convert.open_source("whisper", variants.write_openai_pt(folder, tmp_path / "tiny.pt"))
    decoder = decoders.load("whisper", source)
    read_all(decoder.model)
    _, prompt, tokens, _ = decoder.transcribe(
        encoded.last_hidden_state[0], DecodeOptions(prompt="Parity, ggml")
    )
    assert np.array_equal(prompt + tokens, expected[0])


@needs("llama-mtmd-cli")
def test_llama_cpp_transcribes(checkpoint, speech, tmp_path):
    convert.convert(
        "qwen3-asr", checkpoint("qwen3-asr"), tmp_path / "asr.gguf", format="llama-cpp", type="f32"
    )
    outcome = transcripts("--file", tmp_path / "asr.gguf", "--audio", wav(tmp_path / "a.wav", speech, 2))
    (file,) = outcome.report["files"]
    assert (outcome.status, file["engine"]) == (0, "llama-cpp") and "--attention windowed" in outcome.out
    assert file["clips"][0]["text"][:3] == file["clips"][0]["upstream_text"][:3] != ""


@pytest.mark.slow
@needs("whisper-cli")
def test_whisper_cpp_transcribes(checkpoint, tmp_path):
    convert.convert(
        "whisper", checkpoint("whisper", TINY), tmp_path / "tiny.bin", format="whisper-cpp", type="f16"
    )
    outcome = transcripts("--file", tmp_path / "tiny.bin", "--max-wer", 0)
    assert outcome.status == 0 and "suppressed tokens" in outcome.out
