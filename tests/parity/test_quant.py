import json

import numpy as np
import pytest
from command_line import parity, reported, seeded, wav

from convert.formats.gguf_reader import GgufFile
from convert.formats.recipe import Recipe
from dumps.architectures import ARCHITECTURES
from dumps.decoders.speech import DecodeOptions
from parity.cache import Cache
from parity.engines.ggml import Native
from parity.studies.quant.report import as_text
from parity.studies.quant.search import Choice, Found, frontier, ladder
from parity.studies.quant.study import Request, Study, _aim
from parity.studies.quant.trials import Point, Trials
from parity.subjects.reference import Reference
from parity.transcripts.result import Recording, Text, Transcript, TranscriptSet
from parity.transcripts.upstream import UpstreamTexts


def test_the_ladder_spends_each_byte_where_it_removes_the_most_harm():
    options = {
        "sensitive": [Choice("small", 1, 100), Choice("wasteful", 3, 90), Choice("large", 2, 1)],
        "robust": [Choice("small", 1, 2), Choice("large", 2, 1)],
    }
    assert [tuple(rung.values()) for rung in ladder(options)[:3]] == [
        ("small", "small"),
        ("large", "small"),
        ("large", "large"),
    ]


@pytest.mark.slow
def test_quant_measures_types_and_writes_a_recipe_that_converts_and_passes(tmp_path, speech):
    recipe, plot, out = tmp_path / "recipe.json", tmp_path / "curve.svg", tmp_path / "mixed.gguf"
    flags = ("--types", "f16", "q8_0", "q4_0", "--max-error", 0.05, "--recipe", recipe, "--plot", plot)
    outcome = reported("quant", "--arch", "sensevoice", "--model", "seeded", *flags)
    assert outcome.status == 0, outcome.out
    f16, q8, q4 = outcome.report["types"]
    assert (
        f16["error"] < q8["error"] < q4["error"] and f16["file_bytes"] > q8["file_bytes"] > q4["file_bytes"]
    )
    assert 1 >= f16["agreement"] > q4["agreement"]
    damage = list(outcome.report["kl_damage"].values())
    assert damage == sorted(damage, reverse=True) and damage[0] > damage[-1] > 0
    chosen = outcome.report["search"]["chosen"]
    assert chosen["error"] != chosen["check_error"] <= 0.05 and chosen["encoder_bytes"] < q8["encoder_bytes"]
    assert "<svg" in plot.read_text() and "seeded" in outcome.out

    assert parity("convert", "sensevoice", "seeded", out, "--recipe", recipe).status == 0
    assert out.stat().st_size == chosen["file_bytes"]
    assert all(
        GgufFile(out).tensors[name].type == kept
        for name, kept in json.loads(recipe.read_text())["keep"].items()
    )
    assert seeded("sensevoice", "--gguf", out).status == 0


@pytest.mark.slow
def test_quant_writes_no_recipe_that_fails_on_unseen_audio(tmp_path, speech, monkeypatch):
    monkeypatch.setattr("parity.studies.quant.search.MARGIN", 1000)
    flags = ("--types", "q8_0", "--max-error", 1e-3, "--recipe", tmp_path / "r.json")
    outcome = parity("quant", "--arch", "qwen3-asr", "--model", "seeded", *flags)
    assert outcome.status == 1 and "does NOT hold" in outcome.out
    assert not (tmp_path / "r.json").exists()


def test_quant_refuses_to_check_on_the_audio_that_it_searched(tmp_path, speech):
    first, second = (wav(tmp_path / name, speech) for name in ("a.wav", "b.wav"))
    flags = ("--audio", first, "--check-audio", second, "--max-error", 0.1, "--recipe", tmp_path / "r.json")
    assert parity("quant", "--arch", "qwen3-asr", "--model", "seeded", *flags).refused("different recording")


def test_one_huge_matrix_leaves_no_gap_among_the_recipes():
    options = {
        "embedding": [Choice("small", 100, 10), Choice("large", 200, 0)],
        "other": [Choice("small", 1, 0.05), Choice("large", 2, 0)],
    }
    assert [size for size, _, _ in frontier(options)] == [101, 102, 201, 202]


@pytest.mark.slow
def test_gradients_predict_what_real_files_lose(speech, tmp_path):
    with Cache() as store:
        upstream = UpstreamTexts(Reference(ARCHITECTURES["qwen3-asr"], "seeded"), DecodeOptions(), store)
        trials = Trials(upstream, Native(threads=1), tmp_path, [speech[:48000], speech[48000:96000]], [])
        costs = trials.costs()
    exact = trials.measure("f32", Recipe("qwen3-asr", "f32"))
    assert exact.kl < 1e-9 and exact.unchanged == 1
    for part in ("enc.", "dec."):
        names = [name for name in costs if name.startswith(part)]
        found = trials.measure(part, Recipe("qwen3-asr", "f32", dict.fromkeys(names, "q5_0")))
        assert 0.4 < found.kl / np.sum([costs[name]["q5_0"] for name in names]) < 2.5, part


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["whisper", "funasr-nano"])
def test_kl_is_nothing_at_f32_and_counts_every_kind_of_matrix(arch, speech, tmp_path):
    with Cache() as store:
        upstream = UpstreamTexts(Reference(ARCHITECTURES[arch], "seeded"), DecodeOptions(), store)
        trials = Trials(upstream, Native(threads=1), tmp_path, [speech[:16000]], [])
        assert set(trials.costs()) == {each.name for each in trials.tensors if each.kind == "matrix"}
    assert trials.measure("f32", Recipe(arch, "f32")).kl < 1e-9
    for pattern in ("dec.token_embd.*", "dec.*.1.*"):
        assert trials.measure(pattern, Recipe(arch, "f32", {pattern: "q4_0"})).kl > 1e-6, pattern


def study_of(check_kl=0.1, limit=0.2, words="a b", crash=None, **asked):
    """A search whose recipe is 10 bytes, beside a q5_0 of 9."""
    clip = Recording("a.wav", 1, "en", Text(words, words), None)
    spoken = TranscriptSet("recipe", transcripts=[Transcript(clip, clip.upstream, crash)])
    point = Point("recipe", 10, 5, 1, 0, 0, 1, check_error=0.1, check_kl=check_kl, spoken=spoken)
    request = Request([], [], [], {}, **{"measure": "kl", "limit": "q5_0"} | asked)
    uniform = Point("q5_0", 9, 5, 1, 0, 0, 1, check_error=limit, check_kl=limit)
    return Study(request, uniform=[uniform], found=Found([], Recipe("whisper", "q8_0"), point))


def test_a_limit_that_holds_nothing_is_no_pass():
    assert study_of(max_wer=0).holds
    assert "no word" in study_of(max_wer=0.5, words="").objection
    assert "NaN" in study_of(check_kl=np.inf, limit=np.inf).objection


def test_a_crash_in_the_runtime_counts_unless_only_the_encoder_was_asked_about():
    assert "was killed" in study_of(crash="was killed").objection
    assert "was killed" in study_of(crash="was killed", measure="error", max_wer=1).objection
    assert study_of(crash="was killed", measure="error").holds


@pytest.mark.parametrize(
    ("limit", "calibrate", "aim"),
    [("q5_0", False, 0.1), (0.4, False, 0.2), ("q5_0", True, 0.05), (0.4, True, 0.1)],
)
def test_a_search_aims_as_much_lower_as_its_own_audio_is_easier(limit, calibrate, aim):
    uniform = [
        Point(name, 9, 5, 1, 0, seen, 1, check_kl=unseen)
        for name, seen, unseen in [("f16", 1e-9, 1e-3), ("q5_0", 0.1, 0.2), ("q5_0 calibrated", 0.02, 0.08)]
    ]
    request = Request([], [], [], {}, measure="kl", limit=limit, calibrate=calibrate)
    assert _aim(Study(request, uniform=uniform)) == pytest.approx(aim)


def test_a_recipe_that_gains_nothing_says_so():
    assert "q5_0 throughout meets that limit too" in as_text(study_of())


def test_a_search_by_kl_mixes_the_decoder_too_and_beats_the_uniform_type(tmp_path):
    recipe, out = tmp_path / "recipe.json", tmp_path / "mixed.gguf"
    flags = ("--max-kl", "q5_0", "--threads", 1, "--recipe", recipe, "--plot", tmp_path / "p.png")
    outcome = reported("quant", "--arch", "qwen3-asr", "--model", "seeded", *flags)
    (uniform,), chosen = outcome.report["types"], outcome.report["search"]["chosen"]
    assert (
        outcome.status == 0
        and chosen["check_kl"] <= uniform["check_kl"] == outcome.report["search"]["max_kl"]
    )
    assert chosen["file_bytes"] < uniform["file_bytes"] and chosen["wer"] < chosen["wer_interval"][1]
    assert "no larger" not in outcome.out
    keep = json.loads(recipe.read_text())["keep"]
    assert len({kept for name, kept in keep.items() if name.startswith("dec.")}) > 1
    assert all(kept == keep[name.replace(".up.", ".gate.")] for name, kept in keep.items())
    assert parity("convert", "qwen3-asr", "seeded", out, "--recipe", recipe).status == 0
    assert out.stat().st_size == chosen["file_bytes"]


@pytest.mark.slow
def test_a_recipe_whose_transcripts_are_too_wrong_does_not_hold(tmp_path):
    flags = (
        "--max-kl",
        1,
        "--max-wer",
        0,
        "--types",
        "q4_0",
        "--threads",
        1,
        "--recipe",
        tmp_path / "r.json",
    )
    outcome = parity("quant", "--arch", "sensevoice", "--model", "seeded", *flags)
    assert (
        outcome.status == 1
        and "word error rate is over" in outcome.out
        and not (tmp_path / "r.json").exists()
    )


@pytest.mark.parametrize(
    "flags",
    [
        ("--max-kl", "small"),
        ("--max-kl", -1),
        ("--max-kl", 1, "--max-error", 1),
        ("--max-kl", 1, "--type", "f16"),
    ],
)
def test_a_limit_that_makes_no_sense_is_refused(flags):
    assert parity("quant", "--arch", "whisper", "--model", "seeded", *flags).refused("--max-kl")
