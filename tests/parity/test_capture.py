"""Unmodified programs, judged through the preloaded library."""

import itertools
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from command_line import TINY, parity, reported, seeded
from other_runtimes import PYTHON, TRANSCRIBE, changed, needs

import convert
import dumps
import parity as api
from parity.capture.program import Captured
from parity.capture.stream import fitting, possible_taps
from parity.engines.capture import Capture
from parity.graph.flow import Flow
from parity.graph.store import Store
from parity.graph.watching import watch

SHORT = ("--signal", "speech:20000", "--cause-budget", "0")
_TRANSCRIBE_CPP = (
    "import sys, soundfile, transcribe_cpp; "
    "transcribe_cpp.Model(sys.argv[1], backend='cpu').session(n_threads=1)"
    ".run(soundfile.read(sys.argv[2], dtype='float32')[0])"
)
TRANSCRIBE_CPP = f"{PYTHON} -c {shlex.quote(_TRANSCRIBE_CPP)} {{file}} {{audio}}"
PYWHISPERCPP = f"{PYTHON} -c {shlex.quote(TRANSCRIBE)} {{file}} {{audio}}"


def matched(outcome):
    facts = outcome.case["facts"]
    return {key.removesuffix(" matched"): facts[key] for key in facts if key.endswith(" matched")}


def allowing(outcome):
    return ",".join(dict.fromkeys(each for row in outcome.rows.values() for each in row["cause_ids"]))


@pytest.mark.parametrize("way", ["context", "backend"])
def test_a_graph_with_no_scheduler_gives_its_stream_and_none_of_its_branches(way, tmp_path):
    script = Path(__file__).with_name("ggml_program.py")
    with Captured(lambda _: [sys.executable, str(script), way], tmp_path).running() as program:
        for live in program.graphs():
            graph = (flow := Flow(Store(tmp_path))).add(live)
            wanted = possible_taps(graph, fitting([(10, 16)]))
            real = watch(flow, graph, live, wanted)
        assert program.count == 1 and b"went on" in program.process.output()
    x = [np.linspace(-1, 1, 160).reshape(10, 16)]
    for _ in range(2):
        x.append(x[-1] + np.tanh(x[-1] ** 2))
    # The first block's branch hangs on an input, whose later readers cannot all be known.
    found = [real[each].squeeze() for each in wanted if each.tensor.op not in ("SQR", "TANH")]
    np.testing.assert_allclose(found, [*x, -x[-1]], atol=1e-6)
    assert len(wanted) <= len(found) + 2


def test_transcribe_cpp_passes_and_a_changed_matrix_fails_its_block_alone(gguf_of, tmp_path):
    flags = ("--capture", TRANSCRIBE_CPP, "--precision", "f16", *SHORT)
    outcome = reported("run", "--file", gguf_of("qwen3-asr"), *flags)
    assert outcome.status == 0, outcome.out
    assert {row["status"] for row in outcome.rows.values()} == {"pass"}
    assert "enc.block.0.out" in matched(outcome)["block_0_out"] and "block_0_out matched" not in outcome.out
    path = changed(
        gguf_of("qwen3-asr"), tmp_path / "m.gguf", "enc.blocks.2.ffn.fc2.weight", lambda w: w * -20
    )
    assert reported("run", "--file", path, *flags).failing == ["block_2_out"]


def test_the_run_in_which_only_the_output_is_read_is_judged_too(gguf_of, tmp_path):
    right, runs = gguf_of("qwen3-asr"), itertools.count(1)
    wrong = changed(right, tmp_path / "m.gguf", "enc.proj2.weight", lambda w: w * 1.2)

    class Fused(Capture):
        def _words(self, template, source, folder):
            """Its first run gives the graph, its second the kernels, and its third the output alone."""
            self._values["file"] = str(wrong if next(runs) == 3 else right)
            return super()._words(template, source, folder)

    report = api.run(file=right, engine=Fused(capture=TRANSCRIBE_CPP), signal=SHORT[1], cause_budget=0)
    assert report.first_bad == "proj_out (untapped)" and "the result depends on the choice of taps" in str(
        report
    )


@pytest.mark.slow
def test_a_gate_finds_the_tensors_again_with_no_torch(gguf_of, tmp_path):
    for name in ("m.gguf", "loaded.gguf"):
        shutil.copy(gguf_of("qwen3-asr"), tmp_path / name)
    command = TRANSCRIBE_CPP.replace("{file}", "loaded.gguf")
    keys = f'file = "m.gguf"\nprecision = "f16"\nsignal = "{SHORT[1]}"\ncapture = """{command}"""'
    (tmp_path / "parity.toml").write_text(f'[[case]]\nname = "a"\n{keys}')
    assert parity("freeze", tmp_path).status == 0
    check = "import sys; from parity.cli import main; sys.exit(main(['gate', '--details']) or 9 * ('torch' in sys.modules))"
    done = subprocess.run([sys.executable, "-c", check], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "matched: nothing" not in done.stdout, done.stdout + done.stderr
    changed(tmp_path / "m.gguf", tmp_path / "loaded.gguf", "enc.blocks.2.ffn.fc2.weight", lambda w: w * 1.2)
    outcome = reported("gate", tmp_path)
    assert (outcome.status, outcome.case["first_bad"]) == (1, "block_2_out")


def test_programs_that_cannot_be_captured_are_told_apart(tmp_path, monkeypatch):
    def outcome(command):
        return seeded("qwen3-asr", "--capture", command, *SHORT)

    (tmp_path / "a.c").write_text("int main(void) { return 0; }")
    subprocess.run(["cc", "-static", tmp_path / "a.c", "-o", tmp_path / "static"], check=True)
    assert outcome(f"{tmp_path}/static {{audio}}").refused(
        "statically linked", "BUILD_SHARED_LIBS", "--command"
    )
    assert outcome("true {audio}").refused("ran no ggml graph", "BUILD_SHARED_LIBS")
    assert outcome("./absent {audio}").refused("cannot start ./absent")
    assert outcome("true").refused("--capture does not use {audio}")
    assert outcome("true {audio} {mmproj}").refused("projector")
    crashed = outcome("sh -c 'echo bad model; exit 3' {audio}")
    assert crashed.status == 1 and "exited with 3: bad model" in crashed.out
    monkeypatch.setenv("PATH", str(tmp_path))
    assert seeded("qwen3-asr", "--engine", "llama-cpp").refused("llama-mtmd-cli is not on PATH", "--capture")
    assert seeded("qwen3-embedding", "--engine", "llama-cpp").refused("does not run qwen3-embedding")


def test_a_dump_with_names_of_its_own_needs_no_map(tmp_path):
    flags = ("--arch", "qwen3-asr", "--model", "seeded", *SHORT[:2])
    assert parity("dump", *flags, "--out", tmp_path / "ours").status == 0
    taps = dumps.load(tmp_path / "ours").tensors
    (folder := tmp_path / "theirs").mkdir()
    for number, value in enumerate(reversed(taps.values())):
        np.save(folder / f"t{number}.npy", value.T if value.ndim == 2 else value)
    outcome = reported("run", *flags, "--dump", folder)
    assert outcome.status == 0 and list(matched(outcome)) == list(taps), outcome.out
    assert matched(outcome)["proj_out"] == "t0, transposed"
    np.save(folder / "t0.npy", taps["proj_out"] * 1.001)
    (folder / "t3.npy").unlink()
    outcome = reported("run", *flags, "--dump", folder)
    assert outcome.failing == ["proj_out"] and "scaled by 1.001" in outcome.case["cause"]
    assert matched(outcome)["block_2_out"] == "nothing" and outcome.rows["block_3_out"]["covers"] == [
        "block_2_out"
    ]


@needs("llama-mtmd-cli")
@pytest.mark.thinned("24000")
@pytest.mark.parametrize("samples", [24000, 128000, 129000])
def test_llama_cpps_kept_padding_rows_are_named(samples):
    flags = (
        "qwen3-asr",
        "--engine",
        "llama-cpp",
        "--type",
        "f16",
        "--threads",
        "1",
        "--signal",
        f"speech:{samples}",
    )
    outcome = seeded(*flags)
    assert outcome.status == 1 and "nothing" not in matched(outcome).values()
    assert outcome.rows["proj_out"]["status"] == "fail"
    if samples == 24000:
        assert "padding rows are not trimmed" in outcome.rows["pos_add_out"]["cause"]
        assert "known departures of llama-cpp" in outcome.out
    assert (
        seeded(*flags, "--attention", "windowed", "--allow", "frame-count=0,padding-not-trimmed").status == 0
    )


@pytest.mark.slow
def test_pywhispercpp_gives_every_tap_and_is_stopped_before_its_decoder(small_whisper, whisper_cpp_file):
    flags = (
        "--model",
        small_whisper,
        "--capture",
        PYWHISPERCPP,
        "--out",
        whisper_cpp_file().with_name("taps"),
    )
    assert parity("dump", "--file", whisper_cpp_file(), *flags).status == 0
    assert len(dumps.load(flags[-1]).tensors) == 10
    running = subprocess.run(["ps", "-eo", "args"], capture_output=True, text=True).stdout
    assert not re.search(re.escape(os.fspath(whisper_cpp_file())) + r" \S+input\.wav", running)


@pytest.mark.slow
@needs("whisper-cli")
def test_whisper_cli_fails_by_its_padding_and_passes_once_that_is_allowed(tmp_path):
    convert.convert("whisper", TINY, path := tmp_path / "tiny.bin", type="f16", format="whisper-cpp")
    outcome = reported("run", "--engine", "whisper-cpp", "--file", path)
    assert outcome.status == 1 and "nothing" not in matched(outcome).values()
    gelu, padding = outcome.case["departures"]
    assert (gelu["ids"], len(gelu["taps"]), padding["ids"]) == (["gelu-table"], 6, ["padding-visible=36"])
    assert "1,536 keys" in padding["title"] and "--allow gelu-table,padding-visible=36" in outcome.out
    only_gelu = reported("run", "--engine", "whisper-cpp", "--file", path, "--allow", "gelu-table")
    assert [each["ids"] for each in only_gelu.case["departures"]] == [padding["ids"]]
    allowed = ("run", "--engine", "whisper-cpp", "--allow", allowing(outcome), "--cause-budget", "0")
    assert parity(*allowed, "--file", path).status == 0
    changed(path, path, "encoder.blocks.2.mlp.0.weight", lambda w: w * 1.02)
    wrong = reported(*allowed, "--file", path)
    assert wrong.status == 1
    assert [each["name"] for each in wrong.case["problems"]] == ["encoder.blocks.2.mlp.0.weight"]
