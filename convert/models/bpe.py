"""Byte-level BPE vocabularies, from whichever files a checkpoint has."""

import contextlib
from dataclasses import dataclass, field
from typing import Any

from convert.checkpoint import Checkpoint, bounds
from convert.checkpoint.side_files import SideFiles, read_text
from convert.errors import ConvertError
from convert.spec import Plan

NORMAL, CONTROL, USER_DEFINED = 1, 3, 4  # tokenizer.ggml.token_type
BASE_FIX = (
    "Put the tokenizer's files beside the weights, or name the model that it was tuned from with --base."
)

# GPT-2 spells each byte as a printable character: itself if it is one, else the next free one from U+0100.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
BYTE_ALPHABET = [chr(256 + _UNPRINTABLE.index(byte) if byte in _UNPRINTABLE else byte) for byte in range(256)]


@dataclass
class Vocabulary:
    origin: str  # for messages
    tokens: dict[int, str]
    merges: list[str]  # "left right"
    added: dict[int, bool] = field(default_factory=dict)  # id -> whether it is flagged special
    config: dict[str, Any] = field(default_factory=dict)  # tokenizer_config.json
    appended: list[str] | None = None  # what tokenizer.json puts after every text
    prepended: list[str] = field(default_factory=list)  # and before it
    rewrites: list[str] = field(default_factory=list)  # its steps that change a text before it is split

    def add(self, index: int, token: str, *, special: bool) -> None:
        self.tokens[index] = token
        self.added[index] = special

    def find(self, token: object) -> int | None:
        """The id of a token, given as text or as tokenizer_config.json's {"content": text}."""
        text = token.get("content") if isinstance(token, dict) else token
        return next((index for index, known in reversed(self.tokens.items()) if known == text), None)

    def id(self, token: str) -> int:
        index = self.find(token)
        if index is None:
            raise ConvertError(f"{self.origin} lacks the token {token}, which this model needs. {BASE_FIX}")
        return index

    def write(self, plan: Plan, rows: int, pre: str) -> None:
        """Add one token for each of the embedding's `rows` to the plan."""
        if rows > bounds.TOKENS:
            raise ConvertError(
                f"{plan.checkpoint.label} has {rows:,} tokens; the limit is {bounds.TOKENS:,}."
            )
        if (last := max(self.tokens)) >= rows:
            raise ConvertError(
                f"{self.origin} has ids up to {last}, but the embedding has {rows} rows. "
                "Use the tokenizer that the model was trained with, or resize the embedding."
            )
        tokens = [self.tokens.get(i, f"<|unused_{i}|>") for i in range(rows)]
        types = [CONTROL if self.added.get(i) else NORMAL for i in range(rows)]
        plan.put("tokenizer.ggml", model="gpt2", pre=pre, tokens=tokens, token_type=types, merges=self.merges)


def read_vocabulary(checkpoint: Checkpoint, folder: str = "") -> Vocabulary | None:
    """The checkpoint's own tokenizer, or else its base's. `folder` is a subfolder to try first."""
    found = None
    for side in checkpoint.sides:
        files = SideFiles([*(home / folder for home in side.folders if folder), *side.folders])
        if found is None:
            found = _read(files, checkpoint)
            if found and side is not checkpoint.side:
                _read_added(checkpoint.side, found)
                checkpoint.note("the tokenizer is that of --base")
        elif not found.added and (other := _read(files, checkpoint)) and other.merges == found.merges:
            other.tokens.update(found.tokens)  # vocab.json and merges.txt alone name no added token
            found = other
    return found


def _read(files: SideFiles, checkpoint: Checkpoint) -> Vocabulary | None:
    whole, merges_file = files.file("tokenizer.json"), files.file("merges.txt")
    origin = whole or (merges_file and files.file("vocab.json"))
    if not origin:
        return None
    content = files.json(origin.name) or {}
    try:
        if merges_file and not whole:
            lines = read_text(merges_file).split("\n")
            ids, merges = content, [line for line in lines[lines[0].startswith("#version") :] if line]
        else:
            ids = content["model"]["vocab"]
            merges = [
                pair if isinstance(pair, str) else " ".join(pair) for pair in content["model"]["merges"]
            ]
        vocabulary = Vocabulary(str(origin), {index: token for token, index in ids.items()}, merges)
        if whole:
            vocabulary.prepended, vocabulary.appended = _around(content.get("post_processor"))
            vocabulary.rewrites = _rewrites(content.get("normalizer")) + _rewrites(
                content.get("pre_tokenizer")
            )
            for record in content.get("added_tokens") or ():
                vocabulary.add(record["id"], record["content"], special=bool(record.get("special")))
        if len(vocabulary.tokens) < len(ids):
            raise ValueError("two tokens share an id")
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise _damaged(origin) from error
    _read_added(files, vocabulary)
    if "Ġ" not in ids and "Ä\xa0" in ids:
        _undo_code_page(vocabulary)
        checkpoint.note(
            f"{origin.name} had been read in a Western code page and saved again; that was undone"
        )
    elif not set(BYTE_ALPHABET[32:127]) <= ids.keys():
        raise _damaged(origin)
    return vocabulary


def _read_added(files: SideFiles, vocabulary: Vocabulary) -> None:
    """Overlay the added tokens that other files name, and check the whole."""
    config = files.json("tokenizer_config.json") or {}
    vocabulary.config = {**vocabulary.config, **config}
    try:
        for index, record in (config.get("added_tokens_decoder") or {}).items():
            if int(index) not in vocabulary.added:
                vocabulary.add(int(index), record["content"], special=bool(record.get("special")))
        listed = str({**config, **(files.json("special_tokens_map.json") or {})})
        for token, index in (files.json("added_tokens.json") or {}).items():
            if index not in vocabulary.added:
                vocabulary.add(index, token, special=repr(token) in listed)
        if (index := vocabulary.find("<|endoftext|>")) is not None and vocabulary.added:
            vocabulary.added.setdefault(index, True)  # Whisper keeps this one in vocab.json
        if not all(type(index) is int and index >= 0 for index in vocabulary.tokens):
            raise ValueError("an id is not a whole number")
        "".join([*vocabulary.tokens.values(), *vocabulary.merges]).encode()
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise _damaged(f"{vocabulary.origin}, with the added tokens beside it,") from error


def _around(processor: Any) -> tuple[list[str], list[str]]:
    """The tokens that a post-processor puts before a text, and after it."""
    pieces = (processor or {}).get("single") or []
    text = next((at for at, piece in enumerate(pieces) if "Sequence" in piece), 0)
    before, after = (
        [piece["SpecialToken"]["id"] for piece in part] for part in (pieces[:text], pieces[text + 1 :])
    )
    for inner in (processor or {}).get("processors") or ():
        first, last = _around(inner)
        before, after = first + before, after + last
    return before, after


def _rewrites(step: Any) -> list[str]:
    """The steps of a normalizer or a pre-tokenizer that the published tokenizers do not have."""
    if not step:
        return []
    if step["type"] == "Sequence":
        steps = step.get("normalizers") or step.get("pretokenizers") or ()
        return [name for inner in steps for name in _rewrites(inner)]
    if step.get("add_prefix_space"):
        return ["add_prefix_space"]
    return [] if step["type"] in ("NFC", "Split", "ByteLevel") else [str(step["type"])]


def _undo_code_page(vocabulary: Vocabulary) -> None:
    """Repair UTF-8 text that was decoded as Windows-1252 or Latin-1."""
    to_latin1 = {ord(c): b for b in range(128, 160) if (c := bytes([b]).decode("cp1252", errors="ignore"))}

    def repaired(text: str) -> str:
        with contextlib.suppress(UnicodeError):  # a file that was not damaged keeps its text
            return text.translate(to_latin1).encode("latin-1").decode()
        return text

    vocabulary.tokens = {index: repaired(token) for index, token in vocabulary.tokens.items()}
    vocabulary.merges = repaired("\n".join(vocabulary.merges)).split("\n")


def _damaged(origin: object) -> ConvertError:
    return ConvertError(
        f"{origin} is not a whole byte-level BPE tokenizer; it is damaged, or was saved in a wrong code page. "
        "Copy it again from the original model."
    )
