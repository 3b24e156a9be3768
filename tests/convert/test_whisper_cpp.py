"""whisper.cpp's format: written, loaded by whisper.cpp itself, read back, and refused where it cannot serve."""

import json
import random
import shutil
import struct
import subprocess
import sys
from importlib import resources
from pathlib import Path

import checkpoint_variants as variants
import numpy as np
import pytest
from command_line import TINY, parity, wav
from other_runtimes import EMBEDDING, TRANSCRIBE, changed, needs
from safetensors.numpy import load_file, save_file

import convert
import native
from convert.formats.whisper_cpp_reader import FILE_TYPES, WhisperCppFile
from convert.verify import verify
from parity.cache import Cache
from parity.settings.job import Job

FC1 = "encoder.blocks.2.mlp.0.weight"
HEADER = b"lmgg" + struct.pack("<10i", 51865, 1500, 384, 6, 4, 448, 384, 6, 4, 80)
START = HEADER + struct.pack("<3if", 1, 1, 1, 0.5)  # up to the tokens


def words(text):
    return "".join(letter for letter in text.lower() if letter.isalpha() or letter.isspace()).split()


def problems(source, path):
    found = verify("whisper", convert.open_source("whisper", source), path)
    return {problem.name: problem.message for problem in found.problems}


def tuned(source, folder, edit, **settings):
    shutil.copytree(source, folder)
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | edit(tensors), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    return folder


@pytest.mark.parametrize(
    ("model", "type"),
    [
        (TINY, "q8_0"),
        *(
            pytest.param("openai/whisper-base", type, marks=pytest.mark.slow)
            for type in FILE_TYPES
            if type != "f32"
        ),
    ],
)
def test_whisper_cpp_transcribes_from_our_file(model, type, speech, tmp_path):
    convert.convert("whisper", model, path := tmp_path / "m.bin", type=type, format="whisper-cpp")
    command = [sys.executable, "-c", TRANSCRIBE, path, wav(tmp_path / "a.wav", speech)]
    heard = words(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    said = words((resources.files("parity") / "data" / "speech.txt").read_text())
    assert problems(model, path) == {}
    if type != "q2_k":  # which it loads, but which leaves too little of a model this small
        assert sum(word in heard for word in said) >= 0.85 * len(said)


def test_the_default_type_is_one_that_it_can_run(small_whisper, tmp_path):
    done = convert.convert("whisper", small_whisper, tmp_path / "m.bin", format="whisper-cpp")
    assert done.types[FC1] == done.types["encoder.conv1.weight"] == "f16"
    with Cache() as store:
        job = Job.of({"model": str(small_whisper), "engine": "whisper-cpp"})
        assert "f16" in job.prepare_file(job.reference(), store).encoder_types


@pytest.mark.slow
@needs("whisper-quantize")
def test_a_file_of_its_own_quantizer_passes(small_whisper, whisper_cpp_file, tmp_path):
    subprocess.run(
        ["whisper-quantize", whisper_cpp_file(), tmp_path / "q.bin", "q5_0"], capture_output=True, check=True
    )
    outcome = parity("verify", tmp_path / "q.bin", "--model", small_whisper)
    assert outcome.status == 0 and "q5_0" in outcome.out
    changed(tmp_path / "q.bin", tmp_path / "wrong.bin", FC1, lambda values: values * 1.05)
    assert list(problems(small_whisper, tmp_path / "wrong.bin")) == [FC1]


def test_our_engine_gives_the_same_from_it_as_from_our_gguf(
    small_whisper, whisper_cpp_file, speech, tmp_path
):
    convert.convert("whisper", small_whisper, tmp_path / "m.gguf", type="f16")
    ours, theirs = (native.load(path).run(speech) for path in (tmp_path / "m.gguf", whisper_cpp_file()))
    np.testing.assert_allclose(theirs["final_out"], ours["final_out"], atol=2e-5)  # only ours stores a window


def test_with_no_format_any_name_gets_a_gguf(tmp_path):
    convert.convert("whisper", "seeded", tmp_path / "ggml-model.bin")
    assert (tmp_path / "ggml-model.bin").read_bytes()[:4] == b"GGUF"


def test_an_adapter_and_openais_names_give_the_same_bytes(small_whisper, whisper_cpp_file, tmp_path):
    variants.write_openai_pt(small_whisper, tmp_path / "m.pt")
    convert.convert("whisper", tmp_path / "m.pt", tmp_path / "pt.bin", type="f16", format="whisper-cpp")
    assert (tmp_path / "pt.bin").read_bytes() == whisper_cpp_file().read_bytes()

    module, rng = "model.encoder.layers.2.fc1", np.random.default_rng(0)
    a, b = (np.float32(rng.integers(-8, 9, shape) / 64) for shape in ((4, 128), (512, 4)))
    (adapter := tmp_path / "adapter").mkdir()
    factors = {f"base_model.model.{module}.lora_{k}.weight": x for k, x in zip("AB", (a, b), strict=True)}
    save_file(factors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 4, "lora_alpha": 8}))
    convert.convert(
        "whisper", adapter, tmp_path / "lora.bin", base=small_whisper, type="f32", format="whisper-cpp"
    )
    base = load_file(small_whisper / "model.safetensors")[f"{module}.weight"]
    np.testing.assert_allclose(WhisperCppFile(tmp_path / "lora.bin").values(FC1), base + 2 * b @ a, atol=1e-6)


def test_what_the_format_cannot_hold_is_refused(small_whisper, tmp_path):
    def refused(source, *flags):
        return parity(
            "convert", "whisper", source, tmp_path / "m.bin", "--format", "whisper-cpp", *flags
        ).refused

    assert refused(small_whisper, "--type", "q5_0", "--keep", "enc.*=f16")("cannot mix f16 with q5_0")
    assert refused(small_whisper, "--type", "q4_k")("divide by 256", "128")
    assert refused("seeded")("stores no special tokens", "<|endoftext|>")
    grown = {EMBEDDING: np.zeros((51870, 128), np.float32)}
    assert refused(tuned(small_whisper, tmp_path / "a", lambda _: grown, vocab_size=51870))("<|translate|>")
    name = "model.encoder.embed_positions.weight"
    short = tuned(
        small_whisper, tmp_path / "b", lambda all: {name: all[name][:500]}, max_source_positions=500
    )
    assert refused(short)("1500 positions")
    assert parity("convert", "whisper", "seeded", tmp_path / "m.bin", "--type", "q2_k").refused("q2_k")
    assert parity("convert", "sensevoice", "seeded", tmp_path / "m.bin", "--format", "whisper-cpp").refused(
        "only"
    )
    assert not list(tmp_path.glob("*.bin"))


def test_a_wrong_size_type_token_or_filter_is_named(small_whisper, whisper_cpp_file, tmp_path):
    data, path = whisper_cpp_file().read_bytes(), tmp_path / "m.bin"
    path.write_bytes(
        data[:16] + struct.pack("<i", 4) + data[20:].replace(b"\4\0\0\0 the", b"\4\0\0\0 teh", 1)
    )
    changed(path, tmp_path / "n.bin", "frontend.mel_filterbank", lambda values: values * 1.01)
    assert set(problems(small_whisper, tmp_path / "n.bin")) == {
        "n_audio_head",
        "tokens",
        "frontend.mel_filterbank",
    }
    (tmp_path / "o.bin").write_bytes(data[:44] + struct.pack("<i", 2007) + data[48:])
    assert "the header's type makes it q8_0" in problems(small_whisper, tmp_path / "o.bin")[FC1]
    assert parity("verify", whisper_cpp_file()).refused("another width", "--model")


def test_its_converters_trip_through_f16_passes_and_is_said(small_whisper, tmp_path):
    def rough(tensors):
        return {name: values * np.float32(1.0001) for name, values in tensors.items()}

    source = tuned(small_whisper, tmp_path / "a", rough)
    halves = tuned(source, tmp_path / "b", lambda all: {k: v.astype(np.float16) for k, v in all.items()})
    convert.convert("whisper", halves, path := tmp_path / "m.bin", type="f16", format="whisper-cpp")
    outcome = parity("verify", path, "--model", source)
    assert outcome.status == 0 and "rounded to f16 on their way" in outcome.out
    bias = "decoder.ln.bias"
    assert list(problems(source, changed(path, tmp_path / "n.bin", bias, np.negative))) == [bias]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (b"GGUF" + bytes(60), "not a file of whisper.cpp"),
        (HEADER, "truncated"),
        (b"lmgg" + bytes(60), "not that of a Whisper model"),
        (HEADER + struct.pack("<i", 99), "not that of a Whisper model"),
        (HEADER + struct.pack("<i", 1002), "quantization version 1"),
        (HEADER + struct.pack("<3i", 1, -1, -1), "before the end of 'frontend"),
        (START + struct.pack("<i", -1), "4,294,967,295 tokens"),
        (START + struct.pack("<2i", 1, 2**30), "bytes of header"),
        (START + struct.pack("<4i", 0, 9, 1, 0), "9 axes"),
        (START + struct.pack("<4i", 0, 1, 2**20, 0), "tensor's name"),
        (START + struct.pack("<5ic", 0, 1, 1, 99, 1, b"t"), "unknown type 99"),
        (START + struct.pack("<5ic", 0, 1, 1, 8, 33, b"t"), "cannot have shape"),
        (START + struct.pack("<5ic", 0, 1, 1, 0, 2**30, b"t"), "before the end of 't'"),
        (START + bytes(4) + 2 * struct.pack("<4icf", 1, 1, 0, 1, b"t", 0), "appears twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_way_a_file_can_be_wrong_has_its_own_message(content, cause, tmp_path):
    (tmp_path / "m.bin").write_bytes(content)
    with pytest.raises(convert.ConvertError, match=cause):
        WhisperCppFile(tmp_path / "m.bin")


@pytest.mark.filterwarnings("error")
def test_a_mutated_file_is_refused_or_fails(small_whisper, whisper_cpp_file, tmp_path):
    original, opened, rng = (
        whisper_cpp_file("q4_0"),
        convert.open_source("whisper", small_whisper),
        random.Random(0),
    )
    data, outcomes = original.read_bytes(), set()
    headers = [
        record.offset - back for record in WhisperCppFile(original).tensors.values() for back in range(1, 40)
    ]
    for round in range(10):
        at, mutant = rng.choice(range(4, 56) if round % 2 else headers), bytearray(data)
        mutant[at] ^= 1 << rng.randrange(8)
        (path := tmp_path / f"{round}.bin").write_bytes(mutant)
        try:
            outcomes.add("fails" if verify("whisper", opened, path).problems else f"passes, changed at {at}")
        except convert.ConvertError:
            outcomes.add("refused")
    assert outcomes == {"fails", "refused"}


def test_our_engine_runs_or_refuses_mutated_files_of_both_runtimes(whisper_cpp_file, tmp_path):
    files = convert.convert("qwen3-asr", "seeded", tmp_path / "m.gguf", type="q8_0", format="llama-cpp").files
    fuzzer = Path(__file__).parents[1] / "native" / "fuzz_loader.py"
    command = [sys.executable, fuzzer, tmp_path, "30", "0", whisper_cpp_file("q4_0"), files[1]]
    child = subprocess.run(command, capture_output=True, text=True, check=False)
    assert child.returncode == 0, child.stderr
    ran, refused = map(int, child.stdout.split())
    assert ran + refused == 60 and min(ran, refused) > 2


def test_a_gguf_that_is_named_like_its_file_gets_a_note(small_whisper, tmp_path):
    def noted(name, **how):
        notes = convert.convert("whisper", small_whisper, tmp_path / name, type="f16", **how).notes
        return any("--format whisper-cpp" in note and name in note for note in notes)

    assert noted("ggml-x.bin") and (tmp_path / "ggml-x.bin").read_bytes().startswith(b"GGUF")
    assert not noted("x.gguf") and not noted("ggml-y.bin", format="whisper-cpp")


def test_a_fine_tune_with_no_model_is_told_to_name_one(
    small_whisper, whisper_cpp_file, tmp_path, monkeypatch
):
    published = convert.open_source("whisper", small_whisper)
    monkeypatch.setattr("parity.subjects.recorded.open_from", lambda *source: published)
    tuned = changed(whisper_cpp_file(), tmp_path / "ggml-tuned.bin", FC1, lambda values: values * 1.01)
    stock, guessed = parity("verify", whisper_cpp_file()), parity("verify", tuned)
    assert stock.status == 0 and "--model" not in stock.out
    assert guessed.status == 1 and "--model" in guessed.out.splitlines()[-1]
    named = parity("verify", tuned, "--model", small_whisper)
    assert named.status == 1 and "--model" not in named.out
