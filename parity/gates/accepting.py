"""`accept`: what of an engine's own output may go into a golden. A bug frozen there would pass for ever."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from dumps import Dump, DumpError
from dumps.taps import TapTable
from parity.causes.budget import Budget
from parity.errors import EngineCrash, ParityError
from parity.gates import staleness
from parity.gates.config import Entry
from parity.gates.golden import FrozenInput, Golden, Window
from parity.gates.prepared import PreparedCase
from parity.gates.staleness import Pair
from parity.gates.trial import Trial
from parity.inputs.clip import Clip
from parity.reports import summary
from parity.reports.findings import allow_ids
from parity.reports.format import printable
from parity.runs.against_replay import AgainstReplay
from parity.runs.explain import explain
from parity.runs.run import Session, task_of
from parity.verdict.account import WEIGHTS
from parity.verdict.align import align
from parity.verdict.describe import unusable
from parity.verdict.judge import find_what_shows
from parity.verdict.precision import allowed, with_f16_sums
from parity.verdict.result import Case
from parity.verdict.scope import wanted_results
from parity.verdict.stored_taps import as_its_own

IF_MEANT = "If that is meant, run parity freeze --accept-changes."
_NEVER_MEANT = "step-skipped"  # an allowance that is not offered


class NotFrozen(Exception):
    """The file or the engine is wrong, which is a failure of parity and not of usage."""

    def __init__(self, entry: Entry, why: str, *details: str) -> None:
        lines = [f"FAIL: {entry.name}: {why}, so nothing was frozen", *(f"  {line}" for line in details)]
        super().__init__("\n".join(map(printable, lines)))


@dataclass(frozen=True)
class AcceptedOutput:
    """Inputs whose taps, from the accepted one on, are the engine's."""

    inputs: list[FrozenInput]
    precision: str
    deviating: list[str]  # the steps, in order
    advice: list[str]


def unchecked(why: str, agreed: bool) -> str:
    """For output of the engine's that is about to be replaced with no comparison."""
    if not agreed:
        raise ParityError(
            f"the engine cannot be held to its frozen output, since {why}.\n"
            "To freeze what it computes now, run parity freeze --accept-changes."
        )
    return f"took the engine's output unchecked, since {why}"


def change_since(old: Golden, prepared: PreparedCase, clips: Sequence[Clip], agreed: bool) -> str | None:
    """How the engine differs from its own output in `old`. Unless that is `agreed`, it is refused."""
    entry = prepared.entry
    pairs = staleness.paired(prepared, old, clips)[0] if old.origin["arch"] == entry.job["arch"] else []
    if not pairs:
        return unchecked("the golden holds none of the case's inputs for this model", agreed)
    try:
        cases = Trial(prepared, old, pairs).cases({}, {})
    except DumpError as error:
        return unchecked(str(error).splitlines()[0].rstrip("."), agreed)
    for each in cases:
        each.account.enter(WEIGHTS, "freeze checks them itself")
    case = summary.worst_first(cases)[0]
    if case.passed:
        return None
    if case.problems and not case.rows:
        raise EngineCrash(case.problems[0].message)
    change = f"on {case.name}, {summary.one_line(case)}"
    if not agreed:
        find = f"to find the cause: {entry.command_line(case.command)}"
        raise NotFrozen(entry, "the engine no longer computes what was accepted", change, find, IF_MEANT)
    return f"took in a change of the engine's own output: {change}"


def own_output(prepared: PreparedCase, pairs: Sequence[Pair], weights: str, whole: bool) -> AcceptedOutput:
    """Replay the engine, and take its output where that is safe. `whole`: these are all the case's inputs."""
    entry, job = prepared.entry, prepared.entry.job
    model = prepared.reference.hooked(prepared.file).on(pairs[0][0].source)
    taps, table = model.taps, model.architecture.taps
    assert entry.accept
    first = table.aliases(taps).get(entry.accept.tap, entry.accept.tap)
    if first not in taps:
        raise ParityError(
            f"accept names {entry.accept.tap!r}, which is no tap.\nThe taps are {', '.join(taps)}."
        )
    spans: dict[str, list[str]] = {}  # each deviating step, with the absent taps that it covers
    inputs, advice = [], list[str]()
    with prepared.engine.started(
        task_of(prepared.reference, prepared.file, with_f16_sums(job["precision"]))
    ) as engine:
        precision, _ = allowed(job["precision"], engine.info.declared, weights, frozen=True)
        against = AgainstReplay(
            prepared.reference, prepared.file, precision, None, job.allow, job.left_out, False, False
        )
        session = Session(engine, against, job.command_line)
        for clip, truth in pairs:
            windows = []
            for (case, single), window in zip(session.windows(clip), truth.windows, strict=True):
                if single is None:
                    raise EngineCrash(case.problems[0].message)
                windows.append(_own(prepared, first, single.dump, window, truth.taps or table))
                for replay in (each.replay() for each in against.failures):
                    find_what_shows(replay, replay.rows, replay.table.results)
                explain(against.failures, Budget(job["cause_budget"] if whole and not spans else 0))
                advice = advice or _line_to_paste(case, job.allow)
                taps = [row.name for row in case.rows]  # a traced model's dump may add some
                before = list(takewhile(first.__ne__, taps))
                _require_a_known_start(entry, case, before, table.constants, advice)
                spans |= {row.name: row.covers for row in case.failures}
            inputs.append(replace(truth, windows=windows))
    steps = [name for name in taps if name in spans]
    if whole and steps and first not in (start := [*spans[steps[0]], steps[0]]):
        raise ParityError(
            f"the engine does not deviate at {first}, but only from {start[0]} on.\n"
            + "\n".join([f'If that is the deviation that you mean, accept tap = "{start[0]}".', *advice])
        )
    return AcceptedOutput(inputs, precision.name, steps, advice)


def _line_to_paste(case: Case, allowed_so_far: Sequence[str]) -> list[str]:
    causes = [row.cause for row in case.failures]
    if not causes or not all(cause and cause.ids for cause in causes):
        return []
    ids = dict.fromkeys([*allowed_so_far, *allow_ids(case.failures).split(",")])
    named = "; ".join(dict.fromkeys(cause.text for cause in causes if cause))
    if any(each.startswith(_NEVER_MEANT) for each in allow_ids(case.failures).split(",")):
        return [f"The cause: {named}."]
    return [
        f"The deviation has a name: {named}. If it is meant, replace accept with this line, which lets in nothing else:",
        f"allow = {json.dumps(list(ids))}",
    ]


def _require_a_known_start(
    entry: Entry, case: Case, before: Sequence[str], constants: Collection[str], advice: Sequence[str]
) -> None:
    """`before` is the taps that come before the accepted one."""
    assert entry.accept
    tap = entry.accept.tap
    for row in case.failures:
        if row.name in before:
            why = f"the engine deviates at {row.name}, before the accepted {tap}"
            find = f"to find the cause: {entry.command_line(case.command)}"
            raise NotFrozen(entry, why, str(row.cause or row.description), find, *advice)
        if earlier := [name for name in row.covers if name in before and name not in constants]:
            raise ParityError(
                f"the deviation cannot be shown to start at {tap}: the dump lacks the taps from {earlier[0]} to "
                f"{earlier[-1]}, and it may be in any of them.\n"
                + "\n".join([f"Have the engine dump {earlier[-1]} too.", *advice])
            )
    if blind := next((row for row in case.rows if row.catches is not None and row.catches >= 1), None):
        raise ParityError(
            f"the engine's output cannot be accepted: it cannot be told from one with the block of {blind.name} "
            "skipped.\n"
            + "\n".join(["Check that this block runs, and dump the taps on either side of it.", *advice])
        )


def _own(prepared: PreparedCase, first: str, dump: Dump, truth: Window, table: TapTable) -> Window:
    names = list(truth)
    left_out = table.results.keys() - wanted_results(table, prepared.entry.job["leave_out"])
    shapes = {name: tap.value.shape for name, tap in truth.items()}
    masks = {name: tap.mask for name, tap in truth.items() if tap.mask is not None}
    engine = align(dump, shapes, table, prepared.engine.info.names).shaped(shapes, masks)
    window = dict(truth)  # absent taps stay, as aliases such as encoders_mid count on the whole stack
    for name in names[names.index(first) :]:
        value = engine.tensors.get(name)
        if name in table.exact or (value is None and (name not in engine.required or name in left_out)):
            continue
        if value is None or (flaw := unusable(value, value.shape or (1,))):
            problem = "it is missing" if value is None else flaw
            raise ParityError(f"the engine's {name} cannot be accepted: {problem}.\nFix that first.")
        window[name] = as_its_own(truth[name], name, engine.tensors)
        if (added := window[name].work) and added.sketch is not None and not added.sketch.any():
            raise ParityError(
                f"the engine's {name} cannot be accepted: its block is skipped.\nFix that first."
            )
    return window
