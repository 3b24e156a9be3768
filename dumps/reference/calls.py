"""Watch the torch calls that upstream makes: give them their weights, keep float64 through casts, name each one."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dumps.reference import ops
from dumps.reference.parameters import Parameters
from dumps.reference.pieces import Pending, computed, deferred, on_rows, pending_of, piece_size
from dumps.reference.steps import Steps
from dumps.upstream import Site, Upstream
from dumps.weights import unread

_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_ACTIVATIONS = ("gelu", "relu", "silu")
_READ_NO_VALUES = ("get", "size", "dim", "len", "is_floating_point")
_ROW_BY_ROW = ("masked_fill", "softmax", "dropout", "mul", "div")
_LONG_BATCH = 16


def through_tap(steps: Steps, site: Site, value: Tensor) -> Tensor:
    """Show `value` to the pass in the tap's layout, and return what comes back in upstream's."""
    with steps.ours():
        rows = value.transpose(-1, -2) if site.channels_first else value
        batch = rows.shape[: -site.axes]
        rows = steps.reach(rows.reshape(rows.shape[-site.axes :]))
        rows = rows.reshape(*batch, *rows.shape)
        return rows.transpose(-1, -2) if site.channels_first else rows


class Calls(TorchFunctionMode):
    def __init__(self, steps: Steps, upstream: Upstream, parameters: Parameters) -> None:
        super().__init__()
        self._steps, self._upstream, self._parameters = steps, upstream, parameters
        self._counts: Counter[str] = Counter()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        steps, kwargs = self._steps, kwargs or {}
        name = getattr(func, "__name__", "").strip("_")
        if steps.busy or name in _READ_NO_VALUES:
            return func(*args, **kwargs)
        if name == "embedding" and (rows := self._parameters.looked_up(args[0], args[1])) is not None:
            return rows
        if name in ("linear", "conv1d", "conv2d") and (source := unread(args[1])):
            steps.matrices.setdefault(steps.current, set()).update(source.names)
        if self._parameters.dtype is torch.float64 and func is Tensor.float:
            func = Tensor.double
        args = tuple(map(self._argument, args))
        kwargs = {key: self._argument(arg) for key, arg in kwargs.items()}
        if (later := self._in_pieces(name, func, args, kwargs)) is not None:
            return later
        args = tuple(map(computed, args))
        idle = name in _ACTIVATIONS and steps.current in steps.skipped
        call: Callable[[], Any] = (lambda: args[0]) if idle else partial(func, *args, **kwargs)

        first_position = self._first_position()
        if first_position is not None and name in ("add", "iadd") and _both_real(args):
            return func(args[0], self._positions(args[0], args[1], first_position))
        op = self._operation(name, args, kwargs) if steps.watching else None
        result = steps.perform(op, call) if op else call()

        site = self._upstream.sites.get(steps.current)
        self._counts[name] += 1
        if site and site.at == "result" and (site.name, site.nth + 1) == (name, self._counts[name]):
            return through_tap(steps, site, result)
        return result

    def _argument(self, value: Any) -> Any:
        return self._parameters.dtype if value is torch.float32 else self._parameters.real(value)

    def _first_position(self) -> int | None:
        step, first = self._upstream.positions or ("", 0)
        return first if step == self._steps.current else None

    def _positions(self, x: Tensor, table: Tensor, first: int) -> Tensor:
        steps = self._steps
        site = self._upstream.sites[steps.current]
        if steps.watching:
            rows = table.reshape(table.shape[-2:])
            table = steps.perform(ops.Positions("", steps.context, rows, first, len(x)), lambda: rows)
        return through_tap(steps, site, table) if site.at == "positions" else table

    def _operation(self, name: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> ops.Op | None:
        context = self._steps.context
        op: ops.Op | None = None
        if name == "linear":
            op = ops.Linear(args[1].module, context, *args)
        elif name in ("conv1d", "conv2d"):
            op = ops.Conv(args[1].module, context, *args)
        elif name in _ACTIVATIONS:
            op = ops.Activation(name, context, args[0])
        elif name == "scaled_dot_product_attention":
            op = self._fused_attention(dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | dict(kwargs))
        elif name == "add" and _both_real(args) and self._is_stream(args[0]):
            op = ops.Residual("", context, *args)
        elif name in ("mul", "imul") and self._first_position() is not None and isinstance(args[1], float):
            op = ops.InputScale("", context, *args)
        elif name == "index_select":
            op = ops.Trim("", context, args[0], args[2])
        return op

    def _is_stream(self, x: Tensor) -> bool:
        """Every block here is pre-norm, so the residual stream is whatever a norm has read."""
        return any(isinstance(op, ops.Norm) and op.x is x for op in self._steps.context.earlier)

    def _fused_attention(self, given: Mapping[str, Any]) -> ops.Attention:
        q = given["query"]
        k, v = (given[x].repeat_interleave(q.shape[1] // given[x].shape[1], dim=1) for x in ("key", "value"))
        scale = given.get("scale") or q.shape[-1] ** -0.5
        causal = bool(given.get("is_causal"))
        return ops.Attention("", self._steps.context, q, k, v, scale, causal, given.get("attn_mask"))

    def _in_pieces(
        self, name: str, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Tensor | None:
        """The result of a call that is put off, or that ends an attention which was."""
        if not args or not isinstance(x := args[0], Tensor) or x.ndim != 4:
            return None
        pending = pending_of(x)
        if pending and pending.scores:
            return self._on_scores(name, func, args, kwargs, pending)
        if name == "matmul":  # funasr spells attention as matmul, softmax, matmul: one operation to us
            shape = (*x.shape[:-1], args[1].shape[-1])
            size = piece_size(x.element_size() * math.prod(shape) // shape[-2])
            scores = (x, args[1].transpose(-1, -2), 1.0)
            return deferred(
                Pending(-2, size, lambda part: func(x[..., part, :], args[1]), scores), shape, x.dtype
            )
        if self._steps.current in self._steps.skipped:
            return None
        apart = not self._steps.on_operation and all(edit.piecewise for edit in self._steps.edits)
        if apart and ((name == "conv2d" and len(x) > _LONG_BATCH) or (pending and name in _ACTIVATIONS)):
            return self._by_item(
                name, func, args, kwargs, pending or Pending(-4, _LONG_BATCH // 4, x.__getitem__)
            )
        return None

    def _on_scores(
        self, name: str, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], pending: Pending
    ) -> Tensor | None:
        assert pending.scores
        (q, k, scale), steps, rows = pending.scores, self._steps, args[0].shape[-2]
        if name == "matmul":
            whole = partial(pending.then(lambda weights, _: func(weights, args[1])).whole, rows)
            op = ops.Attention("", steps.context, q, k, args[1], scale, False)
            result: Tensor = steps.perform(op, whole) if steps.watching else whole()
            return result
        if name not in _ROW_BY_ROW:
            return None
        scale *= {"mul": args[-1], "div": 1 / args[-1]}[name] if name in ("mul", "div") else 1
        later = replace(pending.then(on_rows(func, args[1:], kwargs, rows)), scores=(q, k, scale))
        return deferred(later, args[0].shape, args[0].dtype)

    def _by_item(
        self, name: str, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], pending: Pending
    ) -> Tensor:
        """Convolutions over many chunks of audio, a few chunks at a time."""
        steps = self._steps
        op: Any = self._operation(name, args, kwargs) if steps.watching else None
        edits = steps.meet(op) if op else []
        later = pending.then(
            lambda x, _: steps.apply(replace(op, x=x), edits) if edits else func(x, *args[1:], **kwargs)
        )
        first = later.piece(slice(0, 1))
        return deferred(later, (len(args[0]), *first.shape[1:]), first.dtype)


def _both_real(args: tuple[Any, ...]) -> bool:
    return len(args) == 2 and all(isinstance(arg, Tensor) and arg.is_floating_point() for arg in args)
