"""What a program really computes: each kernel against float64, and the output of a run that nothing interrupts."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from dumps import Dump
from dumps.format import Array
from dumps.taps import conform
from parity.backends.examination import follow_up
from parity.backends.runs import Runs
from parity.capture.again import run_again
from parity.capture.decoding import Tokens
from parity.capture.program import Captured
from parity.departures.kernels import at, in_short, told
from parity.errors import ParityError
from parity.graph.flow import Flow, Graph
from parity.graph.kernels import Kernels
from parity.graph.rounding import as_a_kernel
from parity.graph.store import Store, mark
from parity.graph.values import Compute, Value, ancestry, evaluate, exactly
from parity.match.in_graphs import InGraphs
from parity.progress import waiting
from parity.recordings.recording import Recording
from parity.verdict.account import UNTAPPED
from parity.verdict.judge import as_untapped
from parity.verdict.limits import floors_of
from parity.verdict.precision import coarsest
from parity.verdict.result import Case, Problem, Row
from parity.verdict.rows import identical, measured

KERNELS, STEPS = "kernels", "steps"  # claims that a graph's case owes too, and a decoder's
_TOO_NOISY = (
    "with no taps, even honest runs land too far from one another to tell a fault. Use a finer weight type."
)


@dataclass(frozen=True)
class Shipping:
    """An engine on one input, as it ships."""

    captured: Captured
    identity: str  # of the engine and its settings
    results: Dump | None = None  # as its own interface gives them, if it has one
    exact: bool = False  # it promises the same bits however it is run


def judge_real_run(case: Case, program: Shipping, store: Store, found: InGraphs, least: str) -> Dump:
    """Returns the real results."""
    if not found.results:
        return Dump({})
    values, flow, kernels = found.result_values, found.flow, Kernels(least)
    captured, recorded = program.captured, isinstance(program.captured, Recording)
    if isinstance(captured, Recording):
        kernels.machine = captured.file.machine
        if not case.failed and not all(each in flow.graphs[each.graph].results for each in values):
            raise ParityError(
                "the recording has only some rows of the model's output, as its graph goes on from there.\n"
                "Flag that tensor with ggml_set_output, or pass the program as --capture."
            )
    with waiting("checking each kernel"):
        tapped = found.results_of(run_again(program.captured, flow, store, values, kernels))
    if case.failed or kernels.findings:
        look_further(captured, store, flow, kernels, ())
        add_kernels(case, kernels)
        return tapped
    if program.results:
        untapped = program.results
    elif (
        not recorded
        and flow.results.real.keys() >= set(values)
        and not any(node.is_opaque for graph in flow.graphs for node in graph.nodes)
    ):
        untapped = found.results_of(flow.results.real)
    else:
        with waiting("running the engine with no taps"):
            untapped = found.results_of(run_again(program.captured.uninterrupted(), flow, store, values))
    if not recorded and mark(*(untapped.tensors[name] for name in tapped.tensors)) != mark(
        *tapped.tensors.values()
    ):
        look_further(captured, store, flow, kernels, values)
    add_kernels(case, kernels)
    if recorded and kernels.unchecked:
        case.account.lacking[KERNELS] = (
            f"the recording lacks inputs of {at(kernels.unchecked[0])}. Record it again."
        )
    add_untapped(case, found, tapped.tensors, untapped.tensors, kernels.precision, program.exact)
    return untapped


def judge_real_steps(
    case: Case, captured: Captured, store: Store, found: InGraphs, least: str, tokens: Tokens
) -> None:
    """Near a tie, the run that is read node by node may choose another token. The two are compared up to there."""
    values, kernels = found.result_values, Kernels(least)

    def same_tokens(before: Graph, now: Graph) -> bool:
        return tokens.of(before) == tokens.of(now)

    with waiting("checking each kernel"):
        tapped = run_again(captured, found.flow, store, values, kernels, same_tokens)
    untapped = found.flow.results.real
    if not all(each in untapped for each in values):
        untapped = run_again(captured, found.flow, store, values, same_input=same_tokens)
    both = [each for each in tapped if each in untapped]
    doubted = [each for each in both if not case.failed and mark(tapped[each]) != mark(untapped[each])]
    look_further(captured, store, found.flow, kernels, doubted)
    add_kernels(case, kernels)
    if not case.failed:
        # Where either run has no value for a step, both get the same.
        either = {each: untapped.get(each, tapped.get(each, np.ones(each.shape))) for each in values}
        read, shipped = (found.results_of(each).tensors for each in (either | tapped, either))
        add_untapped(case, found, read, shipped, kernels.precision, exact_bits=False)


def rounds_more_than_asked(case: Case, asked: str | None, of_the_weights: str) -> bool:
    """Whether it may. The graph is blind to rounding, so then the real taps must pass too."""
    return bool(asked and case.rounds and (asked == "f32" or coarsest([asked, of_the_weights]) != asked))


def look_further(
    captured: Captured, store: Store, flow: Flow, kernels: Kernels, doubted: Iterable[Value]
) -> None:
    """Why a node was wrong; or else the fused kernels behind results that have other bits when untapped."""
    runs, given = Runs(captured, store), flow.taken_as_real
    for graph in flow.graphs:
        runs.learn(graph)
    follow_up(runs, kernels, {each.graph for each in ancestry(doubted, given) if each not in given}, {})


def add_kernels(case: Case, kernels: Kernels) -> None:
    case.account.enter(KERNELS, f"{kernels.count} nodes were held to float64")
    case.problems += [Problem("kernel", told(each)) for each in kernels.findings]
    case.facts[KERNELS], case.devices = in_short(kernels), [each for each in kernels.devices if each]
    case.rounds = any(each.rounding for each in kernels.summary.values())
    case.kernel_room = max((each.limit for each in kernels.summary.values()), default=None)


def add_untapped(
    case: Case,
    found: InGraphs,
    tapped: Mapping[str, Array],
    untapped: Mapping[str, Array],
    least: str,
    exact_bits: bool,
) -> None:
    """The kernels have shown the results that were read node by node. Equal bits need no more."""
    rows, floors = list[Row](), None
    for name, usual in tapped.items():
        own = conform(untapped.get(name, np.zeros(0)), usual.shape)[0]
        row = identical(name, own, usual)
        if row.status == "fail" and not exact_bits:
            with waiting("finding how far its own rounding moves the graph"):
                floors = floors or floors_of(
                    [_results(found, partial(as_a_kernel, least=least))], _results(found, exactly)
                )
            row = measured(name, own, usual, floors[name])
        rows.append(as_untapped(row))
    case.rows = case.rows + rows
    noisy = any(row.status == "inconclusive" for row in rows)
    case.account.enter(UNTAPPED, "it was run both ways", _TOO_NOISY if noisy else None)


def _results(found: InGraphs, compute: Compute) -> Mapping[str, Array]:
    """On the program's own weights."""
    wanted: set[Value] = set(found.result_values)
    values = evaluate(wanted, found.flow.taken_as_real, compute)
    return found.results_of({value: array for value, array in values if value in wanted}).tensors
