"""Kinds of layer, as seen while upstream's code runs, and edits that change what one of them computes.

An operation that no edit selects is computed by upstream's own call. `run` here is used only for a
hypothesis, or for an engine's declared rounding.
"""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dumps.format import Array
from dumps.front_end import FrontEndSpec
from dumps.reference.parameters import Parameters
from dumps.upstream import Options


@dataclass(frozen=True, eq=False)
class Context:
    """What surrounds an operation."""

    parameters: Parameters
    frames: int = 0
    step_input: Tensor | None = None
    earlier: tuple["Op", ...] = ()  # in this step
    traced: bool = False  # the model is none of ours, so it has no layer that only those have


@dataclass(frozen=True, eq=False)
class Op:
    name: str  # the module's path, where there is one
    context: Context

    @property
    def in_stack(self) -> tuple[str, int, str] | None:
        """For a module of a numbered block: the stack's path, the block's number and the path within it."""
        found = re.fullmatch(r"(.+?)\.(\d+)\.(.+)", self.name)
        return (found[1], int(found[2]), found[3]) if found else None

    def run(self) -> Any:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Choice(Op):
    options: Options

    def run(self) -> Options:
        return self.options


@dataclass(frozen=True, eq=False)
class Input(Op):
    """A model's main argument, where no front end of ours makes it."""

    x: Tensor
    audio: Array | None = None  # that its processor made it of

    def run(self) -> Tensor:
        return self.x


@dataclass(frozen=True, eq=False)
class FrontEnd(Op):
    spec: FrontEndSpec
    samples: Array
    dtype: Any

    def run(self) -> Tensor:
        return torch.from_numpy(self.spec(self.samples, self.dtype))


@dataclass(frozen=True, eq=False)
class Weighted(Op):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    # From a weight or a bias as a module stores it, to the same as this operation takes it.
    arrange: Callable[[Tensor], Tensor] = field(default=lambda stored: stored, kw_only=True)


@dataclass(frozen=True, eq=False)
class Linear(Weighted):
    def run(self) -> Tensor:
        return functional.linear(self.x, self.weight, self.bias)


@dataclass(frozen=True, eq=False)
class Conv(Weighted):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int

    def run(self) -> Tensor:
        convolve = (functional.conv1d, functional.conv2d, functional.conv3d)[self.weight.ndim - 3]
        return convolve(self.x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


@dataclass(frozen=True, eq=False)
class TransposedConv(Weighted):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    output_padding: tuple[int, ...]

    def run(self) -> Any:
        convolve = getattr(functional, f"conv_transpose{self.weight.ndim - 2}d")
        settings = self.stride, self.padding, self.output_padding, self.groups, self.dilation
        return convolve(self.x, self.weight, self.bias, *settings)


@dataclass(frozen=True, eq=False)
class Product(Op):
    """A product that is no layer: of two activations, or with a batch of matrices."""

    x: Tensor  # [..., rows, sum]
    y: Tensor  # [..., columns, sum]
    stored: bool  # `y` is a weight

    def run(self) -> Tensor:
        return self.x @ self.y.mT


@dataclass(frozen=True, eq=False)
class Lookup(Op):
    table: str
    ids: Tensor

    def run(self) -> Tensor:
        return self.context.parameters.rows(self.table, self.ids)


@dataclass(frozen=True, eq=False)
class Norm(Weighted):
    eps: float
    centred: bool  # LayerNorm, as against RMSNorm
    label: str = ""  # if it is neither
    statistics: tuple[Tensor, Tensor] | None = None  # a stored mean and variance, in place of the input's own
    before_branch: bool = True  # its input also passes round it, to a residual connection

    @property
    def kind(self) -> str:
        return self.label or ("LayerNorm" if self.centred else "RMSNorm")

    def moments(self) -> tuple[Tensor, Tensor]:
        """The input less its mean, if that is taken away, and its mean square."""
        if self.statistics:
            return self.x - self.statistics[0] * self.centred, self.statistics[1]
        x = self.x - self.x.mean(dim=-1, keepdim=True) if self.centred else self.x
        return x, x.square().mean(dim=-1, keepdim=True)

    def run(self) -> Tensor:
        if self.label:
            x, variance = self.moments()
            y = x * (variance + self.eps).rsqrt() * self.weight
            return y if self.bias is None else y + self.bias
        if self.centred:
            return functional.layer_norm(self.x, self.weight.shape, self.weight, self.bias, self.eps)
        y = functional.rms_norm(self.x, list(self.weight.shape), self.weight, self.eps)
        return y if self.bias is None else y + self.bias


@dataclass(frozen=True, eq=False)
class Activation(Op):
    x: Tensor

    def run(self) -> Any:
        if self.name == "gelu_tanh":
            return functional.gelu(self.x, approximate="tanh")
        if self.name == "gelu_quick":
            return self.x * torch.sigmoid(1.702 * self.x)
        return getattr(functional, "tanh" if self.name == "soft_cap" else self.name)(self.x)


@dataclass(frozen=True, eq=False)
class Attention(Op):
    q: Tensor  # [batch, heads, time, head size], like k, v and the result
    k: Tensor
    v: Tensor
    scale: float
    causal: bool
    mask: Tensor | None = None  # [queries, keys]: True where a key is visible, or a bias on the scores
    bias: Tensor | None = None  # added to the scores whatever the mask: relative positions, say, or padding
    scaled: bool = True  # by `scale` or before it; T5's is not
    crosses: bool = False  # its keys are another sequence than its queries
    rates: Tensor | None = None  # of RoPE, for each pair of channels that it has turned
    adjacent: bool = False  # RoPE pairs neighbours, and not the two halves

    @property
    def whole_mask(self) -> Tensor | None:
        """All that is added to the scores."""
        mask = self.mask
        if mask is None and self.causal:
            mask = torch.ones(self.q.shape[-2], self.k.shape[-2], dtype=torch.bool).tril()
        if mask is not None and mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=self.q.dtype).masked_fill(~mask, -torch.inf)
        return self.bias if mask is None else mask if self.bias is None else mask + self.bias

    def run(self) -> Tensor:
        mask = self.mask if self.bias is None else self.whole_mask
        return functional.scaled_dot_product_attention(
            self.q, self.k, self.v, mask, is_causal=self.causal and mask is None, scale=self.scale
        )


@dataclass(frozen=True, eq=False)
class Residual(Op):
    stream: Tensor
    branch: Tensor

    def run(self) -> Tensor:
        return self.stream + self.branch


@dataclass(frozen=True, eq=False)
class Positions(Op):
    table: Tensor  # [time, channels]
    first: int
    chunks: int  # how many times the table is laid over the input

    def run(self) -> Tensor:
        return self.table


@dataclass(frozen=True, eq=False)
class InputScale(Op):
    x: Tensor
    factor: float

    def run(self) -> Tensor:
        return self.x * self.factor


@dataclass(frozen=True, eq=False)
class Trim(Op):
    x: Tensor
    rows: Tensor

    def run(self) -> Tensor:
        return self.x[self.rows]


@dataclass(frozen=True, eq=False)
class Result(Op):
    """A step's tap, with its channels last."""

    value: Tensor
    turned: bool = False  # from the tap's own layout

    def run(self) -> Tensor:
        return self.value


def hollow(op: Op) -> Op:
    """The operation with its large tensors' shapes and not their values."""
    large: dict[str, Any] = {
        name: torch.zeros((), dtype=value.dtype).expand(value.shape)
        for name, value in vars(op).items()
        if isinstance(value, Tensor) and value.ndim > 1
    }
    source = op.context.step_input
    source = None if source is None else torch.zeros((), dtype=source.dtype).expand(source.shape)
    earlier = tuple(
        hollow(replace(each, context=replace(each.context, earlier=()))) for each in op.context.earlier
    )
    return replace(op, context=replace(op.context, step_input=source, earlier=earlier), **large)


# An operation's step, its class, and which one of that class it is in the step.
Place = tuple[str, type[Op], int]
Proceed = Callable[[Any], Any]


@dataclass(frozen=True)
class Edit:
    """`apply(op, proceed)` gives the result of each selected operation; `proceed` computes a changed one."""

    kind: type[Op]
    apply: Callable[[Any, Proceed], Any]
    places: Collection[Place] | None = None  # None selects every operation of the kind
    reshapes: bool = False  # it may change the number of rows
    where: Callable[[Any, Place], bool] | None = None  # a further condition
    piecewise: bool = False  # it may be applied to the items of a batch apart

    def selects(self, op: Op, place: Place) -> bool:
        listed = isinstance(op, self.kind) and (self.places is None or place in self.places)
        return listed and (self.where is None or self.where(op, place))
