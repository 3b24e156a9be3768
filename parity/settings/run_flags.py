"""Every flag of `parity run`, gathered from the architectures, the inputs, the formats and the engines."""

from collections.abc import Iterable

import convert
from dumps.architectures import ARCHITECTURES
from parity.engines.base import FILE, Engine
from parity.engines.registry import engines
from parity.flags import Flag, by_name
from parity.inputs.kinds import SIGNAL
from parity.inputs.registry import KINDS
from parity.verdict.precision import NAMES

PRECISION = Flag("precision", "rounding allowed in activations (default: as declared)", choices=NAMES)
ALLOW = Flag(
    "allow",
    "a known departure, by the id beside its cause; the reference is changed alike",
    metavar="ID[,ID...]",
    many=True,
)
LEAVE_OUT = Flag(
    "leave_out",
    "a result that is not ported, by its key; or weights, tokens, rest-of-graph or a feature; the last line repeats it",
    metavar="KEY",
    many=True,
)
UNTIL = Flag("until", "judge an unfinished port as far as this tap; the last line says so", metavar="TAP")
DETAILS = Flag(
    "details",
    "also show where each tap was found, its other names, its floor, accumulated error and room in f16",
    bool,
)
SEARCHES = ("decoder", "sweep", "deep", "cause_budget", "details")  # what only a run with a reference can do


def allowed_ids(values: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(each.strip() for value in values for each in value.split(",") if each.strip()))


def arch_flag() -> Flag:
    return Flag("arch", "the architecture (default: that of --file)", choices=list(ARCHITECTURES))


def any_arch_flag() -> Flag:
    text = f"{', '.join(ARCHITECTURES)}, transformers, FILE.py:NAME or a plug-in's (default: that of --file)"
    return Flag("arch", text, metavar="ARCH")


def input_flags() -> list[Flag]:
    return [*(kind.flag for kind in KINDS.values()), SIGNAL]


def engine_flags() -> list[Flag]:
    return [flag for engine in engines() for flag in engine.flags]


def option_flags() -> list[Flag]:
    flags = []
    for architecture in ARCHITECTURES.values():
        for option in architecture.options:
            default, text = option.values[0], f"{architecture.name}: {option.help}"
            choices = () if isinstance(default, bool) else option.values
            flags.append(Flag(option.name, text, type(default), default, choices=choices))
    return flags


def run_flags() -> dict[str, Flag]:
    source = "a folder, a file, a hub id, seeded or seeded-full (default: the file's, or the published model)"
    return by_name(
        [
            any_arch_flag(),
            Flag("model", source, metavar="SOURCE"),
            Flag("base", "the model that a fine-tune or an adapter started from", metavar="SOURCE"),
            FILE,
            Flag(
                "type", "how weights are stored (default: f32, or f16 for whisper.cpp)", choices=convert.TYPES
            ),
            *input_flags(),
            Flag(
                "engine",
                "what to judge (default: ours, or the one that reads the file)",
                choices=list(dict.fromkeys(engine.name for engine in engines() if not engine.chosen_by)),
                in_memory=lambda value: isinstance(value, Engine),
            ),
            *engine_flags(),
            PRECISION,
            ALLOW,
            LEAVE_OUT,
            UNTIL,
            *option_flags(),
            Flag("decoder", "also judge the decoder: its prompt, layers and logits", bool, False),
            Flag("sweep", "add boundary lengths, hard signals and invariance checks", bool, False),
            Flag("deep", "seek known faults under the engine's rounding (default: unless it is f32)", bool),
            Flag(
                "cause_budget",
                "work on causes, as an idle machine's time (default: 60)",
                float,
                60.0,
                "SECONDS",
            ),
            DETAILS,
        ]
    )
