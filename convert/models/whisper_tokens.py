"""Whisper's vocabulary and generation settings, rebuilt from the stock ones where files are missing."""

import functools
import importlib.util
import itertools
import sys
from pathlib import Path
from typing import Any

from convert.checkpoint.settings import Settings
from convert.errors import ConvertError
from convert.models import bpe, known
from convert.spec import Plan

END, START, NO_TIMESTAMPS = "<|endoftext|>", "<|startoftranscript|>", "<|notimestamps|>"
CONTROLS = ("<|translate|>", "<|transcribe|>", "<|startoflm|>", "<|startofprev|>", "<|nospeech|>")
TIMESTAMPS = tuple(f"<|{step * 0.02:.2f}|>" for step in range(1501))
ENGLISH_ROWS, STOCK_ROWS = 51864, (51864, 51865, 51866)
_INSTALL = "or install the stock tokenizer: pip install openai-whisper"


def describe(plan: Plan) -> None:
    checkpoint = plan.checkpoint
    rows = plan.shape(plan.naming.embedding, 2)[0]
    stock = plan.naming.name == "openai" and rows in STOCK_ROWS and not checkpoint.base
    vocabulary = None if stock else bpe.read_vocabulary(checkpoint)  # a lone .pt's neighbours are not its own
    if vocabulary is None or (vocabulary.find(START) is None and rows in STOCK_ROWS):
        vocabulary = _stock_vocabulary(plan, rows, vocabulary)
    end, start, translate = (vocabulary.id(token) for token in (END, START, CONTROLS[0]))
    if not stock:
        _require_the_models_own(plan, vocabulary, rows)
    for index, token in enumerate(TIMESTAMPS, vocabulary.id(NO_TIMESTAMPS) + 1):
        if index < rows and index not in vocabulary.tokens:  # older tokenizers leave them unnamed
            vocabulary.add(index, token, special=False)
    vocabulary.write(plan, rows, "gpt2")
    plan.put("tokenizer.ggml", bos_token_id=end, eos_token_id=end, padding_token_id=end, add_bos_token=False)

    generation = Settings.of(checkpoint, "generation_config.json")
    if stock or not generation.values:
        generation = Settings.of(checkpoint)
        checkpoint.note("no generation config: the prompt's token ids are the tokenizer's")
    else:
        generation.account(known.WHISPER_SEARCH)
    forced = generation.values.get("forced_decoder_ids")
    pairs = [pair for pair in forced if isinstance(pair, list)] if isinstance(forced, list) else []
    if chosen := [pair[-1] for pair in pairs if pair and pair[-1] in range(start + 1, translate + 1)]:
        tokens = " ".join(vocabulary.tokens.get(index, str(index)) for index in chosen)
        checkpoint.note(
            f"forced_decoder_ids asks for {tokens}, which the converted file does not hold; tell the runtime"
        )
    multilingual = generation.values.get("is_multilingual")
    multilingual = multilingual if isinstance(multilingual, bool) else end != 50256
    listed = generation.values.get("lang_to_id")
    named = [vocabulary.tokens.get(index, "") for index in range(start + 1, translate)]
    extra = [token for token in listed if vocabulary.find(token)] if isinstance(listed, dict) else []
    codes = [token[2:-2] for token in dict.fromkeys(named + extra) if token]
    plan.put("general", languages=codes if multilingual else ["en"])
    plan.put("stt.capability", lang_detect=multilingual, translate=multilingual, timestamps=True)
    if multilingual:
        plan.put("stt.translation", target_languages=["en"])
    plan.put("stt.whisper", decoder_start_token_id=start, sot_token_id=start)
    plan.put("stt.whisper", no_timestamps_token_id=vocabulary.id(NO_TIMESTAMPS))
    plan.put("stt.whisper", prev_sot_token_id=vocabulary.id("<|startofprev|>"))
    tasks = {"transcribe_token_id": vocabulary.id("<|transcribe|>"), "translate_token_id": translate}
    plan.put("stt.whisper", **tasks)
    if not multilingual:
        plan.optional.update(f"stt.whisper.{key}" for key in tasks)

    suppress, begin = (generation.ids(key, rows) for key in ("suppress_tokens", "begin_suppress_tokens"))
    if generation.file == "config":
        begin = [vocabulary.id("Ġ"), end] if begin is None else begin
        if suppress is None and rows in STOCK_ROWS and (tokenizer := _stock_tokenizer(rows)):
            suppress = sorted(
                {*tokenizer.non_speech_tokens, start, *range(translate, translate + len(CONTROLS))}
            )
        elif suppress is None:
            checkpoint.note("no list of suppressed tokens was found, so none is written; --base supplies one")
    plan.put("stt.whisper", suppress_tokens=suppress or [], begin_suppress_tokens=begin or [])
    plan.unordered |= {
        "general.languages",
        "stt.whisper.suppress_tokens",
        "stt.whisper.begin_suppress_tokens",
    }
    plan.synonyms.append({"<|nospeech|>", "<|nocaptions|>"})


def _require_the_models_own(plan: Plan, vocabulary: bpe.Vocabulary, rows: int) -> None:
    """large-v3 has one more language, which moves every later id. Its files are often mixed with older ones."""
    generation, fix = Settings.of(plan.checkpoint, "generation_config.json"), "Use the model's own tokenizer."
    single = {"decoder_start_token_id": START, "no_timestamps_token_id": NO_TIMESTAMPS}
    single |= {"prev_sot_token_id": "<|startofprev|>", "eos_token_id": END}
    stated = [(generation, key, token) for key, token in single.items()]
    for name, spelling in (("task_to_id", "<|{}|>"), ("lang_to_id", "{}")):
        if isinstance(generation.values.get(name), dict):
            stated += [
                (generation.section(name), key, spelling.format(key)) for key in generation.values[name]
            ]
    ids = {token: index for index, token in vocabulary.tokens.items()}
    for section, key, token in stated:
        if type(index := section.values.get(key)) is int and ids.get(token, index) != index:
            raise section.refuse(key, f"the tokenizer has {token} at {ids[token]}. {fix}")
    needed = vocabulary.id(NO_TIMESTAMPS) + 1 + len(TIMESTAMPS)
    large_v3 = rows == STOCK_ROWS[-1] and plan.metadata["stt.frontend.num_mels"] == 128
    if needed in STOCK_ROWS and rows in STOCK_ROWS and (needed > rows or (large_v3 and needed < rows)):
        raise ConvertError(
            f"{vocabulary.origin} is the tokenizer of a Whisper with {needed} tokens, and this one has {rows}, so "
            f"its task ids are others. {fix}"
        )


@functools.cache
def _stock_tokenizer(rows: int) -> Any:
    """openai-whisper's tokenizer, if installed. Its module is loaded alone, as the package imports torch."""
    package = importlib.util.find_spec("whisper")
    path = Path(package.origin).with_name("tokenizer.py") if package and package.origin else None
    there = path and path.is_file()
    spec = importlib.util.spec_from_file_location("_whisper_tokenizer", path) if there else None
    if spec is None or spec.loader is None:
        return None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.get_tokenizer(rows > ENGLISH_ROWS, num_languages=100 if rows == STOCK_ROWS[-1] else 99)


def _stock_vocabulary(plan: Plan, rows: int, partial: bpe.Vocabulary | None) -> bpe.Vocabulary:
    """The stock vocabulary of this size; or `partial`, which has no special tokens, with the stock ones."""
    label = plan.checkpoint.label
    if rows not in STOCK_ROWS:
        raise ConvertError(
            f"{label} has no tokenizer, and no stock one has its {rows} tokens. {bpe.BASE_FIX}"
        )
    tokenizer = _stock_tokenizer(rows)
    if tokenizer is None:
        raise ConvertError(f"{label} has no whole tokenizer. {bpe.BASE_FIX[:-1]}, {_INSTALL}")
    vocabulary = partial
    if vocabulary is None:
        pieces = [tokenizer.encoding.decode_single_token_bytes(index) for index in range(tokenizer.eot)]
        spelled = [piece.decode("latin-1").translate(bpe.BYTE_ALPHABET) for piece in pieces]
        ranks = {token: rank for rank, token in enumerate(spelled)}
        merges = [_last_merge(token, ranks) for token in spelled if len(token) > 1]
        vocabulary = bpe.Vocabulary("the stock tokenizer", dict(enumerate(spelled)), merges)
    for token, index in sorted(tokenizer.special_tokens.items(), key=lambda item: item[1]):
        vocabulary.add(index, token, special=index < tokenizer.timestamp_begin)
    missing = "special tokens" if partial else "tokenizer"
    plan.checkpoint.note(f"no {missing}: using the stock one for a vocabulary of {rows}")
    return vocabulary


def _last_merge(token: str, ranks: dict[str, int]) -> str:
    """The two parts that are left when BPE has run on a token's own bytes as far as it can before joining them."""
    parts = list(token)
    while len(parts) > 2:
        pairs = [ranks.get(left + right, len(ranks)) for left, right in itertools.pairwise(parts)]
        at = pairs.index(min(pairs))
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return " ".join(parts)
