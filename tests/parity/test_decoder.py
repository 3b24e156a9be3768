import copy
import shutil
from dataclasses import replace

import numpy as np
import pytest
from command_line import TINY, edited, parity, reported, wav, with_setting
from other_runtimes import needs
from safetensors.numpy import load_file, save_file

from convert import convert, seeded
from dumps.decoders.speech import AUDIO
from parity.capture.candidates import Candidate
from parity.capture.decoding import Call, Decoding, Tokens
from parity.engines.transcribe import TranscribeCpp
from parity.graph.flow import Graph
from parity.graph.store import Stored
from parity.graph.tensor import Tensor
from parity.graph.values import Leaf, Node
from parity.verdict.prompt import difference, with_audio

QUICK = ("--decoder", "--threads", 1, "--no-details", "--cause-budget", 0)


@pytest.fixture
def judged(speech, tmp_path):
    def run(*flags, engine="transcribe-cpp"):
        outcome = reported(
            "run", *QUICK, "--engine", engine, "--audio", wav(tmp_path / "a.wav", speech, 1), *flags
        )
        outcome.report["cases"].reverse()  # the decoder's is then `outcome.case`
        assert outcome.case["name"].count(", decoder"), outcome.out
        return outcome

    return run


@pytest.mark.thinned("qwen3-asr")
@pytest.mark.parametrize(
    ("arch", "matrix", "row"),
    [
        ("whisper", "dec.blocks.1.cross_attn.k.weight", "dec_block_1_out"),
        ("qwen3-asr", "dec.blocks.0.attn.v.weight", "dec_block_0_out"),
        ("funasr-nano", "dec.layers.1.ffn.down.weight", "dec_logits"),
    ],
)
def test_a_matrix_that_is_one_percent_off_fails_its_row_and_no_other(
    arch, matrix, row, judged, gguf_of, tmp_path
):
    outcome = judged("--file", edited(gguf_of(arch), tmp_path / "bad.gguf", matrix, lambda w: 1.01 * w))
    assert outcome.failing == [row] and "which is upstream's" in outcome.out
    assert outcome.rows["dec_embed_out"]["status"] == "pass"


@pytest.mark.slow
def test_a_ruined_block_is_still_located(judged, gguf_of, tmp_path):
    bad = edited(
        gguf_of("qwen3-asr"), tmp_path / "bad.gguf", "dec.blocks.0.ffn.down.weight", lambda w: -3 * w
    )
    assert judged("--file", bad).failing == ["dec_block_0_out"]


@pytest.mark.slow
def test_a_good_quantized_file_passes(judged, gguf_of):
    outcome = judged("--file", gguf_of("qwen3-asr", "q8_0"))
    assert outcome.status == 0 and outcome.rows["dec_logits"]["status"] == "pass"


@pytest.mark.slow
def test_a_prompt_with_another_token_fails_although_every_row_passes(judged, gguf_of, tmp_path):
    bad = with_setting(gguf_of("qwen3-asr"), tmp_path / "bad.gguf", "audio_end_token_id", 7)
    outcome = judged("--file", bad)
    assert outcome.failing == [] and outcome.case["verdict"] == "fail"
    assert "the engine's token ids are [13 rows of audio, 7, " in outcome.out


@pytest.mark.slow
def test_a_fault_that_shows_only_without_taps_fails(judged, gguf_of, tmp_path, monkeypatch):
    good = gguf_of("qwen3-asr")
    bad = edited(good, tmp_path / "bad.gguf", "dec.blocks.0.attn.v.weight", lambda w: 1.1 * w)

    def decoding(self, samples, asked, real=TranscribeCpp.decoding):
        """Its first run is left alone, and its second is read node by node."""
        other = copy.copy(self)
        other.task = replace(self.task, file=replace(self.task.file, path=bad))
        usual = real(self, samples, asked)
        runs = iter([usual, real(other, samples, asked)])
        return replace(usual, words=lambda folder: next(runs, usual).words(folder))

    monkeypatch.setattr(TranscribeCpp, "decoding", decoding)
    outcome = judged("--file", good)
    assert outcome.status == 1 and [each["verdict"] for each in outcome.report["cases"]] == ["fail", "pass"]
    assert outcome.failing == ["dec_logits (untapped)"] and "depends on the choice of taps" in outcome.out


def test_a_head_that_is_not_the_embedding_is_refused(gguf_of, tmp_path):
    folder = shutil.copytree(seeded.folder("whisper", "seeded"), tmp_path / "untied")
    tensors = load_file(folder / "model.safetensors")
    tensors["proj_out.weight"] = 2 * tensors["model.decoder.embed_tokens.weight"]
    save_file(tensors, folder / "model.safetensors")
    flags = ("--arch", "whisper", "--model", folder)
    assert parity("run", *flags, "--capture", "true {audio}", "--decoder").refused("proj_out.weight differs")
    assert parity("transcripts", *flags, "--file", gguf_of("whisper")).refused("proj_out.weight differs")


def calls(*graphs):
    """Each graph is its ids, and for how many of them it computes scores."""
    found = Decoding(most_steps=8)
    for ids, scored in graphs:
        if not found.takes(ids, scored):
            break
        found.calls.append(Call(ids, [], Candidate("scores", np.ones((scored, 9))) if scored else None))
    return found


@pytest.mark.parametrize(
    ("graphs", "ids", "prompt"),
    [
        pytest.param([([1], 1), ([1, 2, 3], 3), ([4], 1), ([1, 2], 2)], [1, 2, 3, 4], 3, id="between others"),
        pytest.param([([1, 2], 0), ([3, 4, 5], 1), ([6], 1)], [1, 2, 3, 4, 5, 6], 5, id="in chunks"),
        pytest.param([([1, 2, 3], 3), ([4, 5], 2), ([6, 7], 2)], [1, 2, 3], 3, id="before beams"),
        pytest.param([([1], 0), ([2], 0), ([3], 1), ([4], 1)], [1, 2, 3, 4], 3, id="a token at a time"),
        pytest.param([([1, 2], 1), ([3], 1), ([4], 1)], [1, 2, 3, 4], 2, id="left for the model to finish"),
    ],
)
def test_the_prompt_is_told_from_what_follows(graphs, ids, prompt):
    found = calls(*graphs)
    assert (found.ids, found.prompt_length(expected=3)) == (ids, prompt)


def test_rows_that_a_program_looked_up_itself_are_read_as_their_ids():
    table, audio = np.random.default_rng(0).normal(size=(2, 50, 32)).astype(np.float32)
    rows = np.concatenate([table[[7, 3]] * 1.05, audio[:2], table[[9]]])
    stored = Stored("f32", rows.nbytes, rows.tobytes())
    given = Leaf(Tensor("", "f32", (1, 1, 5, 32)), (1, 1, 5, 32), 0, stored=stored)
    attention = Node(Tensor("SOFT_MAX", "f32", given.shape), given.shape, 0, (given,), index=0)
    assert Tokens(table, audio).of(Graph(0, [given, attention])) == [7, 3, AUDIO, AUDIO, 9]
    assert Tokens(table, audio).of(Graph(0, [given])) is None


def test_a_prompt_with_too_many_audio_rows_says_so():
    expected = [5, 5, AUDIO, AUDIO, AUDIO, 6]
    assert with_audio([5, 5, 0, 0, 0, 6], expected) == expected
    told = difference(with_audio([5, 5, 0, 0, 0, 0, 6], expected), expected)
    assert "[4 rows of audio, 6]" in told and "[3 rows of audio, 6]" in told


def test_an_engine_with_no_decoder_names_one_that_has():
    assert parity("run", "--arch", "whisper", "--decoder").refused("native", "transcribe-cpp")
    assert parity("run", "--arch", "sensevoice", "--engine", "transcribe-cpp", "--decoder").refused(
        "has none"
    )


@pytest.mark.slow
@needs("llama-mtmd-cli")
def test_llama_cpps_decoder_passes_on_upstreams_prompt(judged):
    outcome = judged("--arch", "qwen3-asr", "--model", "seeded", engine="llama-cpp")
    assert outcome.case["verdict"] == "pass" and outcome.rows["dec_block_0_out"]["status"] == "pass"


@pytest.mark.slow
def test_whisper_tiny_passes_at_f32_and_its_f16_sums_are_named(judged, gguf_of):
    assert judged("--file", gguf_of("whisper", "f32", TINY)).status == 0
    half = judged("--file", gguf_of("whisper", "f16", TINY))
    assert half.status == 0 and "with sums kept in f16" in half.case["facts"]["kernels"]


@pytest.mark.slow
@needs("whisper-cli")
def test_whisper_cpp_passes_and_a_beam_search_says_what_it_hides(checkpoint, speech, tmp_path):
    file, clip = tmp_path / "tiny.bin", wav(tmp_path / "long.wav", speech, 3)
    convert("whisper", checkpoint("whisper", TINY), file, format="whisper-cpp", type="q8_0")
    flags = ("--file", file, "--model", TINY, "--audio", clip, "--allow", "gelu-table")
    greedy = reported("run", *QUICK, *flags, "--engine", "whisper-cpp", "--no-flash")
    beams = reported("run", *QUICK, *flags, "--capture", "whisper-cli -m {file} -f {audio} -t 1 -bs 3 -nfa")
    assert [each.report["cases"][-1]["verdict"] for each in (greedy, beams)] == ["pass", "inconclusive"]
    assert "cache of keys" in beams.out and "cache of keys" not in greedy.out
