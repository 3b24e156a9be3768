"""Hooks on upstream's modules: taps at their inputs and outputs, norms, and steps that need not run."""

from collections import Counter
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dumps.reference import ops
from dumps.reference.calls import through_tap
from dumps.reference.steps import Steps
from dumps.upstream import Site


def _split(output: Any) -> tuple[Tensor, tuple[Any, ...] | None]:
    return (output[0], output[1:]) if isinstance(output, tuple) else (output, None)


def _join(value: Tensor, rest: tuple[Any, ...] | None) -> Any:
    return value if rest is None else (value, *rest)


def _is_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.LayerNorm) or type(module).__name__.endswith("RMSNorm")


class ModuleHooks:
    """A model whose modules report to the pass that `begin` names."""

    def __init__(self, model: nn.Module, sites: Mapping[str, Site]) -> None:
        self.model = model.eval().requires_grad_(False)
        self._sites = sites
        self._counts: Counter[str] = Counter()
        self._outputs: dict[
            tuple[str, torch.dtype], tuple[torch.Size, torch.Size, tuple[Any, ...] | None]
        ] = {}
        tapped = {site.name for site in sites.values() if site.at in ("input", "output")}
        for name, module in model.named_modules():
            if name in tapped or _is_norm(module) or isinstance(module, nn.Conv1d | nn.Conv2d):
                # A module that holds other taps must run for them to be reached.
                skippable = not any(other.startswith(name + ".") for other in tapped)
                module.forward = partial(self._forward, name, module, module.forward, skippable)

    def begin(self, steps: Steps, dtype: torch.dtype) -> None:
        self._steps, self._dtype = steps, dtype
        self._counts.clear()

    def end(self) -> None:
        del self._steps  # it holds the pass's tensors

    def _tap(self, at: str, name: str, nth: int, value: Tensor) -> Tensor:
        site = self._sites[self._steps.current]
        if (site.at, site.name, site.nth) == (at, name, nth):
            return through_tap(self._steps, site, value)
        return value

    def _forward(
        self,
        name: str,
        module: nn.Module,
        forward: Callable[..., Any],
        skippable: bool,
        x: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        steps, nth = self._steps, self._counts[name]
        self._counts[name] += 1
        x = self._tap("input", name, nth, x)
        seen, shape, rest = self._outputs.get((name, self._dtype), (None, torch.Size(), None))
        if skippable and steps.current in steps.skipped and seen == x.shape:
            value = torch.zeros(shape, dtype=self._dtype)
        else:
            call = partial(forward, x, *args, **kwargs)
            watched = steps.watching and _is_norm(module)
            output = steps.perform(self._norm(name, module, x), call) if watched else call()
            value, rest = _split(output)
            if not steps.reshaped:
                self._outputs[name, self._dtype] = (x.shape, value.shape, rest)
        return _join(self._tap("output", name, nth, value), rest)

    def _norm(self, name: str, module: Any, x: Tensor) -> ops.Norm:
        centred = isinstance(module, nn.LayerNorm)
        eps, context = module.eps if centred else module.variance_epsilon, self._steps.context
        weight, bias = (context.parameters.get(f"{name}.{part}") for part in ("weight", "bias"))
        assert weight is not None
        return ops.Norm(name, context, x, weight, bias, eps, centred)
