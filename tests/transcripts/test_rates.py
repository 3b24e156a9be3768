import jiwer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from parity.transcripts import rates
from parity.transcripts.normalising import normaliser
from parity.transcripts.pieces import cut
from parity.transcripts.rates import Alignment


def aligned(expected, actual):
    return Alignment.of(rates.words(expected), rates.words(actual))


@pytest.mark.parametrize(
    ("expected", "actual", "errors", "total"),
    [
        ("a b c d", "a x c d e", 2, 4),
        ("a b", "", 2, 2),
        ("", "a b", 2, 0),
        ("", "", 0, 0),
        ("開放時間 ok", "開 放 时間ok", 1, 5),
        ("조금만 생각을 하면서", "조금만생각을 하며", 2, 9),
    ],
)
def test_errors_are_counted_by_word_and_by_character_where_there_are_no_spaces(
    expected, actual, errors, total
):
    found = rates.rate([aligned(expected, actual)])
    assert (found.errors, found.total) == (errors, total) and found.low <= found.value < found.high


@given(*[st.lists(st.sampled_from("abc"), max_size=12)] * 2)
def test_the_changes_turn_one_text_into_the_other(expected, actual):
    words = list(expected)
    for change in reversed(Alignment.of(expected, actual).changes):
        words[change.start : change.start + len(change.expected)] = change.actual
    assert words == actual


PAIRS = {
    "de": ("der frühzug verließ den bahnhof", "der fruhzug verließ bahnhof heute"),
    "ru": ("поезд ушёл в семь", "поезд ушел семь"),
    "el": ("το τρένο έφυγε νωρίς", "το τρενο έφυγε"),
    "he": ("הרכבת יצאה בשבע", "הרכבת יצא בשבע בבוקר"),
    "ar": ("كَتَبَ الولد الدرس", "كُتُب الولد الدرس"),
    "hi": ("लड़का खाना खाता है", "लड़की खून खोती हो"),
    "ta": ("அவன் பள்ளி சென்றான்", "அவள் பள்ளி சென்றேன்"),
    "th": ("น้ำมาใกล้", "น้ำม้าไกล"),
    "ja": ("電車は七時に出た", "電車が七時に出ました"),
    "zh": ("火车七点出发", "货车七点发"),
    "ko": ("기차는일곱시에떠났다", "기차가일곱시에떠난다"),
}


@pytest.mark.parametrize("language", PAIRS)
def test_the_rates_are_jiwers_on_plain_text(language):
    plain = PAIRS[language]
    texts = list(map(normaliser("default", language, plain), plain))
    by_characters = jiwer.cer(*(each.replace(" ", "") for each in plain))
    assert rates.rate([Alignment.of(*map(rates.characters, texts))]).value == by_characters > 0
    assert rates.rate([aligned(*texts)]).value == (jiwer.wer(*plain) if " " in plain[0] else by_characters)


@pytest.mark.parametrize(
    ("name", "language", "one", "other", "errors"),
    [
        ("default", "tr", "İstanbul'da IŞIK", "istanbul\u2019da \u0131ş\u0131k", 0),
        ("default", "tr", "s\u0131k", "sik", 1),
        ("default", "en", "The colour, Mr. Lee!", "the color mister lee", 0),
        ("default", "en", "Yes.", "Yes. (And that is invented.)", 4),
        ("default", "en", "मेरा दिल", "मीरा दाल", 2),
        ("default", "fr", "cafe\u0301", "café", 0),
        ("whisper", "en", "Yes.", "Yes. [music]", 0),
        ("none", "en", "Yes, Lee.", "yes, Lee", 2),
    ],
)
def test_what_each_normaliser_keeps(name, language, one, other, errors):
    assert aligned(*map(normaliser(name, language, [one]), (one, other))).errors == errors


def noisy(random, chance, clips=12):
    """Clips of 40 words, some much harder than others."""
    words = [f"w{n}" for n in range(40)]
    chances = chance * random.gamma(2, 0.5, clips)
    return [Alignment.of(words, [w if random.random() > each else "x" for w in words]) for each in chances]


def test_the_interval_holds_the_true_rate_and_equal_files_are_seldom_told_apart():
    random = np.random.default_rng(0)
    pairs = [(noisy(random, 0.05), noisy(random, 0.05)) for _ in range(400)]
    assert np.mean([(found := rates.rate(first)).low <= 0.05 <= found.high for first, _ in pairs]) > 0.92
    assert (
        np.mean([abs(apart) > margin for apart, margin in (rates.difference(*pair) for pair in pairs)]) < 0.07
    )


def test_enough_audio_tells_a_worse_file_and_one_word_does_not():
    random = np.random.default_rng(1)
    apart, margin = rates.difference(noisy(random, 0.02, 100), noisy(random, 0.05, 100))
    assert apart > margin
    apart, margin = rates.difference([aligned("a b c", "a b c")], [aligned("a b c", "a b x")])
    assert 0 < apart < margin


def test_a_loop_is_a_long_repeat():
    assert rates.loop_in("so I said " + "thank you, " * 6) == "thank you,"
    assert rates.loop_in("学" * 40) == "学"
    assert rates.loop_in("no no no no, it is very very good") is None


@pytest.mark.parametrize("seconds", [1, 30, 30.001, 61, 200])
def test_long_audio_is_cut_in_its_pauses_and_loses_nothing(seconds):
    samples = np.random.default_rng(0).uniform(0.1, 1, int(seconds * 16000)).astype(np.float32)
    samples[np.arange(len(samples)) % 64000 < 4000] = 0
    pieces = cut(samples)
    assert np.array_equal(np.concatenate(pieces), samples) and max(map(len, pieces)) <= 480000
    assert all(piece[0] == 0 and len(piece) >= 80000 for piece in pieces[1:])
