"""The one way from a dump to a case, whatever it is held against."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from dumps import Dump
from dumps.format import Array
from dumps.taps import TapTable
from parity.verdict.account import BLOCKS, LIMITS, RESULTS, UNTAPPED
from parity.verdict.align import Aligned, TapNames, align, some
from parity.verdict.blocks import WorkError, judge_work, room, unseen_blocks, work
from parity.verdict.limits import Floor
from parity.verdict.result import Case, Row
from parity.verdict.rows import identical, measured, tabulate
from parity.verdict.scope import as_far_as, until_of, wanted_results

# No order of sums in float32 lands this far from the truth, unless the truth is that of another computation.
_MOST_IN_FLOAT32 = 1e-3


class Expected:
    """What an engine's taps are held against: upstream replayed on them, a stored dump, or a golden."""

    table: TapTable
    taps: Sequence[str]  # in order
    shapes: Mapping[str, tuple[int, ...]]
    masks: Mapping[str, Array]  # where taps have mask values
    blocks: Mapping[str, str]  # each block's tap, and the tap that it reads
    notes: Sequence[str] = ()
    every_tap = True  # the model has no others
    replays = False  # each step starts from the engine's own taps
    remedies: Sequence[str] = ()  # for a check that proves too little, beside more taps and a finer precision

    def meet(self, engine: Aligned) -> Aligned:
        """Get ready to judge these tensors, and return them as `Aligned.shaped` does."""
        raise NotImplementedError

    def row(self, name: str, actual: Array) -> Row:
        raise NotImplementedError

    def work(self, block: str, actual: Array) -> tuple[WorkError, WorkError] | None:
        """The error of what a block adds to the stream, and its floor, if those can be told."""
        raise NotImplementedError

    def skip_effects(
        self, skipped: Sequence[str], at: Row, rows: Sequence[Row]
    ) -> Iterable[tuple[str, Row, float]]:
        """How far skipping each block moves `at`, or another of `rows`, at least."""
        raise NotImplementedError

    def accumulated_floor(self, name: str) -> Floor:
        raise NotImplementedError

    def float32_errors(self) -> Mapping[str, float]:
        """How far upstream itself, with nothing rounded further, lands from the truth."""
        raise NotImplementedError

    def lacking(self, engine: Aligned, rows: Sequence[Row]) -> Mapping[str, str]:
        """The claims that it holds too little to show."""
        return {}


@dataclass(frozen=True)
class Untapped:
    """The engine's results with no taps, which can switch fusions off. None if it runs in one way only."""

    dump: Dump | None = None
    exact: bool = False  # it promises the same bits


def judge(
    expected: Expected, dump: Dump, names: TapNames, untapped: Untapped | None, leave_out: Sequence[str] = ()
) -> Case:
    """The case shows every claim but that of the weights, which are no part of a dump."""
    table, case = expected.table, Case(names.label)
    results = wanted_results(table, leave_out)
    found = align(dump, expected.taps, table, names, expected.every_tap)
    unwanted = table.results.keys() - results
    if until := until_of(leave_out):
        ported = as_far_as(until, expected.taps, table)
        results, unwanted = ported[-1:], set(expected.taps) - set(ported)
        found.required |= set(results)
    kept = {name: value for name, value in found.tensors.items() if name not in unwanted}
    engine = expected.meet(replace(found, tensors=kept, required=found.required - unwanted))

    def row(name: str) -> Row:
        judged = expected.row(name, engine.tensors[name])
        flaw = engine.flaws.get(name)
        return replace(judged, status="fail", description=flaw) if flaw else judged

    rows = case.rows = tabulate(expected.taps, engine, table, row)
    measurable = {row.name for row in rows if row.error}
    for each in rows:
        if {each.name, before := expected.blocks.get(each.name, "")} <= measurable and (
            measures := expected.work(each.name, work(engine.tensors, each.name, engine.tensors[before]))
        ):
            judge_work(each, *measures)
    for later in [] if expected.replays else [each for each in rows if each.status == "fail"][1:]:
        later.follows = later.name in engine.tensors  # it may be the first one's echo
    case.notes = [*expected.notes, *engine.notes]
    if (held := len(engine.tensors)) < len(rows) - len(unwanted):
        case.notes.append(
            f"the dump holds {held} of {len(rows)} taps; each row also covers the absent ones before it"
        )

    right = [row.name for row in rows if row.status == "pass" and row.name not in table.constants]
    if (
        right
        and case.failed
        and all(row.name not in engine.tensors and row.name not in table.constants for row in case.failures)
    ):
        stops = f"it is right as far as {right[-1]}; if it is not finished yet, pass --until {right[-1]}"
        case.remedies += [stops] if set(results).isdisjoint(engine.tensors) else []
    if not case.failed:
        find_what_shows(expected, rows, results)
        if untapped and untapped.dump:
            case.rows = rows + _untapped_rows(expected, engine, untapped, names, results)
    if not case.failed:
        case.account.lacking |= expected.lacking(engine, rows)
        _enter_claims(case, expected, results, untapped)
    return case


def find_what_shows(expected: Expected, rows: Sequence[Row], results: Collection[str]) -> None:
    """For each block that a result depends on, the share of its work that a fault needs to be caught."""
    table = expected.table
    reached = expected.taps[: 1 + max(map(expected.taps.index, results))]
    needed = [
        each
        for each in expected.blocks
        if each in reached and any(table.feeds(each, result) for result in results)
    ]
    for at, group in unseen_blocks(rows, needed, table):
        by_name = {row.name: row for row in group}
        for block, seen_at, effect in expected.skip_effects(list(by_name), at, rows):
            share = room(seen_at) / effect if effect else float("inf")
            by_name[block].catches = min(share, by_name[block].catches or share)
    judged = [row.name for row in rows if row.error and row.name not in table.exact]
    for row in rows:
        if row.name in needed and not any(table.feeds(row.name, tap) for tap in judged):
            row.catches = float("inf")


def _untapped_rows(
    expected: Expected, tapped: Aligned, untapped: Untapped, names: TapNames, results: Sequence[str]
) -> list[Row]:
    """Each result against the same with taps, which the other rows have judged."""
    assert untapped.dump
    found = Aligned({}, set())
    if untapped.dump.tensors:
        found = align(untapped.dump, expected.taps, expected.table, names)
        found = found.shaped(expected.shapes, expected.masks)
    rows = []
    for result in results:
        usual = tapped.tensors[result]
        if result not in found.tensors or result in found.flaws:
            rows.append(Row(result, "fail", description=found.flaws.get(result, "it is missing with none")))
        elif untapped.exact:
            rows.append(identical(result, found.tensors[result], usual))
        elif result in expected.table.exact:
            rows.append(expected.row(result, found.tensors[result]))
        else:
            rows.append(measured(result, found.tensors[result], usual, expected.accumulated_floor(result)))
    return list(map(as_untapped, rows))


def as_untapped(row: Row) -> Row:
    said = row.description and f"the result depends on the choice of taps: {row.description}"
    return replace(row, name=f"{row.name} (untapped)", description=said, covers=[])


def _enter_claims(case: Case, expected: Expected, results: Sequence[str], untapped: Untapped | None) -> None:
    rows, account = case.rows, case.account
    remedies = ["dump more taps"] if any(row.status == "skipped" for row in rows) else []
    remedy = ", or ".join([*remedies, "use a finer --precision", *expected.remedies])
    remedy = f"{remedy[0].upper()}{remedy[1:]}."

    judged = {row.name for row in rows if row.error}
    absent = some([result for result in results if result not in judged])
    account.enter(RESULTS, some(results), unless=absent and f"{absent} was not judged.")

    for name, error in expected.float32_errors().items():
        if name in judged and not error <= _MOST_IN_FLOAT32:
            account.lacking[LIMITS] = (
                f"at {name}, upstream in plain float32 is {error:.2g} from upstream in float64, which no rounding "
                "explains, so that is no floor. Look there for a branch on the type, a difference of large values, or "
                "rows that are all padding; or use another input."
            )
            break
    noisy = some([row.name for row in rows if row.status == "inconclusive"])
    why = f"at {noisy}, even honest runs land too far from the truth to tell a fault. {remedy}"
    account.enter(LIMITS, f"{len(judged)} taps are within theirs", unless=noisy and why)

    faintest = max(rows, key=lambda row: row.catches or 0)
    why = f"this check could not have seen a skipped block, such as that of {faintest.name}. {remedy}"
    evidence = f"each of {sum(row.catches is not None for row in rows)} would have been"
    account.enter(BLOCKS, evidence, unless=why if (faintest.catches or 0) >= 1 else None)
    if untapped:
        account.enter(UNTAPPED, "it was run both ways" if untapped.dump else "it runs in one way only")
