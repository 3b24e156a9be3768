"""The two kinds of id that --allow takes: a fault of the catalogue, or a departure that was found in a graph."""

import re

_OF_A_GRAPH = re.compile(r"[a-z0-9-]+-[0-9a-f]{8}(=\d+(\.\d+)?(e-?\d+)?)?")


def is_of_a_graph(id: str) -> bool:
    return bool(_OF_A_GRAPH.fullmatch(id))


def in_a_graph(id: str) -> list[str]:
    """What is left of an id of the catalogue where nothing rounds. ggml's table holds the tanh form of GELU."""
    from parity.faults import allowances

    if is_of_a_graph(id):
        return []
    allowances.edit(id)
    name, place = re.fullmatch(r"([^=@]*)[^@]*(.*)", id, re.DOTALL).groups()  # type: ignore[union-attr]
    return [f"tanh-gelu{place}"] if name == "gelu-table" else [] if allowances.rounds(id) else [id]
