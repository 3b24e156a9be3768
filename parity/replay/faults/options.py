"""The engine was given, or assumes, another option than the reference."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dumps.reference.ops import Choice
from parity.replay.fault import Fault


def _option(name: str, field: str, says: str | Callable[[Any, Any], str]) -> Fault:
    return Fault(
        name,
        Choice,
        says,
        lambda op, value, run: run(replace(op, options=replace(op.options, **{field: value}))),
        when=lambda op: field in op.context.choices,
        values=lambda op: [
            value for value in op.context.choices[field] if value != getattr(op.options, field)
        ],
    )


_PREFIX = {True: "withitn (--itn)", False: "woitn (no --itn)"}

FAULTS = [
    _option("language prefix", "language", "the language prefix is {v}, not {op.options.language}"),
    _option(
        "ITN prefix",
        "itn",
        lambda op, v: f"the text-normalisation prefix is {_PREFIX[v]}, not {_PREFIX[not v]}",
    ),
    _option("attention mode", "attention", "attention is {v}, not {op.options.attention}"),
]
