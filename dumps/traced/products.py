"""Any spelling of a product of two tensors, as one batched matrix product."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from string import ascii_letters

from torch import Tensor

from dumps.traced.graph import Value

Restore = Callable[[Tensor], Tensor]

_PLAIN = ("matmul", "mm", "bmm", "mv", "dot", "linalg_matmul")
_WITH_ADDEND = {"addmm": ("mat1", "mat2"), "baddbmm": ("batch1", "batch2"), "addmv": ("mat", "vec")}


@dataclass(frozen=True)
class Contraction:
    """`scale` times the product of `left` and `right`, plus `addend`. Each axis has a letter, as for einsum."""

    left: Value
    right: Value
    letters: tuple[str, str, str]
    scale: float = 1.0
    addend: Value | None = None

    @property
    def swapped(self) -> "Contraction":
        left, right, result = self.letters
        return Contraction(self.right, self.left, (right, left, result), self.scale, self.addend)

    @property
    def batched(self) -> bool:
        """Whether `right` is more than one matrix."""
        return self._size(self._groups()[0]) > 1

    @property
    def length(self) -> int:
        """Of each sum."""
        return self._size(self._groups()[2])

    def _size(self, letters: str) -> int:
        return math.prod(self.right.shape[self.letters[1].index(each)] for each in letters)

    def _groups(self) -> tuple[str, str, str, str]:
        """The letters of the batch, of the rows, of the sum and of the columns."""
        left, right, result = self.letters
        return (
            "".join(each for each in result if each in left and each in right),
            "".join(each for each in result if each not in right),
            "".join(each for each in right if each not in result),
            "".join(each for each in result if each not in left),
        )

    def matrices(self, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Restore]:
        """[batch..., rows, sum] and [batch..., columns, sum], and how to lay out [batch..., rows, columns]."""
        batch, rows, summed, columns = self._groups()
        sizes: dict[str, int] = {}
        for letters, tensor in zip(self.letters, (left, right), strict=False):
            sizes |= {each: max(n, sizes.get(each, 0)) for each, n in zip(letters, tensor.shape, strict=True)}

        def arranged(tensor: Tensor, letters: str, free: str) -> Tensor:
            tensor = tensor.permute([letters.index(each) for each in batch + free + summed])
            flat = (math.prod(sizes[each] for each in group) for group in (free, summed))
            return tensor.reshape(*tensor.shape[: len(batch)], *flat)

        def restore(result: Tensor) -> Tensor:
            order = batch + rows + columns
            whole = result.reshape([sizes[each] for each in order])
            return whole.permute([order.index(each) for each in self.letters[2]])

        return arranged(left, self.letters[0], rows), arranged(right, self.letters[1], columns), restore


def contraction(value: Value) -> Contraction | None:
    operands = value.operands
    if value.name in _WITH_ADDEND:
        given = value.bound("input", *_WITH_ADDEND[value.name])
        left, right = (given[name] for name in _WITH_ADDEND[value.name])
        addend = given["input"] if given.get("beta", 1) else None
        return Contraction(left, right, _of_matmul(left, right), given.get("alpha", 1.0), addend)
    if len(operands) != 2 or not all(each.real for each in operands):
        return None
    left, right = operands[::-1] if value.name == "rmatmul" else operands
    letters = None
    if value.name in (*_PLAIN, "rmatmul"):
        letters = _of_matmul(left, right)
    elif value.name == "einsum" and isinstance(value.args[0], str):
        letters = _of_einsum(value.args[0], left, right)
    elif value.name in ("tensordot", "inner"):
        dims = value.bound("a", "b", "dims")["dims"] if value.name == "tensordot" else ([-1], [-1])
        letters = _of_tensordot(2 if dims is None else dims, left, right)
    return Contraction(left, right, letters) if letters and _is_a_product(*letters) else None


def _is_a_product(left: str, right: str, result: str) -> bool:
    plain = all(len(set(each)) == len(each) for each in (left, right))
    return plain and set(left) ^ set(right) <= set(result) and bool(set(left) - set(result))


def _of_matmul(left: Value, right: Value) -> tuple[str, str, str]:
    counts = [max(len(each.shape) - 2, 0) for each in (left, right)]
    batch = ascii_letters[26 : 26 + max(counts)]
    rows, columns = "i" if left.shape[1:] else "", "j" if right.shape[1:] else ""
    first, second = (batch[len(batch) - count :] for count in counts)
    return f"{first}{rows}k", f"{second}k{columns}", batch + rows + columns


def _of_einsum(equation: str, left: Value, right: Value) -> tuple[str, str, str]:
    first, second, *stated = re.split(",|->", equation.replace(" ", ""))
    counts = [
        len(each.shape) - len(text.replace("...", "")) for each, text in ((left, first), (right, second))
    ]
    spare = "".join(each for each in ascii_letters if each not in equation)[: max(counts)]
    once = "".join(sorted(each for each in first + second if (first + second).count(each) == 1))
    return (
        first.replace("...", spare[len(spare) - counts[0] :]),
        second.replace("...", spare[len(spare) - counts[1] :]),
        stated[0].replace("...", spare) if stated else spare + once,
    )


def _of_tensordot(dims: int | tuple[list[int], list[int]], left: Value, right: Value) -> tuple[str, str, str]:
    first, second = ascii_letters[: len(left.shape)], list(ascii_letters[26 : 26 + len(right.shape)])
    pairs = zip(*((range(-dims, 0), range(dims)) if isinstance(dims, int) else dims), strict=True)
    for ours, theirs in pairs:
        second[theirs] = first[ours]
    both = first + "".join(second)
    return first, "".join(second), "".join(each for each in both if both.count(each) == 1)
