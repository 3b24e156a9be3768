"""Runtimes that say what a test tells them to, against given texts of upstream's."""

import json
import os
import sys

import numpy as np
import pytest
from browser import asked_of

from convert.formats import registry
from dumps.architectures import whisper
from dumps.decoders.speech import DecodedText, DecodeOptions
from parity.cache import Cache
from parity.engines.base import THREADS, Transcriber
from parity.engines.presets import WhisperCpp
from parity.inputs.clip import Clip
from parity.subjects.file import ModelFile
from parity.subjects.reference import Reference
from parity.transcripts import page, report
from parity.transcripts.decision import decide
from parity.transcripts.result import Outcome
from parity.transcripts.study import TranscriptStudy
from parity.transcripts.upstream import Piece

WORDS = [a + b + "o" for a in "bdfgklpt" for b in ("al", "er", "im", "ol", "ur")]
SENTENCE = " ".join(WORDS)


class Scripted(Transcriber):
    name, flags = "scripted", (THREADS,)

    def __init__(self, texts, most=None):
        super().__init__()
        self.texts, self.most_tokens = texts, lambda: most

    def transcribe(self, samples, asked):
        text = self.texts[len(samples) - 1000]
        return text if isinstance(text, DecodedText) else DecodedText(text)


def study_of(*texts, true=None):
    study = TranscriptStudy(Reference(whisper.ARCHITECTURE, "seeded"), DecodeOptions())
    for number, text in enumerate(texts):
        said = text if isinstance(text, DecodedText) else DecodedText(text, language="de")
        clip = Clip(f"{number}.wav", np.zeros(1000 + number, np.float32))
        study.add(clip, [Piece(len(clip.source), DecodeOptions(), said)], true)
    return study


@pytest.fixture
def judged(gguf_of):
    def run(study, max_wer=None, most=None, **texts):
        files = (ModelFile(registry.FORMATS[0], gguf_of("whisper", type), type) for type in texts)
        found = [study.run(file, Scripted(texts[file.label], most)) for file in files]
        return Outcome({}, [], study.upstream, found, {}, max_wer)

    return run


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (SENTENCE + "!" * 400, "loops on '!'"),
        (SENTENCE + "\ufffd", "broken UTF-8"),
        (SENTENCE.replace(" ", "! "), "39 stray marks"),
        ("...", "empty output"),
    ],
)
def test_a_breakdown_fails_any_limit_unless_upstream_has_it_too(judged, text, words):
    assert words in judged(study_of(SENTENCE), 1, f16=[text]).failures[0]
    assert judged(study_of(text, SENTENCE), 0, f16=[text, SENTENCE]).verdict == "pass"


def test_case_and_punctuation_count_as_written(judged):
    (file,) = judged(study_of("Ja, gut."), f16=["ja gut."]).files
    assert (file.wer().errors, file.raw_cer().errors) == (0, 2)


@pytest.mark.parametrize(("share", "excused"), [(0.5, True), (0.25, False), (0.8, False)])
def test_a_text_is_cut_only_where_the_runtimes_tokens_end(judged, share, excused):
    study = study_of(DecodedText(SENTENCE, tokens=400))
    outcome = judged(study, 0, most=200, f16=[SENTENCE[: int(share * len(SENTENCE)) - 2]])
    assert (outcome.verdict == "pass", "ran out of tokens" in report.ending(outcome)[0]) == (excused, excused)


def test_an_error_before_the_last_token_still_counts(judged):
    text = DecodedText(SENTENCE[:100].replace(WORDS[3], "falsch") + "\ufffd", finished=False)
    (clip,) = judged(study_of(SENTENCE), f16=[text]).files[0].transcripts
    assert clip.scores["upstream"].words.errors == 1 and not clip.breakdown


def test_one_bad_language_is_not_hidden_by_the_others(judged):
    upstream = [SENTENCE] * 9 + [DecodedText("開放時間是早上九點至下午五點", language="zh")]
    outcome = judged(study_of(*upstream), 0.02, f16=[SENTENCE] * 9 + ["开放时间是早上九点至下午五点"])
    assert outcome.files[0].wer().value < 0.02 and "in zh" in outcome.failures[0]
    assert "all its 5 errors against upstream are only traditional" in report.as_text(outcome)
    assert json.loads(report.as_json(outcome))["files"][0]["languages"]["zh"]["wer"] == 5 / 14


def test_a_wrongly_detected_language_is_named(judged):
    outcome = judged(study_of(SENTENCE), f16=[DecodedText(SENTENCE, language="nl")])
    assert report.troubles(outcome) == ["f16, 0.wav: detects the language nl, where upstream detects de"]


def test_errors_that_pieces_do_not_have_are_the_runtimes(gguf_of):
    class InPieces:
        def pieces(self, clip):
            return [Piece(250_000, DecodeOptions(), DecodedText(text)) for text in ("eins zwei", "drei vier")]

        def forget(self):
            pass

    class FirstWindowOnly(Scripted):
        def transcribe(self, samples, asked):
            return DecodedText("drei vier" if samples[0] else "eins zwo")

    study, clip = study_of(), Clip("long", np.arange(500_000, dtype=np.float32))
    study.add(clip, [Piece(500_000, DecodeOptions(), DecodedText("eins zwei drei vier", language="de"))])
    file = study.run(
        ModelFile(registry.FORMATS[0], gguf_of("whisper")), FirstWindowOnly([]), None, InPieces()
    )
    assert report.long_audio(file) == {"clips": 1, "of_the_file": 1, "of_the_runtime": 2}


def wrong_in(count, clips):
    return [SENTENCE.replace(WORDS[5], "falsch")] * count + [SENTENCE] * (clips - count)


def test_the_decision_is_the_smallest_file_within_the_margin(judged):
    files = {
        "f16": wrong_in(0, 30),
        "q8_0": wrong_in(1, 30),
        "q5_0": wrong_in(9, 30),
        "q4_0": wrong_in(30, 30),
    }
    outcome = judged(study_of(*[SENTENCE] * 30), **files)
    decision = decide(outcome)
    assert (decision.ship.file.name, decision.open.file.name) == ("q8_0", "q5_0")
    assert report.as_text(outcome).startswith("Ship q8_0 (")

    more = round(30 * decision.open.more_audio(0.01) / 10 + 1) * 10
    assert decide(judged(study_of(*[SENTENCE] * more), q5_0=wrong_in(more * 3 // 10, more))).ship
    assert "Too little audio" in decide(judged(study_of(SENTENCE), f16=[SENTENCE])).lines()[0]
    assert "Ship none" in decide(judged(study_of(*[SENTENCE] * 30), q4_0=files["q4_0"])).lines()[0]
    assert not decide(judged(study_of(*[SENTENCE] * 30), f16=[SENTENCE + "!" * 99] * 30)).ship


def test_the_page_leads_with_the_decision_draws_each_file_and_plays_the_worst_clip(judged, tmp_path, speech):
    outcome = judged(study_of(*[SENTENCE] * 20), f16=wrong_in(0, 20), q4_0=[*wrong_in(1, 19), "<b>"])
    script = """const [audio] = all("audio");
        return [texts(".decision")[0], all("circle").length, all("audio").length, all("b").length,
                page.documentElement.scrollWidth <= frames[0].innerWidth, Math.round(audio.duration)];"""
    lead, *rest = asked_of(page.render(outcome, lambda name: speech), script, tmp_path, 1200)
    assert lead.startswith("Ship f16") and rest == [2, 2, 0, True, 10]


# It takes many clips at one start, as whisper-cli does, and ends at the first that is listed in fails.txt.
CLI = """
import json, os, sys, wave
words = sys.argv[1:]
def values(flag): return [words[n + 1] for n, each in enumerate(words) if each == flag]
open("starts.txt", "a").write(".")
for clip, out in zip(values("-f"), values("-of")):
    number = str(wave.open(clip).getnframes() - 1000)
    if number in open("fails.txt").read().split():
        sys.exit("out of order")
    open("heard.txt", "a").write(number)
    print("Text", number)
    json.dump({"result": {"language": "de"}, "transcription": [{"text": " Text " + number}]}, open(out + ".json", "w"))
"""


@pytest.fixture
def whisper_cli(tmp_path, monkeypatch, whisper_cpp_file):
    (tmp_path / "whisper-cli").write_text(f"#!{sys.executable} -S{CLI}")
    (tmp_path / "whisper-cli").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("GGML_PARITY_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)

    def run(fails=""):
        for name, content in {"fails.txt": fails, "starts.txt": "", "heard.txt": ""}.items():
            (tmp_path / name).write_text(content)
        file = ModelFile(registry.named("whisper-cpp"), whisper_cpp_file())
        with Cache() as store:
            found = study_of(*(f"Text {n}" for n in range(5))).run(file, WhisperCpp(threads=4096), store)
        return found, len((tmp_path / "starts.txt").read_text()), (tmp_path / "heard.txt").read_text()

    return run


def test_one_start_serves_all_clips_and_a_crash_costs_one(whisper_cli):
    found, starts, _ = whisper_cli()
    assert (found.wer().errors, starts) == (0, 1)
    found, starts, _ = whisper_cli(fails="2")  # a script's texts are not kept after a whole run
    assert [bool(each.crash) for each in found.transcripts] == [False, False, True, False, False]
    assert (found.wer().errors, starts) == (2, 3)


def test_an_interrupted_run_loses_nothing(whisper_cli, monkeypatch):
    def two_and_no_more(*arguments, real=WhisperCpp.transcribe_each):
        texts = real(*arguments)
        yield from (next(texts), next(texts))
        raise InterruptedError

    with monkeypatch.context() as patched, pytest.raises(InterruptedError):
        patched.setattr(WhisperCpp, "transcribe_each", two_and_no_more)
        whisper_cli()
    found, _, heard = whisper_cli()
    assert (found.wer().errors, heard) == (0, "210")


def test_a_real_runtimes_texts_are_kept_until_its_code_changes(whisper_cli, monkeypatch, tmp_path):
    (library := tmp_path / "libwhisper.so").write_text("one")
    monkeypatch.setattr(WhisperCpp, "made_of", lambda self: [library])
    assert [whisper_cli()[1] for _ in range(2)] == [1, 0]
    library.write_text("other")
    assert whisper_cli()[1] == 1
