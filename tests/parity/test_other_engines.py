import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from command_line import reported, seeded, wav

import native

PORT = """
import sys, numpy, soundfile, native
gguf, audio, out, mistake = sys.argv[1:]
samples = soundfile.read(audio, dtype="float32")[0]
encoder = native.load(gguf, threads=1)
taps = encoder.run(samples, taps=encoder.taps)
if mistake == "crash":
    import os; os.abort()
if mistake == "past 9500" and len(samples) >= 9500:
    taps["proj_out"][-1] = 0
if mistake != "silent":
    numpy.savez(out, **taps)
"""


def command(folder, mistake="none"):
    (folder / "my port.py").write_text(PORT)
    return shlex.join([sys.executable, str(folder / "my port.py"), "{gguf}", "{audio}", "{out}", mistake])


@pytest.mark.slow
def test_transcribe_cpp_passes_whisper():
    outcome = reported("run", "--arch", "whisper", "--engine", "transcribe-cpp", "--precision", "f32")
    assert outcome.status == 0, outcome.out
    assert {row["status"] for row in outcome.rows.values()} == {"pass"}


@pytest.mark.slow
# These departures are those of the release that constraints.txt pins. A later one may have mended them.
@pytest.mark.parametrize("arch", ["sensevoice", "funasr-nano"])
def test_replay_finds_transcribe_cpps_mel_triangles_and_epsilon(arch):
    outcome = seeded(arch, "--engine", "transcribe-cpp", "--precision", "f32")
    first, *others = (outcome.rows[name]["cause"].split(" (")[0] for name in outcome.failing)
    assert (outcome.case["first_bad"], first) == (
        "frontend_out",
        "the mel triangles are linear in Hz, not in mel",
    )
    assert set(others) == {"a norm's epsilon is 1e-12; upstream's is 1e-5"}


@pytest.mark.slow
def test_replay_finds_transcribe_cpps_f16_convolutions():
    outcome = seeded("qwen3-asr", "--engine", "transcribe-cpp", "--precision", "f32")
    assert outcome.failing == ["subsample_out"]
    assert outcome.case["cause"].startswith("the convolutions round their input to f16")


def test_a_command_is_run_without_a_shell(tmp_path, gguf_of, speech):
    odd = tmp_path / "a b; touch hacked $(touch hacked) {out}.gguf"
    odd.symlink_to(gguf_of("qwen3-asr"))
    outcome = seeded(
        "qwen3-asr", "--gguf", odd, "--command", command(tmp_path), "--audio", wav(tmp_path / "a.wav", speech)
    )
    assert outcome.status == 0, outcome.out + outcome.err
    assert not Path("hacked").exists()


@pytest.mark.parametrize(("mistake", "words"), [("crash", "signal 6"), ("silent", "wrote nothing")])
def test_a_command_that_gives_no_dump_fails(tmp_path, mistake, words):
    outcome = seeded("qwen3-asr", "--command", command(tmp_path, mistake))
    assert outcome.status == 1 and words in outcome.case["description"]


@pytest.mark.parametrize(
    ("template", "words"),
    [("./absent {audio} {out}", "cannot start"), ("true {audio}", "{out}"), ("a 'b {audio} {out}", "quotes")],
)
def test_a_command_that_cannot_be_run_is_refused(template, words):
    assert seeded("qwen3-asr", "--command", template).refused(words)


@pytest.mark.slow
def test_a_sweep_reduces_a_failure_to_its_shortest_input_and_a_command_that_repeats_it(tmp_path):
    outcome = seeded(
        "qwen3-asr", "--command", command(tmp_path, "past 9500"), "--signal", "speech:900", "--sweep"
    )
    reduced = next(case for case in outcome.report["cases"] if case["verdict"] == "fail")
    assert outcome.status == 1 and reduced["command"] in outcome.out
    assert "--signal speech:9500 " in reduced["command"]
    assert reported(*shlex.split(reduced["command"])[1:]).case["first_bad"] == "proj_out"


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    build, source = tmp_path_factory.mktemp("example"), Path(__file__).parents[2] / "examples" / "dump"
    prefix = f"-DCMAKE_PREFIX_PATH={sysconfig.get_path('platlib')}"
    subprocess.run(["cmake", "-S", source, "-B", build, prefix], check=True)
    subprocess.run(["cmake", "--build", build], check=True)
    return build / "whisper_encoder"


@pytest.mark.thinned(every=2)
@pytest.mark.parametrize("flags", [[], ["--fast-gelu"]])
def test_the_c_example_writes_a_dump_that_is_judged(example, gguf_of, speech, tmp_path, flags):
    native.load(gguf_of("whisper")).run(speech, taps=["mel_in"])["mel_in"].tofile(tmp_path / "mel.f32")
    subprocess.run([example, gguf_of("whisper"), tmp_path / "mel.f32", tmp_path / "dump", *flags], check=True)
    outcome = seeded("whisper", "--dump", tmp_path / "dump")
    assert [name for name, row in outcome.rows.items() if row["status"] == "skipped"] == ["pos_emb"]
    if flags:
        assert outcome.case["first_bad"] == "conv1_out" and "as in ggml_gelu" in outcome.case["cause"]
    else:
        assert outcome.status == 0, outcome.out
