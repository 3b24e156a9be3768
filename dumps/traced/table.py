"""The taps of a traced model. They form a graph, since values may pass around a step."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dumps.taps import Tap, TapTable

OUTPUT = "output"


def tap_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """With no batch of one, and with two axes at least."""
    return tap_shape(shape[1:]) if len(shape) > 2 and shape[0] == 1 else (1, 1, *shape)[-max(len(shape), 2) :]


def key_of(name: str) -> str | None:
    """Of a result that the model returns in a mapping, a named tuple or a dataclass."""
    first, _, key = name.partition(".")
    return key.rstrip("+") if first == OUTPUT and key and not key[0].isdigit() else None


class TracedTable(TapTable):
    one_stream = False

    def __init__(
        self,
        reads: Mapping[str, Sequence[str]],
        blocks: Mapping[str, str] | None = None,
        constants: Iterable[str] = (),
        aliases: Mapping[str, str] | None = None,
        same_as_output: Sequence[str] = (),
        prefix: str = "",
        results: Mapping[str, Sequence[str]] | None = None,
        exact: Sequence[str] = (),
        turned: Sequence[str] = (),
    ) -> None:
        """`reads` has every tap in order, with the taps that its step reads. `blocks` gives each block's input."""
        self.reads, self.blocks, self._aliases = dict(reads), dict(blocks or {}), dict(aliases or {})
        constant = set(constants)
        super().__init__(*(Tap(name, constant=name in constant) for name in reads))
        self.turned = turned
        self.exact, self._prefix, self.lists_results = exact, prefix, results is not None
        read = [name for each in self.reads.values() for name in each if name not in constant]
        self.passes_around = len(set(read)) < len(read)
        others = (name for name in reads if name.startswith(f"{OUTPUT}.") and name not in read)
        self.results = results or {**dict.fromkeys(others, ()), OUTPUT: same_as_output}
        names = [*self._aliases.items(), *zip(reads, reads, strict=True)]
        self.keys = {tap: key for name, tap in names if tap in self.results and (key := key_of(name))}
        self._numbers = {name: number for number, name in enumerate(reads)}

    def _place(self, name: str) -> tuple[int, int] | None:
        name = self._in_full(name)
        number = self._numbers.get(self._aliases.get(name, name))
        return None if number is None else (number, 0)

    def ends_block(self, name: str) -> bool:
        return name in self.blocks

    def block_inputs(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
        return {block: before for block, before in self.blocks.items() if {block, before} <= shapes.keys()}

    def feeds(self, tap: str, later: str) -> bool:
        reached = {tap}
        for name, reads in self.reads.items():
            if reached.intersection(reads):
                reached.add(name)
        return later in reached

    def aliases(self, names: Iterable[str]) -> dict[str, str]:
        present = set(names)
        return {alias: name for alias, name in self._aliases.items() if name in present}

    def translate(self, name: str, value: Any) -> tuple[str, Any]:
        return self._in_full(name), value

    def _in_full(self, name: str) -> str:
        """A path may leave out the prefix under which a model with a head holds its body."""
        full = f"{self._prefix}.{name}"
        known = [each for each in (name, full) if each in self._numbers or each in self._aliases]
        return known[0] if known else name

    def stored(self) -> dict[str, Any]:
        return {
            "reads": [[name, list(reads)] for name, reads in self.reads.items()],
            "blocks": self.blocks,
            "constants": sorted(self.constants),
            "aliases": self._aliases,
            **({"results": self.results} if self.lists_results else {"same_as_output": self.results[OUTPUT]}),
            "exact": self.exact,
            "turned": self.turned,
            "prefix": self._prefix,
        }

    @classmethod
    def restored(cls, stored: Any) -> "TracedTable":
        """From JSON; a ValueError if it is not what `stored` wrote."""
        try:
            return cls(**{**stored, "reads": {str(name): list(reads) for name, reads in stored["reads"]}})
        except (TypeError, LookupError) as error:
            raise ValueError("not a tap table") from error


UNTRACED = TracedTable({OUTPUT: ()})  # all that is known before the model has run
