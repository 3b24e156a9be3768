"""One program, run as often as a question needs. Each graph stands alone, on the inputs that it really got."""

from collections import Counter
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass, field

from dumps.format import Array
from parity.capture.program import Captured
from parity.errors import ParityError
from parity.graph.flow import Flow, Graph
from parity.graph.store import Store, mark
from parity.graph.tensor import Tensor
from parity.graph.values import Leaf, Value
from parity.graph.watching import Listener, Running, watch
from parity.recordings.graph import Recorded
from parity.recordings.recording import Recording

Outputs = dict[Value, Array]


class Through:
    """A running graph, for a subclass to look on or to change."""

    def __init__(self, live: Running) -> None:
        self.live = live
        self.nodes: Sequence[Tensor] = live.nodes

    def read(self, root: Tensor, start: int, size: int) -> Array:
        return self.live.read(root, start, size)

    def run_to(self, node: Tensor | None) -> None:
        self.live.run_to(node)


@dataclass
class Met:
    """A graph that has not started."""

    flow: Flow
    graph: Graph
    live: Running

    def run(self, listener: Listener | None = None) -> Outputs:
        """Its results, and what it leaves in caches."""
        found, patches = watch(self.flow, self.graph, self.live, (), listener), self.graph.patches
        for place, patch in enumerate(patches):
            later = (each for each in patches[place + 1 :] if each.node.tensor.root is patch.node.tensor.root)
            if patch.node.real is not None and not any(each.layout.overlaps(patch.layout) for each in later):
                found[patch.node] = patch.node.real
        return {each: found[each] for each in sorted(found, key=lambda value: value.number)}

    def mark(self, outputs: Outputs) -> tuple[int, ...]:
        """Equal in two runs if it gave the same."""
        return self.live.marks if isinstance(self.live, Recorded) else mark(*outputs.values())

    @property
    def inputs(self) -> list[object]:
        """Equal in two runs if it was given the same."""
        return [each.stored for each in self.graph.values if isinstance(each, Leaf)]


@dataclass
class Runs:
    captured: Captured
    store: Store
    count: int = 0  # of the graphs that the first run came to
    # Only a run that stops at a node learns its device. These are by graph, and then by node.
    devices: dict[int, dict[int, str]] = field(default_factory=dict)

    @property
    def can_choose_stops(self) -> bool:
        """A recording has one run that stops everywhere, and one that stops nowhere."""
        return not isinstance(self.captured, Recording)

    def first(self, most: int | None = None) -> Generator[Met, None, None]:
        """A decoder repeats one graph for each token. Of each kind, the 1st, 2nd, 4th, 8th and so on are met."""
        kinds, shared = Counter[object](), Flow(self.store)
        with self.captured.running() as program:
            for live in program.graphs():
                self.count = program.count
                kinds[kind := tuple((each.op, each.type, each.shape[2] > 1) for each in live.nodes)] += 1
                if kinds[kind].bit_count() == 1 or not self.can_choose_stops:
                    yield (met := _met(program.count - 1, live, shared))
                    self.learn(met.graph)
                if most and program.count >= most:
                    return
            program.require_an_orderly_end()

    def again(
        self,
        numbers: Collection[int],
        matrices: bool = True,
        through: Callable[[Running], Running] = lambda live: live,
    ) -> Generator[Met, None, None]:
        """Those graphs of another run. Nothing interrupts the others."""
        waiting, shared = set(numbers), Flow(self.store, matrices)
        with self.captured.uninterrupted().running() as program:
            for live in program.graphs():
                if program.count - 1 in waiting:
                    waiting.remove(program.count - 1)
                    for index, node in enumerate(live.nodes):
                        node.device = self.devices.get(program.count - 1, {}).get(index, "")
                    yield _met(program.count - 1, through(live), shared)
                if not waiting:
                    return
            program.require_an_orderly_end()
        raise Unrepeatable(
            f"{program.name} ran fewer graphs when it was run again.\n"
            "Make it do the same each time, as with a fixed seed, or pass --graphs."
        )

    def learn(self, graph: Graph) -> None:
        self.devices[graph.number] = {each.index: each.tensor.device for each in graph.nodes}


def _met(number: int, live: Running, shared: Flow) -> Met:
    """Only the weights are known from earlier graphs."""
    flow = Flow(shared.store, shared.matrices)
    flow.weights, flow.graphs = shared.weights, [Graph(-1)] * number
    return Met(flow, flow.add(live), live)


class Unrepeatable(ParityError):
    pass
