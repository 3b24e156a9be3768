"""The engine was given, or assumes, another option than the reference."""

from typing import Any

from dumps.architectures import OPTIONS
from dumps.reference.ops import Choice
from dumps.upstream import Option
from parity.faults.fault import Fault


def _mistaken(option: Option) -> Fault:
    def says(op: Choice, value: Any) -> str:
        wrong, right = (option.spelled.get(each, each) for each in (value, op.options[option.name]))
        return f"{option.subject} is {wrong}, not {right}"

    return Fault(
        f"{option.name} option",
        Choice,
        says,
        lambda op, value, run: {**run(op), option.name: value},
        when=lambda op: option.name in op.options,
        values=lambda op: [value for value in option.values if value != op.options[option.name]],
    )


FAULTS = [_mistaken(option) for option in OPTIONS.values()]
