"""`parity compare`: two dumps and no model."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from dumps import Dump
from dumps.architectures import ARCHITECTURES, recognise
from dumps.format import Array
from dumps.masks import blanked, mask_of
from dumps.taps import TapTable
from dumps.traced.table import TracedTable
from parity import flags
from parity.cache import library_versions
from parity.engines.base import MAP
from parity.engines.dump_file import DUMP, read_dump
from parity.errors import ParityError
from parity.flags import Flag, Spelling, as_flag, by_name
from parity.settings.run_flags import ALLOW, DETAILS, LEAVE_OUT, PRECISION, allowed_ids, arch_flag
from parity.subjects.facts import SEEDED
from parity.verdict.account import WEIGHTS
from parity.verdict.align import TapNames, our_names, require_fresh
from parity.verdict.blocks import WorkError
from parity.verdict.judge import Untapped, judge
from parity.verdict.limits import Floor
from parity.verdict.precision import Precision
from parity.verdict.result import Judgement
from parity.verdict.rows import attach_tensors
from parity.verdict.stored_taps import StoredTap, StoredTaps, StoredWork

LIMIT = Flag("limit", "relative L2 error allowed, in place of the limits in EXPECTED", float)
FLAGS = by_name([LIMIT, PRECISION, arch_flag(), MAP, ALLOW, LEAVE_OUT, DETAILS])
_AGAIN = "make the expected dump with parity dump --engine reference"


def compare(expected: Any, actual: Any, given: Mapping[str, Any], spell: Spelling = as_flag) -> Judgement:
    """Each dump is a path, or arrays in memory."""
    settings, started = flags.checked(FLAGS, given, spell), time.monotonic()
    sides = DUMP.checked(expected, lambda _: "expected"), DUMP.checked(actual, lambda _: "actual")
    (left, label), (right, own_label) = map(read_dump, sides, ("the expected arrays", "the actual arrays"))
    made, names = left.manifest, TapNames(own_label, settings.get("map", ()))
    require_fresh(right, own_label, made.get("arch"), made.get("input_hash"), label)
    table, truth = _expectation(left, label, settings.get("arch"))
    found = Judgement([], allowed=list(map(str, made.get("allow", []))))
    found.left_out, found.detailed = list(settings.get("leave_out", ())), settings.get("details", False)
    if missing := [each for each in allowed_ids(settings.get("allow", ())) if each not in found.allowed]:
        raise ParityError(
            f"{label} was not made with --allow {missing[0]}, and compare has no reference to change.\n"
            "Pass it to parity dump --engine reference, or use parity run --dump."
        )
    for side, dump, name in (("expected", left, label), ("actual", right, own_label)):
        found.facts[side] = f"{name}, from {dump.manifest['engine']}" if dump.manifest.get("engine") else name
    if (limit := settings.get("limit")) is None:
        asked = settings.get("precision")
        precision, found.facts["precision"] = _precision(left, label, asked, right.manifest)
    else:
        precision, found.facts["limit"] = Precision(), f"{limit:g}, as asked"
    notes = [] if table else ["no architecture is known for these names, so each is required"]
    table = table or TracedTable(dict.fromkeys(truth, ()), results=dict.fromkeys(truth, ()))
    stored = _stored(left, label, truth, table, precision.name if limit is None else None)
    # EXPECTED may hold under an alias what ACTUAL holds under its number.
    numbered = table.aliases(name for name, _ in our_names(right, table, names.renames))
    numbered = {alias: name for alias, name in numbered.items() if name not in truth}
    stored = {numbered.get(name, name): tap for name, tap in stored.items()}
    if table.output not in truth:
        raise ParityError(f"{label} holds taps, and no output tap among them.\nDump the output too.")

    against = StoredTaps(table, stored, precision)
    against.limit, against.every_tap, against.renewal = limit, "floors" in made, _AGAIN
    if "skips" not in made or limit is not None:
        against.remedies = [*against.remedies, f"{_AGAIN}, and pass no --limit"]
    case = judge(against, right, names, Untapped(), found.left_out)
    several = len({dump.manifest.get("model_hash") for dump in (left, right)} - {None}) > 1
    other = "the two dumps were made from different checkpoints. If that is meant, pass --leave-out weights."
    unless = other if several and WEIGHTS not in found.left_out else None
    case.account.enter(WEIGHTS, "they show in the taps", unless)
    case.notes[:0] = [*notes, other] if several and case.failed else notes
    values = {name: tap.value for name, tap in stored.items() if isinstance(tap.value, np.ndarray)}
    attach_tensors(case, against.engine.tensors, values, against.floors)

    found.cases, case.seconds = [case], time.monotonic() - started
    found.notes = [SEEDED] if any(dump.manifest.get("seeded") for dump in (left, right)) else []
    found.provenance = {key: str(value) for key, value in made.items() if key.endswith("_hash") and value}
    found.provenance |= library_versions()
    paths = [str(value) if isinstance(value, Path) else "<in memory>" for value in sides]
    found.command = flags.command_line(["compare", *paths], FLAGS, settings)
    return found


def _expectation(dump: Dump, path: str, arch: str | None) -> tuple[TapTable | None, dict[str, Array]]:
    """The expected tensors in execution order, with their tap table if they are of a known architecture."""
    if lost := [name for name in dump.promised if name not in dump.tensors]:
        raise ParityError(f"{path} lists {lost[0]} and does not hold it.\nWrite the dump again.")
    named = ARCHITECTURES.get(arch or dump.manifest.get("arch") or "")
    architecture = named or recognise(dump.tensors.items())
    table = architecture.taps if architecture else None
    if "taps" in dump.manifest:
        try:
            table = TracedTable.restored(dump.manifest["taps"])
        except ValueError:
            raise ParityError(f"{path} has a damaged list of taps.\nWrite the dump again.") from None
    if not table and any(
        len(a.taps.ordered(dump.tensors)) == len(dump.tensors) for a in ARCHITECTURES.values()
    ):
        raise ParityError(f"{path} holds taps, and no output tap among them.\nDump the encoder's output too.")
    tensors = dict(our_names(dump, table, ()))
    # Tensors under other names are compared too, before the output, whose row comes last.
    order = list(dict.fromkeys([*table.ordered(tensors), *tensors])) if table else list(tensors)
    order.sort(key=lambda name: bool(table and name == table.output))

    def without_batch(name: str, value: Array) -> Array:
        return value[0] if value.ndim > (table.axes(name) if table else 2) and len(value) == 1 else value

    return table, {name: without_batch(name, tensors[name]) for name in order}


def _stored(
    dump: Dump, path: str, truth: Mapping[str, Array], table: TapTable, precision: str | None
) -> dict[str, StoredTap]:
    made, found = dump.manifest, {}
    inputs = table.block_inputs({name: value.shape for name, value in truth.items()})
    kept = {precision, "f32"} & made.get("floors", {}).keys() if precision else ()
    try:
        for name, value in truth.items():
            work, before, exact = None, inputs.get(name), name in table.exact
            if before and not np.array_equal(value, truth[before]):
                of_work = made.get("work_floors", {}).get(precision, {}).get(name)
                skip = made.get("skips", {}).get(name)
                by_precision = {str(precision): WorkError.restored(of_work)} if of_work else {}
                work = StoredWork(before, by_precision, skip and float(skip))
            floors = {} if exact else {key: Floor.restored(made["floors"][key][name]) for key in kept}
            mask = None if exact else mask_of(value)
            ties = np.array(made.get("ties", {}).get(name, ()), float).reshape(-1, 2)
            value = blanked(value, mask)
            found[name] = StoredTap(value, floors, float(np.abs(value).max(initial=0)), work, mask, ties)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise ParityError(f"{path} has damaged limits.\nWrite the dump again.") from None
    return found


def _precision(dump: Dump, path: str, asked: str | None, actual: Mapping[str, Any]) -> tuple[Precision, str]:
    """The precision to judge at, and how to say so."""
    stored, declared = dump.manifest.get("floors", {}), actual.get("precision")
    if not stored:
        raise ParityError(
            f"{path} holds no limits.\nPass --limit, or make it with parity dump --engine reference, which derives them."
        )
    name = asked or str(declared if declared in stored else "f32")
    if name not in stored:
        raise ParityError(f"{path} holds no limits for {name}.\nDump it again with --precision {name}.")
    if not asked and declared not in (None, name):
        return Precision(
            name
        ), f"f32; the engine declares {declared}, and limits for that need parity dump --precision {declared}"
    return Precision(name), name
