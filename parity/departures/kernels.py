"""The kernel check in words."""

import math

import numpy as np

from parity.departures.places import name_of, place_of
from parity.graph.kernels import Finding, Kernels
from parity.graph.tensor import Tensor
from parity.graph.values import Node


def at(node: Node) -> str:
    where = ", ".join(filter(None, place_of(node)))
    return f"{name_of(node)} on {node.tensor.device or 'the CPU'}, built at {where}"


def told(finding: Finding) -> str:
    return "{}: {}. {}".format(*in_parts(finding))


def in_parts(finding: Finding) -> tuple[str, str, str]:
    """The node, what is wrong with it, and its tensors."""
    tensor = finding.node.tensor
    sources = " and ".join(_laid_out(each) for each in tensor.sources if each)
    size = f"; it is {finding.error:.2g} off, and the limit is {finding.limit:.2g}"
    said = finding.description + size * math.isfinite(finding.error)
    return at(finding.node), said, f"It makes {_laid_out(tensor)} from {sources}"


def _laid_out(tensor: Tensor) -> str:
    """In ggml's own order, as a debugger shows it."""
    strides = "" if tensor.layout.is_packed else f" with nb {list(tensor.strides[::-1])}"
    return f"{tensor.type} ne {list(tensor.shape[::-1])}{strides}"


def in_short(kernels: Kernels) -> str:
    said = f"{kernels.count:,} node{'s' * (kernels.count != 1)} on {' and '.join(filter(None, kernels.devices)) or 'the CPU'}"
    if kernels.findings or not kernels.summary:
        return f"{said}; {len(kernels.findings)} are wrong"
    name, worst = max(kernels.summary.items(), key=lambda each: each[1].error)
    off = np.format_float_positional(100 * worst.error, 2, fractional=False, trim="-")
    return f"{said}; the worst is {name}, {off}% off" + (worst.rounding and f", with {worst.rounding}")
