"""`parity compare`: two dumps and no model, so accumulated error against the accumulated floor."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dumps import Dump
from dumps.architectures import ARCHITECTURES, recognise
from dumps.format import Array
from dumps.taps import TapTable
from dumps.traced.table import TracedTable
from parity.cache import library_versions
from parity.errors import ParityError
from parity.models.facts import SEEDED
from parity.verdict.align import Reading, align, our_names, require_fresh
from parity.verdict.blocks import Change, judge_work, norm, see_without_replay, work
from parity.verdict.doubt import settle
from parity.verdict.limits import CEILING, TENSOR_FACTOR, Floor
from parity.verdict.result import Case, Judgement, Row
from parity.verdict.rows import attach_tensors, coverage, mark_echoes, measured, tabulate


@dataclass(frozen=True)
class Side:
    dump: Dump
    label: str

    def __str__(self) -> str:
        maker = self.dump.manifest.get("engine")
        return f"{self.label}, from {maker}" if maker else self.label


def compare(
    left: Side,
    right: Side,
    *,
    limit: float | None = None,
    precision: str | None = None,
    arch: str | None = None,
    renames: Sequence[str] = (),
    allow: Sequence[str] = (),
) -> Judgement:
    """Judge `right` against `left`."""
    expected, actual = left.dump, right.dump
    require_fresh(
        actual, right.label, expected.manifest.get("arch"), expected.manifest.get("input_hash"), left.label
    )
    table, truth, notes = _expectation(expected, left.label, arch)
    facts = {"expected": str(left), "actual": str(right)}
    allowed = [str(each) for each in expected.manifest.get("allow", [])]
    if missing := [each for each in allow if each not in allowed]:
        raise ParityError(
            f"{left.label} was not made with --allow {missing[0]}, and compare has no reference to change.\n"
            "Pass it to parity dump --engine reference, or use parity run --dump."
        )
    if limit is None:
        precision, facts["precision"], floors = _floors(
            expected, left.label, precision, actual.manifest.get("precision")
        )
    else:
        facts["limit"] = f"{limit:g}, as asked"
        floors = dict.fromkeys(truth, Floor(floor := limit / TENSOR_FACTOR, floor, floor))
    if table:  # EXPECTED may hold under an alias what ACTUAL holds under its number
        numbered = table.aliases(name for name, _ in our_names(actual, table, renames))
        truth = {
            name if numbered.get(name) in truth else numbered.get(name, name): v for name, v in truth.items()
        }
        floors |= {numbered[name]: floor for name, floor in floors.items() if name in numbered}
    shapes = {name: value.shape for name, value in truth.items()}
    engine = align(
        actual, shapes, table, Reading(right.label, renames), every_tap="floors" in expected.manifest
    ).shaped(shapes)

    def judge(name: str) -> Row:
        row = measured(
            name, engine.tensors[name], truth[name], floors[name], CEILING if limit is None else math.inf
        )
        if limit is not None and row.limit:
            row.floor, row.limit = None, replace(row.limit, tensor=limit)
        row.accumulated = row.error.tensor if row.error else None
        row.peak = float(np.abs(truth[name]).max(initial=0))
        return row

    rows = tabulate(list(truth), engine.tensors, engine.required, table, judge)
    if table and table.output not in truth:
        rows.append(
            Row(table.output, "fail", description=f"missing from {left.label}, so the output is not judged")
        )
    if table and table.output in truth:
        _judge_blocks(rows, table, left, truth, engine.tensors, precision if limit is None else None)
    mark_echoes(rows, engine.tensors)
    if len({dump.manifest.get("model_hash") for dump in (expected, actual)} - {None}) > 1:
        notes.append("the two dumps were made from different checkpoints")
    case = Case(right.label, rows, notes=notes + engine.notes + coverage(rows))
    excuse = (
        "--limit was given"
        if limit is not None
        else None
        if "skips" in expected.manifest
        else f"{left.label} is of version 1"
    )
    settle(case, replayed=False, excuse=excuse)
    attach_tensors(case, engine.tensors, truth, floors)
    seeded = any(dump.manifest.get("seeded") for dump in (expected, actual))
    hashes = {key: str(value) for key, value in expected.manifest.items() if key.endswith("_hash") and value}
    return Judgement([case], facts, [SEEDED] * seeded, hashes | library_versions(), allowed=allowed)


def _judge_blocks(
    rows: Sequence[Row],
    table: TapTable,
    expected: Side,
    truth: Mapping[str, Array],
    actual: Mapping[str, Array],
    precision: str | None,
) -> None:
    inputs = table.block_inputs({name: value.shape for name, value in truth.items()})
    inputs = {
        block: before for block, before in inputs.items() if not np.array_equal(truth[block], truth[before])
    }
    try:
        stored = expected.dump.manifest.get("work_floors", {}).get(precision, {})
        floors = {block: Change.restored(floor) for block, floor in stored.items()}
        skips = {block: float(effect) for block, effect in expected.dump.manifest.get("skips", {}).items()}
    except (TypeError, ValueError, AttributeError):
        raise ParityError(f"{expected.label} has damaged limits.\nWrite the dump again.") from None

    def expected_work(block: str) -> Array:
        return work(truth, block, truth[inputs[block]])

    measurable = {row.name for row in rows if row.error}
    for row in rows:
        if row.name in floors and {row.name, inputs.get(row.name)} <= measurable:
            found = Change.between(work(actual, row.name, actual[inputs[row.name]]), expected_work(row.name))
            judge_work(row, found, floors[row.name])
    see_without_replay(
        rows, inputs, lambda tap: norm(truth[tap]), lambda block: norm(expected_work(block)), skips, table
    )


def _expectation(
    dump: Dump, path: str, arch: str | None
) -> tuple[TapTable | None, dict[str, Array], list[str]]:
    """The expected tensors in execution order, with their tap table if they are of a known architecture."""
    if lost := [name for name in dump.promised if name not in dump.tensors]:
        raise ParityError(f"{path} lists {lost[0]} and does not hold it.\nWrite the dump again.")
    architecture = ARCHITECTURES.get(arch or dump.manifest.get("arch") or "") or recognise(
        dump.tensors.items()
    )
    if (
        architecture is None
        and "taps" not in dump.manifest
        and any(len(a.taps.ordered(dump.tensors)) == len(dump.tensors) for a in ARCHITECTURES.values())
    ):
        raise ParityError(f"{path} holds taps, and no output tap among them.\nDump the encoder's output too.")
    table = architecture.taps if architecture else None
    if "taps" in dump.manifest:
        try:
            table = TracedTable.restored(dump.manifest["taps"])
        except ValueError:
            raise ParityError(f"{path} has a damaged list of taps.\nWrite the dump again.") from None
    tensors = dict(our_names(dump, table, ()))
    # Tensors under other names are compared too, before the output, whose row comes last.
    order = list(dict.fromkeys([*table.ordered(tensors), *tensors])) if table else list(tensors)
    order.sort(key=lambda name: bool(table and name == table.output))

    def without_batch(name: str, value: Array) -> Array:
        axes = table.axes(name) if table else 2
        return value[0] if value.ndim > axes and len(value) == 1 else value

    notes = (
        [] if table else ["no architecture is known for these names, so every expected tensor is required"]
    )
    return table, {name: without_batch(name, tensors[name]) for name in order}, notes


def _floors(
    dump: Dump, path: str, asked: str | None, declared: str | None
) -> tuple[str, str, dict[str, Floor]]:
    """The precision to judge at, how to say so, and its floors."""
    stored = dump.manifest.get("floors", {})
    if not stored:
        raise ParityError(
            f"{path} holds no limits.\nPass --limit, or make it with parity dump --engine reference, which derives them."
        )
    precision = asked or (declared if declared and declared in stored else "f32")
    if precision not in stored:
        raise ParityError(
            f"{path} holds no limits for {precision}.\nDump it again with --precision {precision}."
        )
    try:
        floors = {name: Floor.restored(stored[precision][name]) for name in dump.tensors}
    except (KeyError, TypeError, ValueError):
        raise ParityError(f"{path} has damaged limits.\nWrite the dump again.") from None
    if not asked and declared not in (None, precision):
        return (
            precision,
            f"f32; the engine declares {declared}, and limits for that need parity dump --precision {declared}",
            floors,
        )
    return precision, precision, floors
