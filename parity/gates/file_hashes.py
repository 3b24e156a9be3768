"""How a model file differs from the frozen one. No tap shows a decoder, a tokenizer or an unused table row."""

from collections.abc import Iterator, Mapping
from typing import Any

from convert.formats.embedding_table import NAME as TABLE
from convert.formats.stored import Fingerprint
from convert.spec import COMPUTED
from parity.gates.golden import Golden
from parity.subjects.file import ModelFile
from parity.verdict.align import some
from parity.verdict.result import Problem


def fingerprint(file: ModelFile | None) -> Fingerprint:
    return file.format.fingerprint(file.path) if file else Fingerprint()


def as_frozen(found: Fingerprint, golden: Golden) -> tuple[Fingerprint, bool]:
    """Only as much as the golden's version hashed, and whether that is every weight."""
    frozen = golden.fingerprint.tensors
    if golden.version > 2:
        return found, True
    if golden.origin["the kind of model file"] == "ONNX":  # its table alone
        return Fingerprint({name: each for name, each in found.tensors.items() if name == TABLE}), False
    same = {name: frozen[name] for name in COMPUTED if name in frozen.keys() & found.tensors.keys()}
    return Fingerprint(found.tensors | same, found.metadata), True


def _retyped(frozen: Fingerprint, found: Fingerprint) -> Iterator[tuple[str, str, str]]:
    """The tensors, their type and their frozen type: once for each change of type, however many it struck."""
    changes: dict[tuple[str, str], list[str]] = {}
    for name, (then, _) in frozen.tensors.items():
        if name in found.tensors and (now := found.tensors[name][0]) != then:
            changes.setdefault((now, then), []).append(name)
    for (now, then), (first, *others) in changes.items():
        yield f"{first} and {len(others)} more" if others else first, now, then


def retyped(frozen: Fingerprint, found: Fingerprint) -> list[Problem]:
    return [
        Problem(names, f"stored as {now}, but frozen as {then}; if that is meant, run parity freeze")
        for names, now, then in _retyped(frozen, found)
    ]


def in_words(frozen: Fingerprint, found: Fingerprint) -> Iterator[str]:
    """Every difference, for one who is about to freeze it."""
    for names, now, then in _retyped(frozen, found):
        yield f"the model file stores {names} as {now}, not {then}"
    if others := [problem.name for problem in changed(frozen, found)]:
        yield f"the model file has changed in {some(others)}"


def changed(frozen: Fingerprint, found: Fingerprint) -> list[Problem]:
    """Every other difference."""
    same_type = {
        name: now if frozen.tensors.get(name, now)[0] == now[0] else frozen.tensors[name]
        for name, now in found.tensors.items()
    }
    return [*_changed(frozen.tensors, same_type), *_changed(frozen.metadata, found.metadata)]


def _changed(frozen: Mapping[str, Any], found: Mapping[str, Any]) -> Iterator[Problem]:
    for name in {**frozen, **found}:
        if name not in found:
            yield Problem(name, "is missing")
        elif name not in frozen:
            yield Problem(name, "was not in the file that was frozen")
        elif found[name] != frozen[name]:
            yield Problem(name, "differs from the file that was frozen")
