"""One pass of any module, all in one float type, with each module call and each torch call under a key.

A key names the same call in every pass, so what one pass has learned can be applied in the next.
"""

import contextlib
import functools
import sys
import types
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dumps.format import Array
from dumps.reference.parameters import Parameters
from dumps.traced import arrays, nested
from dumps.traced.subject import Caller, Subject
from dumps.weights import unread

Scope = tuple[str, int]  # a module's path, and which of its calls
Key = tuple[Scope, str, int]  # a function's name, and which of its calls in that scope
ROOT: Scope = ("", 0)
INPUT, RETURN = "<input>", "<return>"  # in place of a function's name

_TENSOR_ATTRIBUTES = ("T", "mT", "H", "mH", "data", "real", "imag")
_READ_NO_VALUES = {
    *("size", "dim", "ndimension", "numel", "nelement", "len", "stride", "storage_offset", "element_size"),
    *("is_contiguous", "is_floating_point", "is_complex", "get_device", "hash", "repr", "format"),
    *("requires_grad", "set_grad_enabled"),
}
_IN_PLACE = ("iadd", "isub", "imul", "idiv", "itruediv", "ipow", "iand", "ior", "setitem", "set")
_SAME = {"iadd": "add", "radd": "add", "isub": "sub", "subtract": "sub", "ipow": "pow", "concat": "cat"}
_SAME |= dict.fromkeys(("imul", "rmul", "multiply"), "mul")
_SAME |= dict.fromkeys(("idiv", "truediv", "itruediv", "true_divide", "divide"), "div")
_ADD_A_MASK = ("add", "sub", "baddbmm", "scaled_dot_product_attention")
_CASTS = {"float": torch.float32, "double": torch.float64, "half": torch.float16, "bfloat16": torch.bfloat16}
_LEGACY_TYPES = {"Float": "float", "Double": "double", "Half": "half", "BFloat16": "bfloat16"}


@dataclass(frozen=True)
class Call:
    key: Key
    func: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    in_place: bool  # it changes its first argument
    given: list[Tensor]  # its tensors as the module passed them, before they were exchanged for this pass's
    narrows: torch.dtype | None = None  # it asks for a type of 16 bits or fewer

    @property
    def tensors(self) -> list[Tensor]:
        return nested.found((self.args, self.kwargs), Tensor)

    def __call__(self) -> Any:
        return self.func(*self.args, **self.kwargs)


class Watch(TorchFunctionMode):
    """It runs the module unchanged but for its float type. Subclasses observe and interfere."""

    def __init__(self, subject: Subject, copies: Parameters) -> None:
        super().__init__()
        self.subject, self.copies = subject, copies
        self.scopes = [ROOT]  # after a failure, these are where it happened
        self.mended: dict[str, str] = {}  # what was changed, and the first module in which
        self._counts: Counter[Any] = Counter()
        self._busy = False
        self._retyped: dict[int, tuple[Tensor, Tensor]] = {}

    def run(self, given: Mapping[str, Tensor], seed: int = 0, call: Caller | None = None) -> Any:
        subject, dtype = self.subject, self.copies.dtype
        given = {
            name: value.to(self.copies.type_for(value.dtype), copy=True) for name, value in given.items()
        }
        with subject.borrowed(), self._hooking(), _computing_in(dtype, seed):
            given = self.passed((ROOT, INPUT, 0), given)
            with self:
                result = _as_tensors((call or subject.call)(subject.module, given))
            return self.passed((ROOT, RETURN, 0), nested.mapped(result, Tensor, self._real))

    @contextlib.contextmanager
    def _hooking(self) -> Iterator[None]:
        """What a module returns is what its own hooks have made of that."""
        everywhere, before = nn.modules.module._global_forward_hooks, []
        for path, module in self.subject.modules.items():
            if path:
                method = "_call_impl" if module._forward_hooks or everywhere else "forward"
                before.append((state := vars(module), method, state.get(method)))
                state[method] = self._hooked(path, getattr(module, method))
        try:
            yield
        finally:
            for state, method, own in before:
                state.update({method: own}) if own else state.pop(method, None)

    def called(self, call: Call) -> Any:
        return call()

    def entered(self, scope: Scope, arguments: Any, forward: Callable[[], Any]) -> Any:
        return forward()

    def passed(self, key: Key, value: Any) -> Any:
        """The inputs, or what a module returns."""
        return value

    @contextlib.contextmanager
    def _as(self, busy: bool) -> Iterator[None]:
        was, self._busy = self._busy, busy
        try:
            yield
        finally:
            self._busy = was

    def _hooked(self, path: str, forward: Callable[..., Any]) -> Callable[..., Any]:
        def hooked(*args: Any, **kwargs: Any) -> Any:
            def own_code() -> Any:
                with self._as(busy=False):
                    return forward(*args, **kwargs)

            self.scopes.append(scope := (path, self._next(path)))
            with self._as(busy=True):
                result = self.passed((scope, RETURN, 0), self.entered(scope, (args, kwargs), own_code))
            self.scopes.pop()
            return result

        hooked.__wrapped__ = forward  # type: ignore[attr-defined]  # some callers read its signature
        return hooked

    def _next(self, what: Any) -> int:
        self._counts[what] += 1
        return self._counts[what] - 1

    def __torch_function__(
        self, func: Any, kinds: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._busy:
            return func(*args, **kwargs)
        spelled = getattr(func, "__name__", "").partition(".")[0]
        if spelled == "__get__":
            spelled = getattr(func.__self__, "__name__", "")
            if spelled not in _TENSOR_ATTRIBUTES:
                # A model may branch on a tensor's type, and the truth must take the way of float32.
                if spelled == "dtype":
                    return _in_float32(func(*args))
                return torch.device("cpu") if spelled == "device" else func(*args)  # also with shapes alone
        name = "item" if spelled == "__float__" else spelled.strip("_")
        if name in _READ_NO_VALUES:
            return func(*args, **kwargs)
        if name == "multi_head_attention_forward":
            with self:
                return _opened(func)(*args, **kwargs)
        in_place = name in _IN_PLACE or spelled == f"{name}_" or bool(kwargs.get("inplace"))
        return self.called(self._call(_SAME.get(name, name), func, args, dict(kwargs), in_place))

    def _call(
        self, name: str, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], in_place: bool
    ) -> Call:
        scope, given, dtype = self.scopes[-1], nested.found((args, kwargs), Tensor), self.copies.dtype
        key, asked = (scope, name, self._next((scope, name))), _type_asked(name, args, kwargs)
        narrows = asked if asked and asked.is_floating_point and asked.itemsize < 4 else None
        if asked and asked.is_floating_point and (name in _CASTS or name == "type"):
            func, args, kwargs = Tensor.to, (args[0], dtype), {}
        if "dropout" in name and isinstance(func, types.FunctionType) and kwargs.get("training"):
            kwargs["training"] = False
            self.mended.setdefault("dropout is switched off, though it stays on in eval mode", scope[0])
        if name == "scaled_dot_product_attention" and kwargs.get("dropout_p"):
            kwargs["dropout_p"] = 0.0
            self.mended.setdefault("dropout is switched off, though it stays on in eval mode", scope[0])
        if name == "rms_norm" and [*args[3:], kwargs.get("eps")][0] is None:
            args, kwargs = args[:3], kwargs | {"eps": torch.finfo(torch.float32).eps}
        if name == "embedding" and len(given) == 2 and unread(given[1]) and not kwargs.get("max_norm"):
            table = self.copies.name_of(given[1])
            assert table
            return Call(key, lambda ids, _: self.copies.rows(table, ids), tuple(given), {}, False, given)
        if any(self.copies.name_of(x) or x.dtype != self.copies.type_for(x.dtype) for x in given):
            args, kwargs = nested.mapped((args, kwargs), Tensor, self._real)
        if asked:
            args, kwargs = nested.mapped((args, kwargs), torch.dtype, self.copies.type_for)
        for target in (
            nested.found((args[:in_place], kwargs.get("out")), Tensor) if in_place or kwargs else ()
        ):
            self.copies.will_write(target)
        if dtype is torch.float64 and name in _ADD_A_MASK:
            rest, kwargs = nested.mapped((args[in_place:], kwargs), Tensor, _absorbing)
            args = (*args[:in_place], *rest)
        if narrows and dtype is torch.float32:  # only the truth does without the model's own rounding
            func = _rounding_to(narrows, func)
        return Call(key, func, args, kwargs, in_place, given, narrows)

    def _real(self, tensor: Tensor) -> Tensor:
        if name := self.copies.name_of(tensor):
            return self.copies[name]
        if (dtype := self.copies.type_for(tensor.dtype)) == tensor.dtype:
            return tensor
        if id(tensor) not in self._retyped:  # it was made outside torch, or before this pass
            self._retyped[id(tensor)] = tensor, tensor.detach().to(dtype)
        return self._retyped[id(tensor)][1]


def tensors_of(source: Array) -> dict[str, Tensor]:
    return {name: torch.from_numpy(value) for name, value in arrays.arguments(source).items()}


def _as_tensors(result: Any) -> dict[str, Tensor]:
    """All that a model returns, by its path. Tensors of floats come first."""
    floats, others = dict[str, Tensor](), dict[str, Tensor]()
    for path, leaf in nested.leaves(result):
        inside = getattr(leaf, "__dict__", leaf)  # of an object of the model's own, such as a distribution
        for inner, value in nested.leaves(leaf if isinstance(leaf, Tensor | nn.Module) else inside, path):
            into = floats if isinstance(leaf, Tensor) and leaf.is_floating_point() else others
            if value is leaf and isinstance(leaf, Number | np.bool_ | np.ndarray):
                value = torch.from_numpy(np.array(leaf)) if np.array(leaf).dtype.kind in "biufc" else None
            if isinstance(value, Tensor) and value.is_complex():
                value = torch.view_as_real(value.reshape(value.shape or 1).resolve_conj()).flatten(-2)
            if isinstance(value, Tensor):
                into[".".join(inner)] = value if value.layout is torch.strided else value.to_dense()
    return floats | others


def _in_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else torch.complex64 if dtype.is_complex else dtype


def _absorbing(term: Tensor) -> Tensor:
    """In float32, -1e9 swallows the score that it is added to, so a row that is all padding attends evenly."""
    if term.dtype is not torch.float64 or term.layout is not torch.strided or not term.numel():
        return term
    if not 1e8 <= max(abs(float(end)) for end in term.aminmax()) < 1e17:
        return term
    huge = term.abs() >= 1e8
    is_mask = not (term[huge].float().diff().any() or term[~huge].abs().gt(1e5).any() or term.ge(1e8).all())
    return term.where(~huge, term * 2.0**29) if is_mask else term  # as many bits as float64 has more


def _type_asked(name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> torch.dtype | None:
    if name == "type" and len(args) > 1 and not isinstance(args[1], torch.dtype):
        legacy = getattr(args[1], "__name__", args[1]).rpartition(".")[2].removesuffix("Tensor")
        name = _LEGACY_TYPES.get(legacy, "")
    return _CASTS.get(name) or next((x for x in (*args, *kwargs.values()) if type(x) is torch.dtype), None)


def _rounding_to(narrow: torch.dtype, func: Any) -> Callable[..., Any]:
    def rounded(*args: Any, **kwargs: Any) -> Any:
        return nested.mapped(func(*args, **kwargs), Tensor, lambda x: x.to(narrow).to(x.dtype))

    return rounded


@functools.cache
def _opened(func: types.FunctionType) -> types.FunctionType:
    """A function of torch's own, without the test by which it hands itself to us whole."""
    inside = vars(functional) | {"has_torch_function": lambda _: False}
    return types.FunctionType(func.__code__, inside, func.__name__, func.__defaults__, func.__closure__)


@contextlib.contextmanager
def _computing_in(dtype: torch.dtype, seed: int) -> Iterator[None]:
    """An epsilon or a mask value that is taken from the type must stay float32's, or the truth is another model's."""
    default, limits = torch.get_default_dtype(), torch.finfo
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(devices=[]))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.enter_context(torch.autocast("cpu", enabled=False))
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.callback(torch.set_default_dtype, default)
        stack.callback(setattr, torch, "finfo", limits)
        torch.default_generator.manual_seed(seed)
        torch.set_default_dtype(dtype)
        vars(torch)["finfo"] = lambda of=dtype: limits(torch.float32 if of is torch.float64 else of)
        yield
