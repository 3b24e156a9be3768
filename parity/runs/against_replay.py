"""A dump against upstream, replayed on it. The engine always runs; our work on the very same bits is recalled."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache as once
from typing import TYPE_CHECKING, Any

import numpy as np

from dumps import Dump
from dumps.format import Array
from dumps.spool import Spool
from parity import cache
from parity.inputs.clip import Clip
from parity.match.outputs import Matched
from parity.match.targets import ReplayedTargets
from parity.progress import waiting
from parity.runs.explain import Failure
from parity.subjects.file import ModelFile
from parity.subjects.reference import Reference
from parity.verdict.account import Account
from parity.verdict.align import TapNames, align, our_names
from parity.verdict.judge import Untapped
from parity.verdict.limits import distance
from parity.verdict.precision import Precision
from parity.verdict.result import Case, Judgement, Row
from parity.verdict.rows import attach_tensors
from parity.verdict.scope import until_of

if TYPE_CHECKING:
    from dumps.reference import HookedModel
    from dumps.upstream import Options
    from parity.replay.passes import Passes
    from parity.replay.replay import Replay

SMALL_MODEL = 30_000_000  # parameters; under this, the details cost little


@dataclass(eq=False)
class AgainstReplay:
    reference: Reference
    file: ModelFile | None
    precision: Precision
    store: cache.Cache | None = None
    allow: Sequence[str] = ()  # the ids of known departures
    leave_out: Sequence[str] = ()
    deep: bool | None = None  # by default, where the engine rounds
    details: bool | None = None  # compute what is shown and not judged; by default, for a small model
    draws: bool = False  # keep the tensors, for a report that draws them
    failures: list[Failure] = field(default_factory=list)
    # The allowances that each dump did not show, and why.
    unneeded: list[dict[str, str]] = field(default_factory=list)
    library: str | None = None  # upstream's, once a dump has been judged

    def passes(self, model: HookedModel, source: Array, options: Options, allow: Sequence[str]) -> Passes:
        from parity.replay.passes import Passes

        types = self.reference.verify(self.file).source_types if self.file else {}
        return Passes(model, source, options, allow, types)

    def targets(self, clip: Clip) -> ReplayedTargets:
        hooked = self.reference.hooked(self.file)
        passes = self.passes(hooked, clip.source, self.reference.options, self.allow)
        model, table = passes.model, passes.table

        def step(tap: str, given: Mapping[str, Array], float64: bool = False) -> Array:
            found = model.run(replace(passes.request, float64=float64, given=given, only=tap))
            # An allowance may leave upstream unable to go on, which the whole pass explains.
            return (found if tap in found else passes.truth)[tap]

        shapes = {name: shape for name, shape in (model.shapes or {}).items() if name not in table.exact}
        stream: dict[str, Array] = {}
        for tap in () if shapes else model.taps:
            # The blocks of a stack all have one shape, so only its first is run.
            same = [stream[name] for name in stream if table.ends_block(name) and _stack(name) == _stack(tap)]
            value = same[0] if same else step(tap, stream)
            shapes[tap], stream = value.shape, stream if tap in table.constants else {tap: value}

        def modules(tap: str) -> set[str]:
            from dumps.reference.ops import Weighted

            found = model.operations(replace(passes.request, float64=False, only=tap))
            return {op.name for place, op in found.items() if place[0] == tap and isinstance(op, Weighted)}

        return ReplayedTargets(table, shapes, step, model.knows, modules).until(until_of(self.leave_out))

    def needed_passes(
        self, model: HookedModel, source: Array, options: Options, dump: Dump, names: TapNames
    ) -> Passes:
        """With those of the allowed departures that the dump shows."""
        from parity.faults import allowances

        passes = self.passes(model, source, options, self.allow)
        with waiting("checking what is allowed"):
            taps = align(dump, model.taps, passes.table, names).tensors if self.allow else {}
            unneeded = allowances.unneeded(model, passes.request, self.allow, taps) if self.allow else {}
        self.unneeded.append(unneeded)
        needed = [each for each in self.allow if each not in unneeded]
        return passes.allowing(needed) if unneeded else passes

    def judge(
        self, clip: Clip, matched: Matched, names: TapNames, untapped: Untapped, minor: bool = False
    ) -> Case:
        dump, reference, draws = matched.dump, self.reference, self.draws and not minor
        store, tensors = self.store if reference.cacheable else None, Spool(dump.tensors)
        manifest = dump.manifest

        @once
        def judged() -> tuple[Replay, Case]:
            from parity.replay.replay import Replay

            whole = Dump(dict(tensors), manifest)
            with waiting("loading the reference"):
                model = reference.hooked(self.file).on(
                    clip.source, dict(our_names(whole, None, names.renames)), names.label
                )
            replay = Replay(
                self.needed_passes(model, clip.source, reference.options, whole, names), self.precision
            )
            return replay, replay.judged(whole, names, untapped, self.leave_out)

        bits = [_digest(dump), repr(replace(names, label=""))]
        bits += [_digest(untapped.dump), repr(untapped.exact)] if untapped.dump else []
        key = self.key(clip, minor, bits)
        if store and not draws and (kept := store.recall(key)):
            case = self.recalled(kept)
        else:
            replay, case = judged()
            self.finish(case, replay, minor)
            if self.wants_details(replay, minor):
                self.add_weight_rounding(case, replay)
                if (output := replay.table.output) in replay.request.given:
                    self.add_remarks(case, replay, replay.engine.tensors[output])
            if store:
                store.keep(key, self.to_keep(case))
        if case.first_bad:
            self._add_hints(case, manifest)
            self.failures.append(Failure(case, lambda: judged()[0], store, f"{key}-causes"))
        return case

    def key(self, clip: Clip, minor: bool, more: object) -> str:
        settings = [repr(self.precision), self.allow, self.leave_out, self.deep, self.details, minor]
        subjects = self.reference.identity(), self.file and self.file.digest
        return cache.key(("convert", "dumps", "parity"), subjects, settings, clip.digest, more)

    def to_keep(self, case: Case) -> dict[str, Any]:
        return asdict(replace(case, tensors={}, profiles={})) | {
            "library": self.library,
            "unneeded": self.unneeded[-1],
        }

    def recalled(self, kept: Mapping[str, Any]) -> Case:
        case = Case("", list(map(Row.restored, kept["rows"])), notes=kept["notes"], facts=kept["facts"])
        case.account, case.remedies, self.library = (
            Account(**kept["account"]),
            kept["remedies"],
            kept["library"],
        )
        self.unneeded.append(kept["unneeded"])
        return case

    def wants_details(self, replay: Replay, minor: bool) -> bool:
        return not minor and (replay.model.size < SMALL_MODEL if self.details is None else self.details)

    def finish(self, case: Case, replay: Replay, minor: bool = False) -> None:
        """What follows the verdict on the taps."""
        self.library = replay.model.upstream.library
        if (self.precision.inputs != "f32" and not minor) if self.deep is None else self.deep:
            from parity.causes.deep import seek

            with waiting("seeking faults under the rounding noise"):
                case.notes.append(seek(replay))
        if self.draws and not minor:
            attach_tensors(case, replay.engine.tensors, replay.expected, replay.floors, replay.table.turned)
        if self.wants_details(replay, minor):
            replay.add_accumulated()
            if not case.failed and (finer := replay.finest_precision()):
                case.notes.append(f"the engine would also pass at --precision {finer}")

    def add_facts(self, found: Judgement) -> None:
        if self.library:
            found.facts["reference"] = f"{self.library}, float64"
            for id in (id for id in self.unneeded[0] if all(id in each for each in self.unneeded)):
                found.notes.append(f"--allow {id} is no longer needed: {self.unneeded[0][id]}")

    def _add_hints(self, case: Case, made: Mapping[str, object]) -> None:
        """Where a dump says that it was made otherwise than it is judged."""
        if made.get("gguf_hash") not in (None, self.file and self.file.digest):
            case.notes.append(
                "the dump was made from a model file that this run does not use; pass its --file or --type"
            )
        if made.get("precision") not in (None, self.precision.name):
            case.if_no_cause.append(f"the dump's engine declares --precision {made['precision']}")

    def add_weight_rounding(self, case: Case, replay: Replay) -> None:
        reference, output = self.reference, replay.table.output
        if self.file and reference.verify(self.file).lossy:
            other = None if replay.model is reference.hooked(self.file) else self.file
            with waiting("measuring what the weights lost"):
                moved = reference.hooked(other).run(replace(replay.passes.request, only=output))[output]
            loss = distance(*(moved, replay.passes.truth[output])[:: 1 if other else -1]).tensor
            case.facts["weight rounding"] = (
                f"moves {output} by {loss:.2g}, whatever the engine; no limit includes it"
            )

    def add_remarks(self, case: Case, replay: Replay, actual: Array) -> None:
        """What the engine's real output says, beside upstream's."""
        if (remarks := self.reference.architecture.remarks) and actual.shape == replay.shapes[
            replay.table.output
        ]:
            case.facts |= remarks(self.reference.checkpoint, replay.passes.truth[replay.table.output], actual)


def _stack(tap: str) -> str:
    return re.sub(r"\d+(?=\D*$)", "", tap)


def _digest(dump: Dump) -> str:
    state = hashlib.sha256(json.dumps(dump.promised).encode())
    for name, value in dump.tensors.items():
        state.update(json.dumps([name, value.shape, value.dtype.str]).encode())
        state.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return state.hexdigest()
