"""What a report says of a graph and of its weights as a whole."""

from collections import Counter
from collections.abc import Collection, Sequence

from parity.graph.binding import Bound
from parity.graph.values import Leaf
from parity.verdict.result import Case


def weight_name(leaf: Leaf, names: Sequence[str]) -> str:
    """The program's own, unless ggml made that up."""
    own = "" if leaf.tensor.name.startswith("leaf_") else leaf.tensor.name
    return own or next(iter(names), f"a weight of {list(leaf.shape)}")


def of_the_graph(case: Case, count: int, fell_back: Collection[str]) -> str:
    right = [
        row.error.tensor
        for row in case.rows[1:]
        if row.status == "pass" and row.error and row.name not in fell_back
    ]
    steps = "its other steps equal" if case.first_bad or fell_back else "each step equals"
    equal = (
        f"; {steps} upstream's to {max(right):.0e}".replace("e-0", "e-").replace("0e+00", "the last bit")
        if right
        else ""
    )
    return f"{count:,} nodes, run again in float64{equal}"


def of_the_weights(bounds: Sequence[Bound]) -> str:
    types = " and ".join(sorted({each.type for each in bounds} - {"f32"})) or "f32"
    right = [each for each in bounds if each.names and not each.fault]
    ways = Counter("folded" if each.how.startswith("with") else each.how for each in right if each.how)
    how = f" ({', '.join(f'{count} {way}' for way, count in ways.items())})" if ways else ""
    said = f"{types}; {'all ' * (len(right) == len(bounds))}{len(right)} are the checkpoint's{how}"
    own = sum(not (each.names or each.fault) for each in bounds)
    return said + f"; {own} more, in float32, can be judged only by what the graph makes of them" * bool(own)
