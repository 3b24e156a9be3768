"""A job: everything that `parity run` is told. Each field is a flag, and a key of `parity.toml`."""

import argparse
import contextlib
import dataclasses
import math
import shlex
from collections.abc import Collection
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import convert
from dumps.architectures import ARCHITECTURES
from dumps.upstream import Architecture, Options
from parity.errors import ParityError
from parity.verdict.limits import PRECISIONS

ENGINES = ("native", "transcribe-cpp", "onnxruntime")


def positive(text: str) -> int:
    if not text.isdecimal() or not 0 < int(text) <= 4096:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 4096")
    return int(text)


def relative_error(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a relative error, such as 1e-3")


def _flag(default: Any, text: str, **argparse_options: Any) -> Any:
    return field(default=default, metadata={"help": text, **argparse_options})


def _choices(option: str) -> list[Any]:
    return list(
        dict.fromkeys(value for arch in ARCHITECTURES.values() for value in arch.options.get(option, ()))
    )


@dataclass(frozen=True)
class Job:
    arch: str = field(metadata={"help": "the architecture", "choices": list(ARCHITECTURES), "required": True})
    model: str | None = _flag(
        None,
        "a folder, a file, a hub id, seeded or seeded-full (default: the published model)",
        metavar="SOURCE",
    )
    base: str | None = _flag(None, "the model that a fine-tune or an adapter started from", metavar="SOURCE")
    gguf: Path | None = _flag(
        None, "check this file against --model, weight by weight too", type=Path, metavar="FILE"
    )
    onnx: Path | None = _flag(None, "check this ONNX export against --model", type=Path, metavar="FILE")
    type: str | None = _flag(None, "how weights are stored (default: f32)", choices=list(convert.TYPES))
    audio: tuple[Path, ...] = _flag(
        (), "a recording (default: bundled speech); repeatable", type=Path, metavar="FILE"
    )
    text: tuple[str, ...] = _flag((), "input for a text encoder; repeatable")
    signal: tuple[str, ...] = _flag(
        (), "one of the sweep's made-up inputs; repeatable", metavar="KIND:LENGTH"
    )
    engine: str | None = _flag(None, "what to judge (default: native)", choices=ENGINES)
    dump: Path | None = _flag(None, "judge what another engine already dumped", type=Path, metavar="PATH")
    command: str | None = _flag(
        None, "judge a program; {gguf}, {audio} and {out} are filled in", metavar="TEMPLATE"
    )
    map: tuple[str, ...] = _flag(
        (), "rename a tensor; {n} is a block number; repeatable", metavar="THEIRS=OURS"
    )
    precision: str | None = _flag(
        None, "rounding allowed in activations (default: as declared)", choices=PRECISIONS
    )
    device: str = _flag("cpu", "cpu, auto, cuda, vulkan, metal or a name from `parity devices`", metavar="D")
    provider: str | None = _flag(
        None, "ONNX Runtime's provider (default: the best)", choices=["tensorrt", "cuda", "cpu"]
    )
    device_id: int = _flag(0, "which GPU ONNX Runtime uses", type=int, metavar="N")
    threads: int | None = _flag(
        None, "engine threads (default: all cores; ONNX Runtime: 1)", type=positive, metavar="N"
    )
    flash: bool = _flag(True, "flash attention (default) or manual", action=argparse.BooleanOptionalAction)
    kernels: str | None = _flag(None, "tuned (default on CPU) or plain ggml", choices=["tuned", "stock"])
    attention: str = _flag(
        "full", "qwen3-asr: attend to the whole clip or in windows", choices=_choices("attention")
    )
    language: str = _flag("auto", "sensevoice: the language prefix", choices=_choices("language"))
    itn: bool = _flag(
        False, "sensevoice: the text-normalisation prefix", action=argparse.BooleanOptionalAction
    )
    sweep: bool = _flag(
        False, "add boundary lengths, hard signals and invariance checks", action="store_true"
    )

    def __post_init__(self) -> None:
        text = self.architecture.tokenize is not None
        for name in ("model", "base", "command"):  # an unset shell variable must not select the default
            if getattr(self, name) is not None and not getattr(self, name).strip():
                raise ParityError(f"--{name} is empty.\nGive it a value, or leave it out.")
        engines = [f"--{name}" for name in ("engine", "dump", "command") if getattr(self, name)]
        if len(engines) > 1:
            raise ParityError(f"{' and '.join(engines)} each name something to judge.\nPass one of them.")
        inputs = len(self.audio) + len(self.text) + len(self.signal)
        native, onnx = self.engine_name == "native", self.engine_name == "onnxruntime"
        applies = {
            **{
                option.name: (option.name in self.architecture.options, self.arch)
                for option in fields(Options)
            },
            "audio": (not text, self.arch),
            "text": (text, self.arch),
            "type": (
                not self.gguf and (not onnx or self.type == "f32"),
                "ONNX, or a --gguf file, which has its own",
            ),
            "sweep": (not self.dump, "--dump, which holds one input"),
            "map": (bool(self.dump or self.command), "a built-in engine"),
            **dict.fromkeys(("kernels", "device"), (native, "any engine but native")),
            **dict.fromkeys(("onnx", "provider", "device_id"), (onnx, "any engine but onnxruntime")),
            "flash": (self.engine_name in ("native", "transcribe-cpp", "reference"), "this engine"),
            "threads": (not self.dump, "--dump"),
            "gguf": (not onnx, "onnxruntime"),
        }
        for name, (valid, what) in applies.items():
            if not valid and getattr(self, name) != DEFAULTS[name]:
                raise ParityError(f"{_spelled(name)} does not apply to {what}.\nLeave it out.")
        if self.engine_name == ("transcribe-cpp" if text else "onnxruntime"):
            raise ParityError(f"{self.engine_name} does not run {self.arch}.\nUse --engine native.")
        if self.dump and inputs > 1:
            raise ParityError(
                "--dump holds one input, and several were given.\nPass the one that it was made from."
            )

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.arch]

    @property
    def options(self) -> Options:
        return Options(**{option.name: getattr(self, option.name) for option in fields(Options)})

    @property
    def engine_name(self) -> str:
        given = self.engine or ("dump" if self.dump else "command" if self.command else None)
        return given or ("onnxruntime" if self.onnx else "native")

    def input_files(self) -> list[Path | str | None]:
        return [self.model, self.base, self.gguf, self.onnx, self.dump, *self.audio]

    def or_signal(self, name: str) -> "Job":
        """This job, with a made-up input if it names none."""
        return self if self.audio or self.text or self.signal else replace(self, signal=(name,))

    def without_inputs(self) -> "Job":
        return replace(self, audio=(), text=(), signal=(), sweep=False)

    def command_line(self) -> str:
        """The shell command that runs this job."""
        words = ["parity", "run"]
        for name, default in DEFAULTS.items():
            value, flag = getattr(self, name), _spelled(name)
            if value == default:
                continue
            if isinstance(value, bool):
                words.append(flag if value else _spelled(f"no_{name}"))
                continue
            for item in [str(item) for item in value] if isinstance(value, tuple) else [str(value)]:
                words += [f"{flag}={item}"] if item.startswith("-") else [flag, item]
        return shlex.join(words)


DEFAULTS = {item.name: None if item.default is dataclasses.MISSING else item.default for item in fields(Job)}


def _spelled(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flags(
    parser: argparse.ArgumentParser, names: Collection[str] = DEFAULTS.keys(), **changes: Any
) -> None:
    """Add the named flags; `changes` gives other argparse options for some."""
    for item in fields(Job):
        if item.name in names:
            repeatable = {"action": "append"} if item.default == () else {}
            options = {**item.metadata, **repeatable, **changes.get(item.name, {})}
            parser.add_argument(_spelled(item.name), default=None, **options)


def from_arguments(arguments: argparse.Namespace, **changes: Any) -> Job:
    given = {name: getattr(arguments, name, None) for name in DEFAULTS} | changes
    values: dict[str, Any] = {
        k: tuple(v) if isinstance(v, list) else v for k, v in given.items() if v is not None
    }
    return Job(**values)
