import json

import gguf
import numpy as np
import pytest
import torch
from command_line import parity, reported, seeded, wav

import convert
from convert.formats import blocks, seal, weight_types
from convert.formats.gguf_reader import GgufFile
from convert.formats.weight_check import compare_stored
from parity.inputs.kinds import Texts
from parity.studies.quant import calibration, covariances
from parity.studies.quant.error_feedback import Feedback

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(size=(128, 256)).astype(np.float32)
INPUTS = RANDOM.normal(size=(2000, 256)) / np.arange(1, 257) ** 0.7 @ RANDOM.normal(size=(256, 256))


def calibrated(type, weights=WEIGHTS, merged=False):
    covariance = torch.tensor(INPUTS.T @ INPUTS)
    feedback = Feedback(covariance + 0.01 * covariance.diagonal().mean() * torch.eye(256))
    return seal.sealed(weights, feedback.rounded(weights, type), type, merged)


@pytest.mark.parametrize("type", blocks.TYPES)
def test_codes_are_put_where_the_gguf_package_reads_them(type):
    data = weight_types.encode(WEIGHTS, type)
    grid = blocks.grid_of(data, type)
    codes = np.random.default_rng(1).integers(0, grid.top + 1, WEIGHTS.shape)
    found = gguf.dequantize(blocks.with_codes(data, codes, type), weight_types.ggml_type(type))
    assert np.allclose(found, grid.first + codes * grid.step, atol=1e-5)


@pytest.mark.parametrize("type", blocks.TYPES)
def test_the_product_is_nearer_and_the_check_takes_only_that_matrix(type):
    def error(data):
        return np.square(INPUTS @ (weight_types.decode(data, type) - WEIGHTS).T).mean()

    data, random = calibrated(type), np.random.default_rng(2)
    assert error(data) < 0.25 * error(weight_types.encode(WEIGHTS, type))
    assert compare_stored(WEIGHTS, data, type).fault is None
    (other := WEIGHTS.copy())[70, 70] += 1e-3
    assert compare_stored(other, data, type).fault == "was calibrated from other weights"
    for place in [0, *random.integers(0, data.size, 20)]:
        damaged = data.copy()
        damaged.flat[place] ^= 1 << random.integers(8)
        assert compare_stored(WEIGHTS, damaged, type).fault, place


def test_an_adapter_may_be_merged_again_with_other_last_bits():
    data = calibrated("q4_0", merged=True)
    assert compare_stored(WEIGHTS.astype(np.float16), data, "q4_0").fault is None
    for other in (WEIGHTS + 0.005 * WEIGHTS[::-1], 1.003 * WEIGHTS):
        assert compare_stored(other, data, "q4_0").fault == "was calibrated from other weights"


def test_a_seal_does_not_vouch_for_wrong_values():
    wrong = weight_types.encode(WEIGHTS + 0.3 * WEIGHTS[::-1], "q4_0")
    assert (
        "calibration does not explain"
        in compare_stored(WEIGHTS, seal.sealed(WEIGHTS, wrong, "q4_0"), "q4_0").fault
    )


def test_joined_matrices_are_checked_each_by_its_own_rounding():
    parts = [WEIGHTS, WEIGHTS[:4] * 2, -WEIGHTS]
    data = np.concatenate(
        [calibrated("q4_0"), weight_types.encode(parts[1], "q4_0"), calibrated("q4_0", parts[2])]
    )
    assert compare_stored(np.concatenate(parts), data, "q4_0").fault is None
    assert compare_stored(np.concatenate([parts[0], WEIGHTS[4:8], parts[2]]), data, "q4_0").fault
    assert compare_stored(np.concatenate(parts[::-1]), data, "q4_0").fault


@pytest.fixture(scope="module")
def heard(tmp_path_factory, speech):
    return wav(tmp_path_factory.mktemp("heard") / "speech.wav", speech)


@pytest.fixture(scope="module")
def file(tmp_path_factory, heard):
    out = tmp_path_factory.mktemp("calibrated") / "model.gguf"
    done = parity("convert", "qwen3-asr", "seeded", out, "--type", "q4_0", "--calibrate", heard)
    assert done.status == 0 and "note: calibrated: on what was held back" in done.err
    return out


def test_a_calibrated_file_passes_and_a_damaged_one_fails(file, gguf_of, tmp_path):
    plain, name = GgufFile(gguf_of("qwen3-asr", "q4_0")), "enc.blocks.1.ffn.fc1.weight"
    assert file.stat().st_size == plain.path.stat().st_size
    for each in (name, "dec.token_embd.weight"):
        assert not np.array_equal(GgufFile(file).values(each), plain.values(each))
    assert seeded("qwen3-asr", "--file", file, "--signal", "speech:16000").status == 0

    content = bytearray(file.read_bytes())
    content[content.index(bytes(GgufFile(file).raw(name))) + 3000] ^= 1
    (damaged := tmp_path / "damaged.gguf").write_bytes(content)
    done = parity("verify", damaged, "--model", "seeded")
    assert done.status == 1 and name in done.out and "since it was calibrated" in done.out


@pytest.mark.slow
def test_a_runtime_that_joins_matrices_passes_on_it(file):
    done = seeded(
        "qwen3-asr", "--file", file, "--engine", "transcribe-cpp", "--signal", "speech:16000", "--decoder"
    )
    assert done.status == 0, done.out


def test_little_memory_gives_the_same_bytes(file, heard, tmp_path, monkeypatch):
    monkeypatch.setattr(covariances, "ROOM", 300_000)
    convert.convert("qwen3-asr", "seeded", tmp_path / "again.gguf", type="q4_0", calibrate=[heard])
    assert (tmp_path / "again.gguf").read_bytes() == file.read_bytes()


def test_plain_rounding_is_kept_if_it_is_better(gguf_of, heard, tmp_path, monkeypatch):
    def worse(self, matrix, type):
        return weight_types.encode(matrix * 1.1, type)

    monkeypatch.setattr(calibration.Feedback, "rounded", worse)
    done = convert.convert("qwen3-asr", "seeded", tmp_path / "m.gguf", type="q4_0", calibrate=[heard])
    assert "plain rounding is kept" in done.notes[-1]
    assert (tmp_path / "m.gguf").read_bytes() == gguf_of("qwen3-asr", "q4_0").read_bytes()


def test_a_text_encoder_is_calibrated_on_text_files(tmp_path):
    for number in range(4):
        (tmp_path / f"{number}.txt").write_text(Texts.bundled()[number:])
    done = convert.convert(
        "qwen3-embedding", "seeded", tmp_path / "m.gguf", type="q4_0", calibrate=[tmp_path]
    )
    assert done.notes[-1].startswith("calibrated")
    assert parity("verify", tmp_path / "m.gguf", "--model", "seeded").status == 0


def test_what_cannot_be_calibrated_is_refused_and_nothing_is_lost(heard, tmp_path):
    asked = "convert", "qwen3-asr", "seeded"
    assert parity(*asked, tmp_path / "m.gguf", "--type", "f16", "--calibrate", heard).refused("--type")
    assert parity(
        *asked, tmp_path / "m.gguf", "--type", "q4_0", "--calibrate", tmp_path / "absent.wav"
    ).refused("absent.wav")
    before = heard.read_bytes()
    assert parity(*asked, heard, "--type", "q4_0", "--calibrate", heard).status == 2
    assert heard.read_bytes() == before and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_calibrated_search_writes_a_recipe_that_needs_its_audio(heard, speech, tmp_path):
    recipe, out, other = (
        tmp_path / "recipe.json",
        tmp_path / "m.gguf",
        wav(tmp_path / "other.wav", speech[9000:90000]),
    )
    flags = (
        "--max-kl",
        "q5_0",
        "--calibrate",
        "--audio",
        heard,
        "--check-audio",
        other,
        "--recipe",
        recipe,
        "--threads",
        1,
    )
    done = reported("quant", "--arch", "qwen3-asr", "--model", "seeded", *flags)
    (plain, better), chosen = done.report["types"], done.report["search"]["chosen"]
    assert (
        done.status == 0
        and better["check_kl"] < plain["check_kl"]
        and chosen["file_bytes"] < plain["file_bytes"]
    )
    assert json.loads(recipe.read_text())["calibrated"]
    assert parity("convert", "qwen3-asr", "seeded", out, "--recipe", recipe).refused("--calibrate")
    assert parity("convert", "qwen3-asr", "seeded", out, "--recipe", recipe, "--calibrate", heard).status == 0
    assert out.stat().st_size == chosen["file_bytes"]


@pytest.mark.slow
def test_a_search_for_whisper_cpp_chooses_one_type(small_whisper, tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda *_, **__: None)
    recipe, out = tmp_path / "recipe.json", tmp_path / "m.bin"
    flags = (
        "--format",
        "whisper-cpp",
        "--max-kl",
        10,
        "--types",
        "q8_0",
        "q4_k",
        "--recipe",
        recipe,
        "--threads",
        1,
    )
    done = reported("quant", "--arch", "whisper", "--model", small_whisper, *flags)
    assert done.status == 0 and "cannot hold this model in q4_k" in done.out
    assert json.loads(recipe.read_text()) == {"version": 1, "arch": "whisper", "type": "q4_0", "keep": {}}
    convert.convert("whisper", small_whisper, out, recipe=recipe, format="whisper-cpp")
    assert out.stat().st_size == done.report["search"]["chosen"]["file_bytes"]
