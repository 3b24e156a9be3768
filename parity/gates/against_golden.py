"""A dump against a golden."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from dumps.taps import TapTable
from parity.errors import ParityError
from parity.gates.golden import VERSION, Window
from parity.inputs.clip import Clip
from parity.match.outputs import Matched
from parity.match.targets import SketchedTargets
from parity.verdict.align import TapNames
from parity.verdict.judge import Untapped, judge
from parity.verdict.precision import Precision
from parity.verdict.result import Case
from parity.verdict.sketch import Sketch
from parity.verdict.stored_taps import StoredTaps, StoredWork


@dataclass(frozen=True)
class AgainstGolden:
    windows: Mapping[str, tuple[TapTable, Window]]  # by the digest of their input
    precision: Precision
    leave_out: Sequence[str] = ()
    own_precision: str | None = None
    version: int = VERSION

    def targets(self, clip: Clip) -> SketchedTargets:
        table, window = self.windows[clip.digest]
        sketches = {name: tap.value for name, tap in window.items() if isinstance(tap.value, Sketch)}
        return SketchedTargets(table, {name: each.shape for name, each in sketches.items()}, sketches)

    def judge(
        self, clip: Clip, matched: Matched, names: TapNames, untapped: Untapped | None, minor: bool = False
    ) -> Case:
        table, window = self.windows[clip.digest]
        if not {self.precision.key, self.precision.name} & window[table.output].floors.keys():
            raise ParityError(
                f"the golden holds no limits for {self.precision.name}, which the engine declares.\n"
                "Set `precision` in the case, and run parity freeze."
            )
        # Which it does not list.
        blocks = table.block_inputs(self.targets(clip).shapes) if self.version == 1 else {}
        window = window | {
            block: replace(window[block], work=StoredWork(before)) for block, before in blocks.items()
        }
        expected = StoredTaps(table, window, self.precision)
        expected.own_precision, expected.renewal = self.own_precision, "run parity freeze"
        if self.version == 1:
            expected.remedies = [*expected.remedies, "run parity freeze, as the golden is of version 1"]
        case = judge(expected, matched.dump, names, untapped, self.leave_out)
        case.profiles = expected.profiles
        return case
