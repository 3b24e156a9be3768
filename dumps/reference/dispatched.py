"""Upstream's calls as torch dispatches them, with no table of layers: each with its result and its line."""

import inspect
import sys
import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from dumps.format import Array
from dumps.reference import HookedModel, Pass
from dumps.weights import unread

_COPIES = {"clone", "_to_copy", "_unsafe_view", "lift_fresh_copy", "_reshape_copy", "copy"}
_BLANKS = {"zeros", "empty", "zeros_like", "empty_like", "new_zeros", "new_empty", "empty_strided"}
_MATRICES = {"mm": "mat2", "addmm": "mat2", "convolution": "weight", "embedding": "weight"}
_TORCH, _OURS = str(Path(torch.__file__).parent), str(Path(__file__).parents[1])


@dataclass(eq=False, repr=False)
class Call:
    name: str  # ATen's, with no underscore at either end
    value: Array
    settings: dict[str, Any]  # the arguments that are no tensors
    operands: dict[str, Array]  # the others, but for a matrix of weights
    reads: list["Call"]
    place: str  # FILE:LINE
    function: str
    number: int


class _Mode(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.makers: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()  # of each storage

    def maker(self, tensor: Tensor) -> Any:
        return self.makers.get(tensor.untyped_storage()) if tensor.layout is torch.strided else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        first, name = (
            result[0] if isinstance(result, tuple | list) and result else result,
            func.__name__.split(".")[0],
        )
        if (
            isinstance(first, Tensor)
            and first.layout is torch.strided
            and not func.is_view
            and name not in _BLANKS
        ):
            arguments = func._schema.arguments
            given = {each.name: each.default_value for each in arguments if each.has_default_value()}
            given |= dict(zip((each.name for each in arguments), args, strict=False)) | (kwargs or {})
            with torch._C.DisableTorchFunction():
                self.makers[first.untyped_storage()] = self.made(name.removesuffix("_"), given, first)
        return result

    def made(self, name: str, given: Mapping[str, Any], result: Tensor) -> Any:
        raise NotImplementedError


def _tensors(given: Mapping[str, Any]) -> list[Tensor]:
    listed = (value if isinstance(value, list | tuple) else [value] for value in given.values())
    return [each for values in listed for each in values if isinstance(each, Tensor)]


def _array(tensor: Tensor) -> Array:
    return (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).detach().resolve_conj().numpy()


class _Calls(_Mode):  # type: ignore[no-untyped-call]
    """A call lives as long as its result does, or that of a later call which read it."""

    def __init__(self, files: Collection[str]) -> None:
        super().__init__()
        self._files, self._count = files, 0

    def made(self, name: str, given: Mapping[str, Any], result: Tensor) -> Call | None:
        reads = list(dict.fromkeys(filter(None, map(self.maker, _tensors(given)))))
        if name in _COPIES and len(reads) < 2:
            return reads[0] if reads else None
        if result.dtype is not torch.float64:
            return None
        tensors = {
            key: each
            for key, each in given.items()
            if isinstance(each, Tensor) and each.layout is torch.strided
        }
        operands = {
            key: _array(each)
            for key, each in tensors.items()
            if key != _MATRICES.get(name) or self.maker(each)
        }
        settings = {
            key: each for key, each in given.items() if not _tensors({key: each}) and each is not None
        }
        frame, self._count = self._frame(), self._count + 1
        place = f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}" if frame else ""
        function = frame.f_code.co_qualname if frame else ""
        return Call(
            name.strip("_"), _array(result).copy(), settings, operands, reads, place, function, self._count
        )

    def _frame(self) -> FrameType | None:
        """The innermost in the model's own files, so that a shared helper is named by its caller."""
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_code.co_filename not in self._files:
            frame = frame.f_back
        return frame


def calls_to(model: HookedModel, request: Pass, tap: str) -> list[Call]:
    """Those that lead to `tap` from the given taps, in order."""
    with_parts = (type(each) for each in model.upstream.model.modules() if each._modules or each._parameters)
    code = (getattr(inspect.unwrap(kind.forward), "__code__", None) for kind in set(with_parts))
    files = {each.co_filename for each in code if each and not each.co_filename.startswith(_OURS)}
    mode, last = _Calls({each for each in files if not each.startswith(_TORCH)} or files), list[Call]()

    def reached(name: str, value: Tensor) -> None:
        if name == tap:
            last[:] = filter(None, [mode.maker(value)])

    with mode:
        model.run(replace(request, only=tap), on_value=reached)
    found = set[Call]()
    while last:
        if (call := last.pop()) not in found:
            found.add(call)
            last += call.reads
    return sorted(found, key=lambda call: call.number)


@dataclass
class Constants:
    tensors: dict[str, Array] = field(default_factory=dict)
    factors: set[float] = field(default_factory=set)


class _Constants(_Mode):  # type: ignore[no-untyped-call]
    """A storage's maker is the name of its call, and whether that started from nothing, as a table does."""

    def __init__(self) -> None:
        super().__init__()
        self.found = Constants()

    def made(self, name: str, given: Mapping[str, Any], result: Tensor) -> tuple[str, bool] | None:
        makers = [self.maker(each) for each in _tensors(given) if each.ndim]
        if name in _COPIES:
            return makers[0] if makers else None
        tensors, factors = self.found.tensors, self.found.factors
        number = given.get("other") if name in ("mul", "div") else given.get("scale")
        if isinstance(number, float | int) and number:
            factors.add(1 / number if name == "div" else float(number))
        if "dot_product" in name and number is None:
            factors.add(given["query"].shape[-1] ** -0.5)
        if isinstance(matrix := given.get(_MATRICES.get(name, "")), Tensor) and (maker := self.maker(matrix)):
            tensors[f"the result {len(tensors)} of {maker[0].strip('_')}"] = _array(matrix).copy()
        if "batch_norm" in name and given.get("running_var") is not None:
            gain = 1 if given["weight"] is None else _array(given["weight"])
            tensors[f"a BatchNorm's factor {len(tensors)}"] = gain / np.sqrt(
                _array(given["running_var"]) + given["eps"]
            )
        fresh = all(maker and maker[1] for maker in makers)
        for each in _tensors(given) if name == "add" and not fresh else ():
            if each.is_floating_point() and each.ndim > 1 and (self.maker(each) or ("", False))[1]:
                tensors[f"upstream's table {len(tensors)}"] = _array(each).reshape(-1, each.shape[-1]).copy()
        return name, fresh


def constants_of(model: HookedModel, request: Pass) -> Constants:
    """The weights and tables that upstream computes as it runs, and the plain numbers that it multiplies by."""
    with _Constants() as mode:
        model.run(request)
    return mode.found  # type: ignore[no-any-return]


def stored_values(tensor: Tensor) -> Array:
    """Of a model's parameter or buffer, in its own type, and from its file if it is still there."""
    return source.read() if (source := unread(tensor)) else _array(tensor)
