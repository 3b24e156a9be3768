"""What the user has taken out of a check: results, weights, the rest of a graph, or all that follows a tap."""

from collections.abc import Collection, Sequence

from dumps.taps import TapTable
from dumps.traced.features import SCALING, WINDOW
from parity.errors import ParityError
from parity.verdict.account import WEIGHTS
from parity.verdict.align import some

# What is left out beside the keys of results.
REST_OF_GRAPH, TOKENS = "rest-of-graph", "tokens"
AFTER = "all after "  # and then the tap of --until


def until_of(left_out: Collection[str]) -> str | None:
    return next((each.removeprefix(AFTER) for each in left_out if each.startswith(AFTER)), None)


def as_far_as(tap: str, taps: Sequence[str], table: TapTable) -> list[str]:
    """The taps that `tap` is computed from, and then itself."""
    name = table.translate(tap, None)[0] if not table.one_stream else tap  # type: ignore[arg-type]
    if (name := table.aliases(taps).get(name, name)) not in taps or name in table.exact:
        raise ParityError(f"--until {tap} names no tap of floats.\nThe taps are {some(taps, 40)}.")
    return [each for each in taps[: taps.index(name) + 1] if table.feeds(each, name)]


def wanted_results(table: TapTable, left_out: Collection[str]) -> list[str]:
    spelled = {result: (result, table.keys.get(result, result)) for result in table.results}
    keys = [key for _, key in spelled.values()]
    wanted = [result for result, names in spelled.items() if not set(names) & set(left_out)]
    known = (WEIGHTS, REST_OF_GRAPH, TOKENS, WINDOW, SCALING, *keys, *spelled)
    if stray := [each for each in left_out if each not in known and not each.startswith(AFTER)]:
        raise ParityError(f"--leave-out {stray[0]} names no result.\nThe model's are {some(keys)}.")
    if set(wanted) <= set(table.exact):
        raise ParityError("--leave-out leaves no result of floats to judge.\nKeep one at least.")
    return wanted
