"""`--deep`: known faults that are smaller than the engine's rounding.

A fault has a direction, and noise has none. The engine's error is fitted to each fault's direction: the
coefficient is 1 where the fault is present and 0 where it is not. Honest runs give each coefficient's spread.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from dumps.format import Array
from dumps.reference.ops import Op, Place
from parity.faults import allowances
from parity.faults.catalogue import CATALOGUE
from parity.faults.fault import Hypothesis
from parity.replay.replay import Replay
from parity.verdict.align import some
from parity.verdict.limits import as_rows
from parity.verdict.result import DEEP, Cause, Row

HONEST_RUNS = 6
SPREADS = 5  # a coefficient counts when it is this many spreads from 0
_PRESENT = (0.5, 2.0)  # and when it is of about the fault's own size
_NOTHING = 3e-7  # a direction under this share of the tap is float32's own noise


@dataclass(frozen=True)
class Fit:
    """Sums from which coefficients follow. Those of several taps add up."""

    gram: Array  # [faults, faults]
    engine: Array  # [faults]
    honest: Array  # [runs, faults]
    noise: Array  # the squared error of the engine, and the mean of that of the honest runs

    def __add__(self, other: "Fit") -> "Fit":
        return Fit(
            *(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    def without(self, fault: int) -> "Fit":
        """What is left once one direction is taken out of everything."""
        along = self.gram[fault] / self.gram[fault, fault]
        gram = self.gram - np.outer(along, self.gram[fault])
        gram[np.diag_indices_from(gram)] *= np.diag(gram) > 1e-3 * np.diag(self.gram)
        noise = self.noise - [self.engine[fault] ** 2 / self.gram[fault, fault], 0]
        honest = self.honest - np.outer(self.honest[:, fault], along)
        return Fit(gram, self.engine - along * self.engine[fault], honest, noise)

    @property
    def coefficients(self) -> Array:
        return np.asarray(self.engine / self._sizes)

    @property
    def inflation(self) -> Array:
        """How many times wider the honest runs' spread is than if every value were rounded apart."""
        return np.asarray(np.sqrt(np.square(self.honest).mean(axis=0) / self._sizes))

    def spreads(self, inflation: Array | float = 1.0) -> Array:
        louder = max(1.0, float(np.sqrt(max(self.noise[0], 0) / self.noise[1])))
        return np.asarray(louder * np.fmax(np.fmax(self.inflation, inflation), 1) / np.sqrt(self._sizes))

    @property
    def _sizes(self) -> Array:
        return np.where(np.diag(self.gram) > 0, np.diag(self.gram), np.nan)


def seek(replay: Replay) -> str:
    """Fail each passing row that has such a fault. Returns a line on what could be told."""
    candidates = list(_candidates(replay.model.operations(replay.request)))
    rows = [row for row in replay.rows[replay.table.one_stream :] if row.status == "pass" and row.floor]
    fits = dict(_fits(replay, rows, candidates)) if rows and candidates else {}
    if not fits:
        return f"{DEEP} found nothing to search"
    with np.errstate(all="ignore"):
        whole = sum(list(fits.values())[1:], next(iter(fits.values())))
        # One tap's few honest runs may agree by chance, so none is trusted to be steadier than is usual.
        inflations = np.square([fit.inflation for fit in fits.values()])
        usual = np.sqrt(np.nansum(inflations, axis=0) / np.isfinite(inflations).sum(axis=0))
        # Ports repeat a mistake in every layer, and all the layers together show it best.
        shared = list(_found(whole, usual, candidates))
        for row in (row for row in rows if row.name in fits):
            fit = fits[row.name]
            here = [(k, fit.coefficients[k], fit.spreads(usual)[k]) for k, _, _ in shared]
            everywhere = [
                each
                for each, local in zip(shared, here, strict=True)
                if local[1] > each[1] / 2 - 2 * local[2] and local[1] > each[1] / 4
            ]
            for k, _, _ in everywhere:
                fit = fit.without(k)
            found = [(*each, "") for each in everywhere] + [
                (*each, row.name) for each in _found(fit, usual, candidates)
            ]
            if found:
                _fail(row, found, candidates)
        told = whole.spreads(usual) * SPREADS < 1
    seen = dict.fromkeys(each.fault.name for each, can in zip(candidates, told, strict=True) if can)
    untold = list(dict.fromkeys(each.fault.name for each in candidates if each.fault.name not in seen))
    return f"{DEEP} could have seen: {some(list(seen)) or 'nothing more'}" + (
        f"; too small to tell here: {some(untold)}" if untold else ""
    )


def _candidates(ops: dict[Place, Op]) -> Iterator[Hypothesis]:
    for fault in (fault for fault in CATALOGUE if fault.deep):
        if blank := next(fault.places(ops), None):
            yield from (replace(blank, value=value) for value in fault.usual(blank.op))


def _fits(replay: Replay, rows: Sequence[Row], candidates: Sequence[Hypothesis]) -> Iterator[tuple[str, Fit]]:
    passes, request, precision = replay.passes, replay.request, replay.precision
    plain = passes.unrounded(request, ())
    faulty = [passes.unrounded(request, [each.edit]) for each in candidates]
    honest = [passes.honest(request, precision)]
    honest += [passes.varied(request, precision, seed) for seed in range(1, HONEST_RUNS)]
    for name in (row.name for row in rows):
        expected = as_rows(replay.expected[name])
        noise = np.stack([(as_rows(run[name]) - expected).astype(np.float32) for run in honest])
        # Each value is weighed by how steady its frame and its channel are in honest runs.
        power = np.square(noise, dtype=np.float64).mean(axis=0)
        if not power.any():
            continue
        by_frame = power.mean(axis=1, keepdims=True) + 1e-3 * power.mean()
        by_channel = (power / by_frame).mean(axis=0)
        weights = 1 / np.sqrt(by_frame * (by_channel + 1e-3 * by_channel.mean()))
        directions = np.stack([as_rows(run[name] - plain[name]) for run in faulty])
        directions *= (np.linalg.norm(directions, axis=(1, 2)) > _NOTHING * np.linalg.norm(expected))[
            :, None, None
        ]
        error = as_rows(replay.engine.tensors[name]) - expected
        directions, noise, error = (
            (each * weights).astype(np.float32).reshape(-1, weights.size)
            for each in (directions, noise, error)
        )
        loudness = [np.square(each).sum(dtype=np.float64) / len(each) for each in (error, noise)]
        sums = directions @ directions.T, directions @ error[0], noise @ directions.T, loudness
        yield name, Fit(*(np.array(each, np.float64) for each in sums))


def _found(fit: Fit, usual: Array, candidates: Sequence[Hypothesis]) -> Iterator[tuple[int, float, float]]:
    """Each fault's index, coefficient and spread, the clearest first."""
    for _ in candidates:
        coefficients, spreads = fit.coefficients, fit.spreads(usual)
        sized = (_PRESENT[0] <= coefficients) & (coefficients <= _PRESENT[1])
        clear = np.flatnonzero(sized & (coefficients >= SPREADS * spreads))
        if not len(clear):
            return
        explains = coefficients**2 * np.diag(fit.gram)
        # Directions that differ only in size, such as more or fewer rows of padding, explain alike.
        alike = [k for k in clear if explains[k] > 0.98 * explains[clear].max()]
        best = int(min(alike, key=lambda k: abs(np.log(coefficients[k]))))
        yield best, float(coefficients[best]), float(spreads[best])
        fit = fit.without(best)


def _fail(row: Row, found: Sequence[tuple[int, float, float, str]], candidates: Sequence[Hypothesis]) -> None:
    hypotheses = [candidates[k] for k, *_ in found]
    fits = ", ".join(f"{coefficient:.2f} +- {spread:.2f}" for _, coefficient, spread, _ in found)
    row.status, row.description = "fail", "within its limit, but its error points the way of a known fault"
    row.cause = Cause(
        ", and ".join(map(str, hypotheses)),
        f"fitted at {fits}, where 1 is present and 0 absent",
        [each.fault.name for each in hypotheses],
        [allowances.id_of(each, tap) for each, (*_, tap) in zip(hypotheses, found, strict=True)],
    )
