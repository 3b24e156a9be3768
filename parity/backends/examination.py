"""The whole kernel check of a program: every node, then why the first bad one is, or else the run that ships."""

import platform
import tempfile
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from parity.backends.runs import Runs, Unrepeatable
from parity.backends.second_look import explained
from parity.backends.uninterrupted import Marks, Uninterrupted
from parity.capture.program import Captured
from parity.departures.kernels import at
from parity.graph.kernels import Kernels
from parity.graph.store import Store
from parity.graph.tensor import is_nan
from parity.progress import waiting
from parity.recordings.recording import NoSecondPass


@dataclass
class Examination:
    kernels: Kernels
    graphs: int = 0  # that the program ran
    checked: int = 0  # of those
    uninterrupted: list[str] = field(default_factory=list)  # what that run showed
    lacking: str = ""  # why no pass can be given, and on its next line what to do

    @property
    def verdict(self) -> str:
        return "fail" if self.kernels.findings else "inconclusive" if self.lacking else "pass"


def examine(captured: Captured, most: int | None = None, machine: str = platform.machine()) -> Examination:
    """With `most`, the program is ended after so many graphs."""
    found, marks, spoilt = Examination(kernels := Kernels(machine=machine)), {}, False
    with tempfile.TemporaryDirectory(prefix="parity-") as folder:
        runs, tries_again = Runs(captured, Store(Path(folder))), captured.tries_again
        with waiting("checking each kernel"):
            for met in runs.first(most):
                before, outputs = len(kernels.findings), met.run(kernels)
                new = kernels.findings[before:]
                if tries_again and new and new[0].is_overflow:  # the program drops this graph too
                    tries_again, kernels.findings, kernels.first_nan = False, kernels.findings[:before], None
                    continue
                marks[met.graph.number] = met.mark(outputs)
                spoilt |= bool(kernels.first_nan) and any(
                    is_nan(each, not runs.can_choose_stops).any() for each in outputs.values()
                )
                if kernels.findings:
                    break
        found.graphs, found.checked = runs.count, len(marks)
        if spoilt and kernels.first_nan:
            source = (
                "comes from {}, whose kernel is right" if runs.can_choose_stops else "that was kept is in {}"
            )
            found.lacking = (
                f"the first NaN {source.format(at(kernels.first_nan))}, and nothing that it reaches can be judged.\n"
                "Look at that node's inputs, and at the model file."
            )
        elif kernels.unchecked or not kernels.count:
            found.lacking = _unchecked(kernels)
        rest = follow_up(runs, kernels, () if found.lacking or kernels.count == 1 else marks, marks)
    found.uninterrupted, found.lacking = rest.said, found.lacking or rest.lacking
    return found


def follow_up(runs: Runs, kernels: Kernels, numbers: Collection[int], checked: Marks) -> Uninterrupted:
    """After every node has been read once. `numbers` are the graphs whose uninterrupted run is in doubt."""
    rest = Uninterrupted(runs, kernels)
    if kernels.findings and runs.can_choose_stops:
        with waiting("running it again, to see why"):
            kernels.findings[0] = explained(kernels.findings[0], runs)
    elif numbers and not kernels.findings:
        try:
            rest.check(numbers, checked)
        except (NoSecondPass, Unrepeatable) as error:
            rest.lacking = str(error)
    return rest


def _unchecked(kernels: Kernels) -> str:
    if not kernels.unchecked:
        return "its graphs compute nothing.\nCheck that the command runs the model."
    count = len(kernels.unchecked)
    return (
        f"{count:,} node{'s' * (count > 1)} cannot be computed here; the first is {at(kernels.unchecked[0])}.\n"
        "All others are right. A custom node can say what it computes, with ggml_parity_describe."
    )
