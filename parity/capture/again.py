"""Another run of a program, for the real values of what was found in the first."""

from collections.abc import Callable, Collection

from dumps.format import Array
from parity.capture.program import Captured
from parity.errors import EngineCrash
from parity.graph.digest import outline
from parity.graph.flow import Flow, Graph
from parity.graph.store import Store
from parity.graph.values import Value, ancestry
from parity.graph.watching import Listener, watch


def run_again(
    captured: Captured,
    first: Flow,
    store: Store,
    values: Collection[Value],
    listener: Listener | None = None,
    same_input: Callable[[Graph, Graph], bool] | None = None,
) -> dict[Value, Array]:
    """The listener hears each node of the graphs that `values` come from. With `same_input`, the run
    counts only as far as that holds of its graphs.
    """
    heard = {each.graph for each in ancestry(values, first.taken_as_real) if each not in first.taken_as_real}
    flow, found = Flow(store, matrices=bool(listener)), dict[Value, Array]()
    with captured.running() as program:
        for live in program.graphs():
            graph, before = flow.add(live), first.graphs[program.count - 1]
            if _outline(graph) != _outline(before) or not (same_input or (lambda *_: True))(before, graph):
                break
            same = dict(zip(before.made, graph.made, strict=True)) | dict(
                zip(before.inputs, graph.inputs, strict=False)
            )
            wanted = [each for each in values if each in same]
            real = watch(
                flow,
                graph,
                live,
                [same[each] for each in wanted],
                listener if graph.number in heard else None,
            )
            for node, again in zip(before.nodes, graph.nodes, strict=True):
                node.tensor.device = again.tensor.device or node.tensor.device
            found |= {each: real[same[each]] for each in wanted}
            if len(found) == len(set(values)):
                return found
        else:
            program.require_an_orderly_end()
    if not (same_input and found):
        raise EngineCrash("did not build the same graphs when it was run a second time on the same input")
    return found


def _outline(graph: Graph) -> list[object]:
    return list(map(outline, graph.made))
