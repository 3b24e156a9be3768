"""The golden of one case: a safetensors file of sketches, with a versioned and checksummed manifest."""

import hashlib
import json
import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from convert.formats.stored import Fingerprint
from convert.system.files import file_digest, refuse_placeholder
from dumps.format import Array
from dumps.traced import arrays
from dumps.traced.table import TracedTable
from parity.errors import ParityError
from parity.graph.marks import Mark
from parity.match.known_graphs import KnownGraphs
from parity.verdict.blocks import WorkError
from parity.verdict.limits import Floor
from parity.verdict.precision import with_f16_sums
from parity.verdict.result import Row
from parity.verdict.sketch import WORK_SKETCH, Sketch, sketch_shapes
from parity.verdict.stored_taps import StoredTap, StoredWork

VERSION = 3
_KEY = "ggml_parity_golden"
# The checksum is the SHA-256 of the whole file with this in its place.
_BLANK = "0" * 64
_AGAIN = "Restore it from version control, or run parity freeze."


Window = dict[str, StoredTap]


@dataclass(frozen=True, eq=False)
class Proof:
    """An engine's graph on one window, which `freeze` has held against upstream."""

    scope: list[str]  # the engine, and what its case leaves out
    known: KnownGraphs
    rows: list[Row]  # as they were then
    facts: dict[str, str]
    marks: list[Mark]
    taps: dict[str, list[int]]  # the places of their values among those
    foreign: list[str]  # the digests of the program's matrices that belong to no graph of this model
    tables: list[str]  # those of the weights of which an input reads only some rows
    inexact: bool = False  # some step cannot be run again in float64
    # What the graph makes of its own weights, if that is not upstream's: it departs, or converts them as it loads.
    own: Window | None = None


@dataclass(frozen=True)
class FrozenInput:
    digest: str  # of the decoded samples, or of the token ids
    file: str | None  # SHA-256 of the audio file
    tokens: list[int] | None  # so that text needs no tokenizer
    windows: list[Window]
    window: int | None = None  # samples in each, if the model says
    name: str | None = None  # when it was frozen
    key: str | None = None  # with `tokens` or `arguments`: how a case asks for them
    # For a traced model: its input, so that a gate needs no processor, and the taps that it has on that.
    arguments: Array | None = None
    taps: TracedTable | None = None
    # The windows for a graph, in which nothing rounds, if `allow` names a rounding.
    unrounded: list[Window] = field(default_factory=list)
    proofs: dict[int, Proof] = field(default_factory=dict)  # by window

    @property
    def source(self) -> Array:
        return np.array(self.tokens or [], np.int64) if self.arguments is None else self.arguments

    @property
    def has_f16_sums(self) -> bool:
        """Whether it holds limits for attention that sums in f16."""
        return any(with_f16_sums(name) for tap in self.windows[0].values() for name in tap.floors)


def input_key(settings: Mapping[str, Any], file: Path | None = None) -> str:
    """The one path in `settings` is that of `file`, which counts by its content."""
    return json.dumps(settings, default=lambda _: file and file_digest(file))


@dataclass(frozen=True)
class Golden:
    origin: dict[str, Any]  # the settings that it was made from; any change makes it stale
    checkpoint: str  # digest
    fingerprint: Fingerprint
    inputs: list[FrozenInput]
    allowed: str  # the coarsest precision that the frozen weights call for
    own_precision: str | None  # what the engine declared when its own output was frozen
    facts: dict[str, str]
    notes: list[str]
    versions: dict[str, str]
    version: int = VERSION
    identity: str | None = None  # a digest of the checkpoint with every file that a model is built from
    deviating: list[str] = field(default_factory=list)  # the steps that an `accept` let in
    # The digests of the files that the reference was built from: its code, and those that a gate may lack.
    code: dict[str, str] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
    asked: dict[str, str] = field(default_factory=dict)  # the language and the prompt of `texts`
    # For `max_wer`: upstream's pieces of each input, by its digest.
    texts: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    whole: bool = False  # each input is one piece, whose language the runtime detects itself

    def to_bytes(self) -> bytes:
        tensors: dict[str, Array] = {}

        def stored(where: str, tap: StoredTap) -> dict[str, Any]:
            value, work = tap.value, tap.work
            floats = {"frames": value.frames, "channels": value.channels} if isinstance(value, Sketch) else {}
            floats |= {} if work is None or work.sketch is None else {"work": work.sketch}
            whole = {"values": None if isinstance(value, Sketch) else value, "ties": tap.ties}
            whole["mask"] = None if tap.mask is None else np.packbits(tap.mask)
            tensors.update({f"{where}/{part}": each.astype(np.float32) for part, each in floats.items()})
            tensors.update({f"{where}/{part}": each for part, each in whole.items() if each is not None})
            floors = {name: floor.stored() for name, floor in tap.floors.items()}
            entry: dict[str, Any] = {"shape": value.shape, "floors": floors, "peak": tap.peak, "own": tap.own}
            if work:
                work_floors = {name: floor.stored() for name, floor in work.floors.items()}
                entry["work"] = {"before": work.before, "floors": work_floors, "skip": work.skip}
            return entry

        def window(where: str, taps: Window) -> dict[str, Any]:
            return {name: stored(f"{where}/{name}", tap) for name, tap in taps.items()}

        def proof(where: str, proved: Proof) -> dict[str, Any]:
            marks = [[each.id, each.name, *each.summary] if each.name else [each.id] for each in proved.marks]
            plain = {"known": vars(proved.known), "rows": list(map(asdict, proved.rows)), "marks": marks}
            return vars(proved) | plain | {"own": proved.own and window(f"{where} own", proved.own)}

        def entry(number: int, frozen: FrozenInput) -> dict[str, Any]:
            found = vars(frozen) | {
                "windows": [window(f"{number}/{n}", each) for n, each in enumerate(frozen.windows)],
                "unrounded": [
                    window(f"{number}/{n} unrounded", each) for n, each in enumerate(frozen.unrounded)
                ],
                "proofs": {n: proof(f"{number}/{n}", frozen.proofs[n]) for n in sorted(frozen.proofs)},
            }
            if frozen.taps is None:
                return {name: value for name, value in found.items() if name not in ("arguments", "taps")}
            given = arrays.unpacked(frozen.source)
            tensors.update({f"{number}/input/{name}": value for name, value in given.items()})
            return found | {"arguments": list(given), "taps": frozen.taps.stored()}

        inputs = [entry(*item) for item in enumerate(self.inputs)]
        manifest: dict[str, Any] = {"version": VERSION, "sha256": _BLANK, **vars(self)}
        if not self.code:
            del manifest["code"]
        if not self.texts:
            del manifest["texts"], manifest["whole"]
        hashes = {
            name: " ".join(entry).strip() for name, entry in manifest.pop("fingerprint").tensors.items()
        }
        manifest |= {"held": {"tensors": hashes, "metadata": self.fingerprint.metadata}, "inputs": inputs}
        text = json.dumps(manifest, allow_nan=False, separators=(",", ":"))
        data = safetensors.numpy.save(tensors, {_KEY: text})
        return data.replace(_BLANK.encode(), hashlib.sha256(data).hexdigest().encode(), 1)


def read(path: Path) -> Golden:
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        raise ParityError(f"{path} does not exist.\nRun parity freeze, and commit what it writes.") from None
    refuse_placeholder(path, data[:64])
    try:
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        manifest = json.loads(header["__metadata__"][_KEY])
        version, checksum = manifest["version"], manifest.pop("sha256", "")
        if version > VERSION:
            raise ParityError(
                f"{path} is a version {version} golden, and this ggml-parity reads up to version {VERSION}.\n"
                "Upgrade ggml-parity, or run parity freeze."
            )
        blanked = data.replace(checksum.encode(), _BLANK.encode(), 1)
        if not re.fullmatch("[0-9a-f]{64}", checksum) or hashlib.sha256(blanked).hexdigest() != checksum:
            raise ParityError(f"{path} was truncated or edited: its checksum does not match.\n{_AGAIN}")
        return _golden(manifest, safetensors.numpy.load(data))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, safetensors.SafetensorError):
        raise ParityError(
            f"{path} is truncated, edited or not a golden: it cannot be read.\n{_AGAIN}"
        ) from None


def _golden(manifest: dict[str, Any], tensors: dict[str, Array]) -> Golden:
    def tap(where: str, stored: dict[str, Any]) -> StoredTap:
        shape, value = tuple(stored["shape"]), tensors.get(f"{where}/values")
        if value is not None:
            return StoredTap(value.reshape(shape), {}, 0.0, ties=tensors[f"{where}/ties"])
        sketch = Sketch(shape, tensors[f"{where}/frames"], tensors[f"{where}/channels"])
        floors = {name: Floor.restored(floor) for name, floor in stored["floors"].items()}
        if (sketch.frames.shape, sketch.channels.shape) != sketch_shapes(shape):
            raise ValueError(where)
        if work := stored.get("work"):
            work_floors = {name: WorkError.restored(floor) for name, floor in work["floors"].items()}
            work = StoredWork(
                work["before"], work_floors, work["skip"], tensors[f"{where}/work"].reshape(WORK_SKETCH)
            )
        if (mask := tensors.get(f"{where}/mask")) is not None:
            mask = np.unpackbits(mask, count=math.prod(shape)).reshape(shape).astype(bool)
        return StoredTap(sketch, floors, stored["peak"], work, mask, own=stored["own"])

    def window(where: str, stored: dict[str, Any]) -> Window:
        return {name: tap(f"{where}/{name}", each) for name, each in stored.items()}

    def proof(where: str, stored: dict[str, Any]) -> Proof:
        return replace(
            Proof(**stored),
            known=KnownGraphs(**stored["known"]),
            rows=list(map(Row.restored, stored["rows"])),
            marks=[Mark(*each[:2], summary=each[2:]) for each in stored["marks"]],
            own=stored["own"] and window(f"{where} own", stored["own"]),
        )

    def frozen(number: int, stored: dict[str, Any]) -> FrozenInput:
        unrounded, proofs = stored.get("unrounded", []), stored.get("proofs", {})
        stored |= {
            "windows": [window(f"{number}/{n}", each) for n, each in enumerate(stored["windows"])],
            "unrounded": [window(f"{number}/{n} unrounded", each) for n, each in enumerate(unrounded)],
            "proofs": {int(n): proof(f"{number}/{n}", each) for n, each in proofs.items()},
        }
        if "taps" in stored:
            given = arrays.packed({name: tensors[f"{number}/input/{name}"] for name in stored["arguments"]})
            stored |= {"arguments": given, "taps": TracedTable.restored(stored["taps"])}
        return FrozenInput(**stored)

    if "text" in manifest["origin"]:
        _upgrade(manifest)
    inputs = [frozen(*item) for item in enumerate(manifest.pop("inputs"))]
    manifest.pop("spellings", None)  # version 2 kept the part of the normaliser's list that its texts need
    hashes = manifest.pop("held")
    typed = {name: entry.rpartition(" ")[::2] for name, entry in hashes["tensors"].items()}
    return Golden(fingerprint=Fingerprint(typed, hashes["metadata"]), inputs=inputs, **manifest)


def _upgrade(manifest: dict[str, Any]) -> None:
    """Version 1 lists its inputs among its settings, and keeps what was accepted in a note."""
    origin = manifest["origin"]
    asked = [{kind: [each]} for kind in ("text", "signal") for each in origin.pop(kind)]
    if manifest["inputs"][0]["tokens"] is not None:
        for stored, settings in zip(manifest["inputs"], asked or [{}], strict=True):
            stored["key"] = input_key(settings)
    if accept := origin["accept"]:
        origin["accept"] = accept["tap"]
        steps = re.search(r"\(when frozen, the engine deviated in ([^()]*)\)$", manifest["notes"].pop())
        manifest["deviating"] = steps[1].split(", ") if steps else []
