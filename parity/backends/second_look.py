"""Why a node was wrong: its kernel, an input that something overwrote, or chance. Another run tells them apart."""

import contextlib
from dataclasses import replace

from dumps.format import Array
from parity.backends.runs import Runs, Through, Unrepeatable
from parity.errors import EngineCrash
from parity.graph.kernels import Finding
from parity.graph.store import mark
from parity.graph.tensor import Tensor
from parity.graph.values import Node
from parity.graph.watching import Real, Running, bytes_of

_NEAR = 64  # nodes before the reader, after each of which its inputs are read


class _Guard(Through):
    """Sees whether a node's inputs stay as they were written."""

    def __init__(self, live: Running, index: int) -> None:
        super().__init__(live)
        self.reader = live.nodes[index] if index < len(live.nodes) else None
        self._places, self._index = {each: place for place, each in enumerate(live.nodes)}, index
        self._sources = [each for each in self.reader.sources if each and each.size] if self.reader else []
        self._marks = {each: self._mark(each) for each in self._sources if each.root not in self._places}
        self.changed: dict[Tensor, int] = {}  # an input, and the node after which it was another

    def _mark(self, source: Tensor) -> tuple[int, ...]:
        return mark(bytes_of(self.live, source)[1])

    def run_to(self, node: Tensor | None) -> None:
        self.live.run_to(node)
        if not node or (place := self._places[node]) >= self._index:
            return
        for source in self._sources:
            if source.root is node.root:
                self._marks[source] = self._mark(source)
            elif source in self._marks and place >= self._index - _NEAR and source not in self.changed:
                self.changed |= {source: place} if self._mark(source) != self._marks[source] else {}

    def overwritten(self) -> str:
        """Another device's tensor has been copied, and its own memory is then free."""
        assert self.reader
        for source, place in self.changed.items():
            root, culprit = source.root, self.nodes[place]
            if (root.device or ("CPU" if root.is_input else self.reader.device)) == self.reader.device:
                made = f"node {self._places[root]} ({root.op})" if root in self._places else "the program"
                when = "while" if place > self._index - _NEAR else "by the time that"
                return f"what {made} wrote for it was overwritten {when} node {place} ({culprit.op}) ran"
        return ""


class _Heard(Exception):
    pass


def explained(finding: Finding, runs: Runs) -> Finding:
    """The same finding if the run shows nothing new."""
    index, found = finding.node.index, [finding]

    def listener(node: Node, real: Real, actual: Array) -> None:
        guard = met.live
        assert isinstance(guard, _Guard)
        if node.index != index:
            return
        same_node = (node.tensor.op, node.shape) == (finding.node.tensor.op, finding.node.shape)
        if same_node and (what := guard.overwritten()):
            found.append(
                replace(finding, kind="overwritten", description=f"{what}, so {finding.description}")
            )
        elif same_node and finding.is_contradicted_by(node, real, actual):
            said = f"on the same inputs it differs from run to run, as in a race: {finding.description}"
            found.append(replace(finding, kind="varies", description=said))
        raise _Heard

    graphs = runs.again([finding.node.graph], through=lambda live: _Guard(live, index))
    with contextlib.closing(graphs), contextlib.suppress(_Heard, Unrepeatable, EngineCrash):
        for met in graphs:
            met.run(listener)
    return found[-1]
