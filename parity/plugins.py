"""What installed packages add, through entry points."""

import functools
from importlib.metadata import EntryPoint, entry_points

ARCHITECTURES, ENGINES = "ggml_parity.architectures", "ggml_parity.engines"


@functools.cache
def installed(group: str) -> dict[str, EntryPoint]:
    return {each.name: each for each in entry_points(group=group)}
