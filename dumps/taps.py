"""Tap tables: the names of an architecture's tensors, their order, and the other names that they go by."""

import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from dumps.errors import DumpError
from dumps.format import Array

FIRST, MIDDLE, LAST = 0.0, 0.5, 1.0


@dataclass(frozen=True)
class Tap:
    """One tap or, with `{n}` in its name, one per block of a stack."""

    name: str
    transcribe: str = ""  # its name in transcribe.cpp's dumps
    aliases: Mapping[str, float] = field(default_factory=dict)  # other names, and how far up the stack
    constant: bool = False  # read from the weights: it joins the stream and does not carry it
    transcribe_transposed: bool = False
    axes: int = 2
    block: bool = False  # it ends a block although it is of no numbered stack


def _block(pattern: str, name: str) -> int | None:
    match = re.fullmatch(re.escape(pattern).replace(r"\{n\}", r"(0|[1-9][0-9]{0,5})"), name)
    if not match or not pattern:
        return None
    return int(match[1]) if match.groups() else 0


class TapTable:
    one_stream = True  # each step reads the tap before it, and each block adds to that
    passes_around = False  # some tap is read by several steps
    exact: Collection[str] = ()  # results that no limit applies to, such as integers
    turned: Collection[str] = ()  # taps of [channels, frames], as a convolution gives them
    keys: Mapping[str, str] = {}  # the name under which the model itself returns a result
    lists_results = True  # a table of release e19b10f has only those that are finite floats

    def __init__(self, *taps: Tap) -> None:
        self._taps = taps
        self.first = taps[0].name
        self.output = taps[-1].name
        # All that the model returns, each with other names that hold the same and may stand in for it.
        self.results: Mapping[str, Sequence[str]] = {self.output: ()}
        self.constants = frozenset(tap.name for tap in taps if tap.constant)

    def _place(self, name: str) -> tuple[int, int] | None:
        for index, tap in enumerate(self._taps):
            if (block := _block(tap.name, name)) is not None:
                return index, block
            if name in tap.aliases:
                return index, int(tap.aliases[name] * 10**6)
        return None

    def axes(self, name: str) -> int:
        place = self._place(name)
        return self._taps[place[0]].axes if place else 2

    def ends_block(self, name: str) -> bool:
        place = self._place(name)
        return place is not None and (self._taps[place[0]].block or "{n}" in self._taps[place[0]].name)

    def block_inputs(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
        """Each block that could be skipped, with the tap that it reads. `shapes` has every tap, in order."""
        pairs = pairwise(name for name in shapes if name not in self.constants)
        return {
            tap: before for before, tap in pairs if self.ends_block(tap) and shapes[tap] == shapes[before]
        }

    def supply_results(self, tensors: dict[str, Array], others: dict[str, Array]) -> None:
        """Add each result that is there under its key or its module's name alone, also if it is among `others`."""
        for result, same in self.results.items():
            for name in (self.keys.get(result, result), *same):
                if result not in tensors and name in others:
                    tensors[result] = others.pop(name)
                elif result not in tensors and name in tensors:
                    tensors[result] = tensors[name] if name in same else tensors.pop(name)

    def holds_every_block(self, names: Collection[str]) -> bool:
        """As far as their numbers tell."""
        stacks = (
            {_block(tap.name, name) for name in names} - {None} for tap in self._taps if "{n}" in tap.name
        )
        return all(numbers and numbers == set(range(len(numbers))) for numbers in stacks)

    def feeds(self, tap: str, later: str) -> bool:
        """Whether `later`, which does not come before `tap`, is computed from it."""
        return True

    def ordered(self, names: Iterable[str]) -> list[str]:
        """The names that this table knows, in execution order."""
        places = {name: place for name in names if (place := self._place(name))}
        return sorted(places, key=places.__getitem__)

    def aliases(self, names: Iterable[str]) -> dict[str, str]:
        """Alias -> numbered name, for a model whose taps are `names`."""
        ordered = self.ordered(names)
        found = {}
        for tap in self._taps:
            stack = [name for name in ordered if _block(tap.name, name) is not None]
            for alias, height in tap.aliases.items() if stack else ():
                found[alias] = stack[min(int(len(stack) * height), len(stack) - 1)]
        return {alias: name for alias, name in found.items() if alias not in ordered}

    def translate(self, name: str, value: Array) -> tuple[str, Array]:
        """A tensor of transcribe.cpp's under our name and layout. Any other comes back as it is."""
        for tap in self._taps:
            if (block := _block(tap.transcribe, name)) is not None:
                flip = tap.transcribe_transposed and value.ndim == 2
                return tap.name.format(n=block), value.T if flip else value
        return name, value


def rename(names: Iterable[str], rules: Sequence[str]) -> dict[str, str]:
    """Apply `--map` rules of the form THEIRS=OURS, where `{n}` stands for a block number."""
    renamed = {name: name for name in names}
    for rule in rules:
        theirs, equals, ours = rule.rpartition("=")
        if not (theirs and equals and ours):
            raise DumpError(
                f"--map {rule} is not THEIRS=OURS.\nFor example: --map 'layer{{n}}=block_{{n}}_out'"
            )
        matched = {name: block for name in renamed if (block := _block(theirs, name)) is not None}
        if not matched:
            raise DumpError(f"--map {rule} matches no tensor.\nThe dump has: {', '.join(list(renamed)[:12])}")
        renamed |= {name: ours.replace("{n}", str(block)) for name, block in matched.items()}
    return renamed


def conform(value: Array, shape: tuple[int, ...]) -> tuple[Array, bool]:
    """`value` in `shape` if it differs only by leading axes of 1 or by a transposition, and whether it
    was transposed. Nothing is cropped or broadcast: any other shape comes back as it is."""

    def core(sizes: tuple[int, ...]) -> tuple[int, ...]:
        return core(sizes[1:]) if sizes[:1] == (1,) else sizes

    if core(value.shape) == core(shape):
        return value.reshape(shape), False
    if value.shape[-1:] == (2,) and core((*value.shape[:-2], math.prod(value.shape[-2:]))) == core(shape):
        return value.reshape(shape), False  # complex numbers, with an axis for their two parts
    if len(core(shape)) <= 2 <= min(len(shape), value.ndim):
        swapped = value.swapaxes(-1, -2)
        if core(swapped.shape) == core(shape):
            return swapped.reshape(shape), True
    return value, False
