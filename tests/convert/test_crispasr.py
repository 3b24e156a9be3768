"""CrispASR's files: written, checked, and run by our engine and by CrispASR itself."""

import functools
import shutil
from importlib.util import find_spec

import numpy as np
import pytest
from command_line import edited, parity, reported, wav, with_setting
from gates import Project, rewrite, scale_tensor

import convert
import native
from convert.formats.gguf_reader import GgufFile
from convert.verify import verify
from parity.gates.needs import requirements

ARCHITECTURES = ("qwen3-asr", "sensevoice", "funasr-nano")
KNOWN = {"qwen3-asr": ("--allow", "fft-angles-rounded"), "sensevoice": ("--allow", "itn-option=true")}
TOKENS = "tokenizer.ggml.tokens"
needs_it = pytest.mark.skipif(not find_spec("crispasr"), reason="crispasr is not installed")


@pytest.fixture(scope="module")
def file_of(checkpoint, tmp_path_factory):
    @functools.cache
    def converted(arch, type="f32"):
        path = tmp_path_factory.mktemp("crispasr") / f"{arch}-{type}.gguf"
        convert.convert(arch, checkpoint(arch), path, type=type, format="crispasr")
        return path

    return converted


@pytest.fixture
def problems(checkpoint):
    return lambda arch, path: [each.name for each in verify(arch, checkpoint(arch), path).problems]


def run_by_it(path, *flags):
    return reported("run", "--file", path, "--engine", "crispasr", "--threads", 1, "--no-details", *flags)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_the_file_is_known_alone(arch, file_of):
    path = file_of(arch, "q8_0")
    assert f"a GGUF of {arch}, in CrispASR's layout" in parity("inspect", path).out
    assert parity("verify", path).status == 0
    other = "sensevoice" if arch != "sensevoice" else "qwen3-asr"
    assert parity("verify", path, "--arch", other, "--model", "seeded").refused(path, f"--arch {arch}")


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_our_engine_computes_what_it_does_from_the_usual_file(arch, file_of, gguf_of, speech):
    encoders = [native.load(path, threads=1) for path in (file_of(arch, "q8_0"), gguf_of(arch, "q8_0"))]
    found, usual = (dict(each.run(speech[:24000], taps=each.taps)) for each in encoders)
    assert found.keys() == usual.keys()
    # Qwen3-ASR's filterbank comes from its formula here, and from a table there.
    bound = 0.02 if arch == "qwen3-asr" else 0
    for name, values in usual.items():
        assert np.linalg.norm(found[name] - values) <= bound * np.linalg.norm(values), name


@pytest.mark.parametrize(
    ("arch", "name"),
    [
        ("qwen3-asr", "audio.blk.1.ffn_up.weight"),
        ("qwen3-asr", "audio.mel_filters"),
        ("qwen3-asr", "output.weight"),
        ("sensevoice", "sensevoice.enc.blk.6.attn.fsmn.w"),
        ("sensevoice", "sensevoice.cmvn_scale"),
        ("sensevoice", "sensevoice.query_embed.w"),
        ("funasr-nano", "funasr.adaptor.blk.1.attn.k.b"),
        ("funasr-nano", "blk.1.attn_output.weight"),
    ],
)
def test_a_damaged_or_missing_tensor_is_named(arch, name, file_of, problems, tmp_path):
    path = edited(file_of(arch), tmp_path / "damaged.gguf", name, lambda values: values * 1.001)
    assert problems(arch, path) == [name]
    rewrite(path, drop=[name])
    assert problems(arch, path) == [name]


@pytest.mark.parametrize(
    ("arch", "key", "value"),
    [
        ("qwen3-asr", "qwen3asr.audio.n_heads", 4),
        ("qwen3-asr", "qwen3asr.llm.rope_theta", 1e4),
        ("qwen3-asr", "qwen3asr.audio_pad_token_id", 5),
        ("sensevoice", "sensevoice.lang_ja", 12),
        ("sensevoice", "sensevoice.n_blocks_base", 4),
        ("funasr-nano", "funasr.lfr_n", 5),
        ("funasr-nano", "funasr.eos_token_id", 1),
    ],
)
def test_a_wrong_key_is_named(arch, key, value, file_of, problems, tmp_path):
    assert problems(arch, with_setting(file_of(arch), tmp_path / "wrong.gguf", key, value)) == [key]


@pytest.mark.parametrize("key", ["qwen3asr.variant", "qwen3asr.n_window", "crisp_audio.d_model"])
def test_a_further_key_that_it_would_read_is_named(key, file_of, problems, tmp_path):
    rewrite(path := shutil.copy(file_of("qwen3-asr"), tmp_path / "more.gguf"), {key: "other"})
    assert problems("qwen3-asr", path) == [key]


def test_only_rows_with_no_text_may_be_spelled_otherwise_or_left_out(file_of, problems, tmp_path):
    tokens = GgufFile(file_of("funasr-nano")).metadata[TOKENS]
    used = next(index for index, token in enumerate(tokens) if token.startswith("<|unused_"))
    for count in (used, used - 1):
        for rest in ([], [f"[PAD{index}]" for index in range(count, len(tokens))]):
            path = shutil.copy(file_of("funasr-nano"), tmp_path / "tokens.gguf")
            rewrite(path, {TOKENS: tokens[:count] + rest})
            assert problems("funasr-nano", path) == [TOKENS] * (count < used)


@pytest.mark.parametrize(
    ("arch", "file", "usual", "other"),
    [
        ("sensevoice", "config.yaml", "sanm_shfit: 0", "sanm_shfit: 2"),
        ("qwen3-asr", "config.json", '"n_window": 50', '"n_window": 40'),
        ("funasr-nano", "config.yaml", "n_layer: 2", "n_layer: 2\n  attention_heads: 4"),
    ],
)
def test_a_setting_that_it_would_ignore_is_refused(arch, file, usual, other, checkpoint, tmp_path):
    config = shutil.copytree(checkpoint(arch).weight_files[0].parent, tmp_path / "other") / file
    config.write_text(config.read_text().replace(usual, other))
    with pytest.raises(convert.ConvertError, match=rf"CrispASR takes the .* has {other.split()[-1]}\."):
        convert.convert(arch, config.parent, tmp_path / "out.gguf", format="crispasr")


def test_a_gate_needs_the_package_only_to_run_it(file_of, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("importlib.metadata.requires", lambda _: ["crispasr>=0.8; extra == 'crispasr'"])
    project = Project(tmp_path, capsys)
    for engine, needed in (("native", []), ("crispasr", ["crispasr>=0.8"])):
        project.write({"name": "asr", "file": str(file_of("sensevoice")), "engine": engine})
        assert requirements(str(project.file)) == needed


@needs_it
@pytest.mark.thinned("sensevoice-q8_0")
@pytest.mark.parametrize("type", ["f16", "q8_0", "q4_0"])
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_it_passes_with_its_known_departures(arch, type, file_of):
    outcome = run_by_it(file_of(arch, type), "--signal", "speech:24000", *KNOWN.get(arch, ()))
    assert outcome.status == 0, outcome.out + outcome.err
    assert "cannot be computed here" not in outcome.out


@needs_it
@pytest.mark.slow
@pytest.mark.parametrize("arch", KNOWN)
def test_a_known_departure_fails_until_it_is_allowed(arch, file_of):
    outcome = run_by_it(file_of(arch, "f16"))
    assert outcome.status == 1 and f"{KNOWN[arch][1]} is a known departure of crispasr" in outcome.out


@needs_it
@pytest.mark.slow
def test_it_is_told_the_language(file_of):
    outcome = run_by_it(file_of("sensevoice", "f16"), "--signal", "speech:24000", "--itn", "--language", "ja")
    assert outcome.status == 0, outcome.out


@needs_it
@pytest.mark.slow
def test_it_runs_whisper_from_whisper_cpps_file(small_whisper, whisper_cpp_file):
    flags = ("--model", small_whisper, "--signal", "speech:24000", "--allow", "gelu-table,padding-visible=36")
    outcome = run_by_it(whisper_cpp_file("q5_0"), *flags)
    assert outcome.status == 0, outcome.out


@needs_it
@pytest.mark.slow
def test_its_decoder_reads_our_file_as_upstream_would(file_of):
    outcome = run_by_it(
        file_of("qwen3-asr", "q8_0"), "--signal", "speech:16000", "--decoder", *KNOWN["qwen3-asr"]
    )
    assert outcome.status == 0 and "which is upstream's" in outcome.out, outcome.out


@needs_it
def test_its_transcript_is_near_upstreams(file_of, speech, tmp_path):
    audio = wav(tmp_path / "clip.wav", speech[:48000])
    words = ("transcripts", "--file", file_of("sensevoice"), "--audio", audio, "--threads", 1)
    told = reported(*words, "--itn")
    (file,) = told.report["files"]
    # Seeded weights put tags among the words, and it takes out only those in front.
    assert file["engine"] == "crispasr" and file["wer"] < 0.1 and "always normalises" not in told.out
    assert "crispasr always normalises its text" in parity(*words).out


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["native", pytest.param("crispasr", marks=needs_it)])
def test_a_gate_holds_the_file(engine, file_of, tmp_path, capsys):
    path = shutil.copy(file_of("sensevoice"), tmp_path / "model.gguf")
    project = Project(tmp_path, capsys)
    flags = ("--file", path, "--engine", engine, "--signal", "speech:24000", "--threads", 1)
    assert parity("init", project.file, *flags).status == 0
    for step in (project.freeze, project.gate):
        outcome = step()
        assert outcome.status == 0, outcome.out + outcome.err
    scale_tensor(path, name := "sensevoice.enc.blk.2.ffn.l1.w", 1.01)
    outcome = project.gate()
    assert outcome.status == 1 and name in outcome.out
