"""The tokenizer in a GGUF, as far as it can be settled with no run."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from convert.formats.stored import Mismatch
from dumps.traced.tokenizer import Tokenizer
from parity.tokens.texts import CONVERSATIONS

KEY = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
ROLES = {"bos": "bos_token_id", "eos": "eos_token_id", "pad": "padding_token_id"}
# How vocabularies spell a space, or the lack of one.
_MARKS = str.maketrans("", "", " #\u2581\u0120")


def vocabulary_faults(metadata: Mapping[str, Any], upstream: Tokenizer) -> Iterator[Mismatch]:
    tokens, by_bytes = _listed(metadata, "tokens"), metadata.get(f"{KEY}model") == "gpt2"
    for id, wanted in sorted(upstream.vocabulary.items()):
        if id >= len(tokens) and id in upstream.added:  # it has no row
            continue
        found, loosely = tokens[id] if id < len(tokens) else "", id in upstream.added or not by_bytes
        if found != wanted and not (loosely and found.translate(_MARKS) == wanted.translate(_MARKS)):
            yield Mismatch(
                f"{KEY}tokens", f"entry {id} is {found!r:.80}, but upstream's tokenizer has {wanted!r:.80}"
            )
            break
    if by_bytes and upstream.merges is not None:
        merges = _listed(metadata, "merges")
        theirs = [" ".join(part.replace(" ", "\u0120") for part in each) for each in upstream.merges]
        if merges != theirs:
            at = len(os.path.commonprefix([merges, theirs]))  # noqa: RUF071 (lists, not paths)
            found, wanted = (repr(each[at]) if at < len(each) else "nothing" for each in (merges, theirs))
            yield Mismatch(
                f"{KEY}merges", f"entry {at} is {found:.80}, but upstream's tokenizer has {wanted:.80}"
            )


def _listed(metadata: Mapping[str, Any], key: str) -> list[Any]:
    return list(map(str, found)) if isinstance(found := metadata.get(KEY + key), list) else []


def special_faults(metadata: Mapping[str, Any], upstream: Tokenizer) -> Iterator[Mismatch]:
    for role, key in ROLES.items():
        if (found := metadata.get(KEY + key)) is not None and (why := wrong_id(role, found, upstream)):
            yield Mismatch(KEY + key, why)
    bare, whole = upstream.ids("a", around=False), upstream.ids("a")
    for role, adds, where in (
        ("bos", whole[:1] != bare[:1], "before"),
        ("eos", whole[-1:] != bare[-1:], "after"),
    ):
        found = metadata.get(f"{KEY}add_{role}_token", adds)
        # An encoder's last token has a setting of its own.
        if found != adds and not (role == "eos" and adds and metadata.get(f"{KEY}add_sep_token")):
            said = f"puts {named(upstream, [whole[0 if role == 'bos' else -1]])}" if adds else "puts no token"
            yield Mismatch(
                f"{KEY}add_{role}_token",
                f"is {str(found).lower()}, but upstream's tokenizer {said} {where} a text",
            )


def wrong_id(role: str, found: Any, upstream: Tokenizer) -> str | None:
    if not (ids := upstream.special(role)) or found in ids:
        return None
    shown = named(upstream, [found]) if isinstance(found, int) else f"{found!r:.80}"
    return f"is {shown}, but upstream has {named(upstream, ids)}"


def template_faults(metadata: Mapping[str, Any], upstream: Tokenizer) -> Iterator[Mismatch]:
    found = metadata.get(TEMPLATE)
    if not upstream.template or found == upstream.template:
        return
    if not isinstance(found, str) or not found:
        yield Mismatch(TEMPLATE, "is missing, and upstream has one")
        return
    for name, conversation in CONVERSATIONS.items():
        if (ours := upstream.chat(conversation, found)) != (theirs := upstream.chat(conversation)):
            at = max(len(os.path.commonprefix([ours, theirs])) - 10, 0)  # noqa: RUF071 (texts, not paths)
            yield Mismatch(
                TEMPLATE,
                f"on {name} it writes {ours[at:][:50]!r}, where upstream's writes {theirs[at:][:50]!r}",
            )
            return


def named(upstream: Tokenizer, ids: Sequence[int]) -> str:
    return " or ".join(f"{piece} (id {id})" for id, piece in zip(ids, upstream.pieces(ids), strict=True))
