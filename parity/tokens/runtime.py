"""The ids that a runtime makes of texts, against upstream's."""

import hashlib
import os
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dumps.traced.tokenizer import Tokenizer
from parity.tokens.stored import KEY, ROLES, TEMPLATE, named, vocabulary_faults, wrong_id
from parity.tokens.texts import CONVERSATIONS, SPECIAL, TEXTS
from parity.verdict.account import CLAIMS
from parity.verdict.result import Case, Problem
from parity.verdict.scope import TOKENS

_BEFORE, _SHOWN, _MOST_SPECIAL = 2, 7, 8


@dataclass(frozen=True)
class Runtime:
    ids: Callable[[str, bool], list[int]]  # of a text; with or without the tokens around it
    special: Mapping[str, int]  # by role, where it has one
    ends: Collection[int]  # those at which it stops
    metadata: Mapping[str, Any]  # of its file


def judged(
    runtime: Runtime, upstream: Tokenizer, given: Sequence[str], allow: Collection[str], generates: bool
) -> Case:
    """Each difference has an id, which allows that text to get those very ids."""
    case, ids, allowed = Case(TOKENS, minor=True), list[str](), 0
    texts = list(_texts(runtime, upstream, given))
    for name, text, around in texts:
        if (found := runtime.ids(text, around)) == (wanted := upstream.ids(text, around)):
            continue
        id = f"{TOKENS}-{name}-{hashlib.sha256(repr([text, found]).encode()).hexdigest()[:8]}"
        if id in allow:
            allowed += 1
            continue
        ids.append(id)
        why = _explained(text, around, found, runtime, upstream)
        if all(why not in each.message for each in case.problems):
            case.problems.append(
                Problem(f"{TOKENS} of {name}", f"{side_by_side(found, wanted, upstream)}; {why}")
            )
    if ids:
        case.remedies.append(
            f"{len(ids)} of {len(texts)} texts differ; if that is meant: --allow {','.join(ids)}"
        )
    for role, id_ in runtime.special.items():
        # A runtime has a start token of its own even where it never uses one.
        used = role != "bos" or runtime.ids("", True)[:1] == [id_]
        if (
            used
            and (wrong := wrong_id(role, id_, upstream))
            and (role != "pad" or KEY + ROLES[role] in runtime.metadata)
        ):
            case.problems.append(Problem(KEY + ROLES[role], f"the runtime's {wrong}"))
    if generates and (lost := [each for each in upstream.ends if each not in runtime.ends]):
        said = f"upstream stops at {named(upstream, lost)}, and the runtime does not"
        case.problems.append(Problem(KEY + ROLES["eos"], said))
    for claim in CLAIMS:
        case.account.enter(claim, "its ids were compared")
    if not case.failed:
        case.lead = (
            f"{len(texts) - allowed} texts get upstream's ids"
            + f", and {allowed} the allowed ones" * bool(allowed)
        )
    return case


def _texts(runtime: Runtime, upstream: Tokenizer, given: Sequence[str]) -> Iterator[tuple[str, str, bool]]:
    yield from ((name, text, True) for name, text in TEXTS.items())
    rows = len(runtime.metadata.get(f"{KEY}tokens", ()))
    if special := upstream.pieces(sorted(each for each in upstream.added if each < rows)[:_MOST_SPECIAL]):
        yield SPECIAL, f"a{special[0]}b {' '.join(special)} c\n{special[-1]}\n", True
    yield from (("your-text", text, True) for text in given)
    for conversation in CONVERSATIONS.values() if upstream.template and TEMPLATE in runtime.metadata else ():
        yield "a-chat", upstream.chat(conversation), False


def side_by_side(found: Sequence[int], wanted: Sequence[int], upstream: Tokenizer | None) -> str:
    at = len(os.path.commonprefix([list(found), list(wanted)]))  # noqa: RUF071 (lists, not paths)
    start = max(at - _BEFORE, 0)

    def shown(ids: Sequence[int]) -> str:
        part = list(ids[start:][:_SHOWN])
        return f"{upstream.pieces(part)} = {part}" if upstream else str(part)

    return f"from place {start} on, the engine has {shown(found)}, and upstream {shown(wanted)}"


def at_the_edge(found: Sequence[int], wanted: Sequence[int], upstream: Tokenizer | None) -> str | None:
    """If one token more or less, at either end, is all that differs."""
    for longer, shorter, verb in ((list(found), list(wanted), "adds"), (list(wanted), list(found), "lacks")):
        for role, rest, id in (("bos", longer[1:], longer[:1]), ("eos", longer[:-1], longer[-1:])):
            if id and rest == shorter and (not upstream or id[0] in upstream.added):
                token = named(upstream, id) if upstream else f"the id {id[0]}"
                return f"it {verb} {token} as {role.upper()}, which is the setting {KEY}add_{role}_token"
    return None


def _explained(text: str, around: bool, found: list[int], runtime: Runtime, upstream: Tokenizer) -> str:
    wanted = upstream.ids(text, around)
    if edge := at_the_edge(found, wanted, upstream):
        return edge
    for form in ("NFC", "NFKC"):
        if runtime.ids(unicodedata.normalize(form, text), around) == wanted:
            return f"upstream brings a text to {form} first, and the runtime does not; no setting does that"
    if runtime.ids(f" {text}", around) == wanted or upstream.ids(f" {text}", around) == found:
        return f"a space before the text explains it, which is the setting {KEY}add_space_prefix"
    if fault := next(vocabulary_faults(runtime.metadata, upstream), None):
        return f"{fault.name} is not upstream's"
    if set(wanted) & upstream.added - set(found) - set(upstream.special("unk")):
        return f"an added token is not read as one, which {KEY}token_type decides"
    key = KEY + ("pre" if runtime.metadata.get(f"{KEY}model") == "gpt2" else "model")
    return f"the vocabulary is upstream's, so it cleans or splits the text otherwise: {key} is {runtime.metadata.get(key)!r}"
