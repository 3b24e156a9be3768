"""Watch the torch calls that upstream makes: keep float64 through its casts, and name each operation."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from dumps.reference import ops
from dumps.reference.steps import Steps
from dumps.upstream import Site, Upstream

_ATTENTION_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def through_tap(steps: Steps, site: Site, value: Tensor) -> Tensor:
    """Show `value` to the pass in the tap's layout, and return what comes back in upstream's."""
    was_busy, steps.busy = steps.busy, True
    try:
        rows = value.transpose(-1, -2) if site.channels_first else value
        rows = steps.reach(rows.reshape(rows.shape[-site.axes :])).reshape(rows.shape)
        return rows.transpose(-1, -2) if site.channels_first else rows
    finally:
        steps.busy = was_busy


class Calls(TorchFunctionMode):
    def __init__(self, steps: Steps, upstream: Upstream, float64: bool) -> None:
        super().__init__()
        self._steps = steps
        self._upstream = upstream
        self._float64 = float64
        self._modules = {
            id(value): name.rpartition(".")[0] for name, value in steps.context.parameters.items()
        }
        self._counts: Counter[str] = Counter()
        self._scores: tuple[Tensor, Tensor, Tensor] | None = None
        self._scale = 1.0

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        steps, kwargs = self._steps, kwargs or {}
        if steps.busy:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "").strip("_")
        if self._float64:
            func = Tensor.double if func is Tensor.float else func
            args = tuple(torch.float64 if arg is torch.float32 else arg for arg in args)
            kwargs = {key: torch.float64 if arg is torch.float32 else arg for key, arg in kwargs.items()}
        call = partial(func, *args, **kwargs)

        first_position = self._first_position()
        if first_position is not None and name in ("add", "iadd") and _both_real(args):
            return func(args[0], self._positions(args[0], args[1], first_position))
        result = self._operation(name, call, args, kwargs) if steps.watching else call()

        site = self._upstream.sites.get(steps.current)
        self._counts[name] += 1
        if site and site.at == "result" and (site.name, site.nth + 1) == (name, self._counts[name]):
            return through_tap(steps, site, result)
        return result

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

    def _operation(
        self, name: str, call: Callable[[], Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> Any:
        context = self._steps.context
        op: ops.Op | None = None
        if name == "linear":
            op = ops.Linear(self._modules[id(args[1])], context, *args)
        elif name in ("conv1d", "conv2d"):
            op = ops.Conv(self._modules[id(args[1])], context, *args)
        elif name in ("gelu", "relu", "silu"):
            op = ops.Activation(name, context, args[0])
        elif name == "scaled_dot_product_attention":
            op = self._fused_attention(dict(zip(_ATTENTION_ARGUMENTS, args, strict=False)) | dict(kwargs))
        elif name in ("matmul", "softmax") and args[0].ndim == 4:
            return self._manual_attention(name, call, args)
        elif name == "add" and _both_real(args) and self._is_stream(args[0]):
            op = ops.Residual("", context, *args)
        elif name in ("mul", "imul") and self._first_position() is not None and isinstance(args[1], float):
            op = ops.InputScale("", context, *args)
        elif name == "index_select":
            op = ops.Trim("", context, args[0], args[2])
        return self._steps.perform(op, call) if op else call()

    def _is_stream(self, x: Tensor) -> bool:
        """Every block here is pre-norm, so the residual stream is whatever a norm has read."""
        return any(isinstance(op, ops.Norm) and op.x is x for op in self._steps.context.earlier)

    def _fused_attention(self, given: Mapping[str, Any]) -> ops.Attention:
        q = given["query"]
        k, v = (given[x].repeat_interleave(q.shape[1] // given[x].shape[1], dim=1) for x in ("key", "value"))
        scale = given.get("scale") or q.shape[-1] ** -0.5
        causal = bool(given.get("is_causal"))
        return ops.Attention("", self._steps.context, q, k, v, scale, causal, given.get("attn_mask"))

    def _manual_attention(self, name: str, call: Callable[[], Any], args: tuple[Any, ...]) -> Any:
        """funasr spells attention as matmul, softmax, matmul. The three are taken as one operation."""
        if self._scores is None:
            self._scores = (args[0], args[1].transpose(-1, -2), call())
            return self._scores[2]
        q, k, scores = self._scores
        if name == "softmax":
            self._scale = float(args[0].abs().max() / scores.abs().max())
            return call()
        self._scores = None
        return self._steps.perform(
            ops.Attention("", self._steps.context, q, k, args[1], self._scale, False), call
        )


def _both_real(args: tuple[Any, ...]) -> bool:
    return len(args) == 2 and all(isinstance(arg, Tensor) and arg.is_floating_point() for arg in args)
