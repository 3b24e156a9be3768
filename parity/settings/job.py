"""A job: the settings of one run, checked, from which its reference, file, engine and inputs are built."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from convert.formats import registry
from convert.formats.base import Format
from convert.formats.llama_model import LlamaModel
from dumps.architectures import ARCHITECTURES
from dumps.decoders import DECODERS
from dumps.upstream import Architecture
from parity import flags, plugins
from parity.cache import Cache
from parity.engines.base import FILE, Engine, ShowsDecoder, Transcriber
from parity.engines.dump_file import DUMP
from parity.engines.llama_text import LlamaText
from parity.engines.registry import engines
from parity.errors import DoesNotApply, ParityError
from parity.flags import Flag, Spelling, as_flag
from parity.inputs.clip import Clip
from parity.inputs.kinds import SIGNAL
from parity.inputs.registry import kind_of
from parity.settings.run_flags import allowed_ids, engine_flags, input_flags, option_flags, run_flags
from parity.subjects.file import ModelFile
from parity.subjects.reference import Reference
from parity.subjects.traced import (
    TRANSFORMERS,
    OwnReference,
    file_and_name,
    is_traced,
    traced_architecture,
    traced_reference,
)
from parity.subjects.transformers import Asked
from parity.verdict.scope import AFTER

_OF_ANY_MODEL = LlamaModel()
_OF_A_MODULE = ("precision", "map", "allow", "leave_out", "until", "deep", "cause_budget", "details")


def _run_by(engine: type[Engine]) -> list[str]:
    """Those of our own architectures that it runs."""
    return (
        []
        if engine.traced
        else [
            arch
            for arch in engine.architectures or ARCHITECTURES
            if engine.formats is None or any(each.name in engine.formats for each in registry.holding(arch))
        ]
    )


def _takes_any(engine: type[Engine], arch: str) -> bool:
    """Whether it can run a traced architecture, for which there is no file of ours."""
    return (engine.formats is None or engine.traced) and arch in (engine.architectures or [arch])


@dataclass(frozen=True)
class Job:
    settings: Mapping[str, Any]  # those that differ from their defaults
    folder: Path = Path()  # relative paths start here
    repeatable: bool = True  # on a command line

    @classmethod
    def of(
        cls,
        given: Mapping[str, Any],
        folder: Path = Path(),
        spell: Spelling = as_flag,
        arch: str | None = None,
    ) -> "Job":
        """Check flags, keys or keywords: each alone, and then together. `arch` serves if nothing names one."""
        job = cls(flags.checked(run_flags(), given, spell), folder)
        if "arch" not in job.settings:
            if job.path and (not arch or (folder / job.path).exists()):
                arch = (
                    TRANSFORMERS
                    if _OF_ANY_MODEL.recognises(folder / job.path)
                    else registry.architecture_of(folder / job.path)
                )
            elif len(only := [a for e in engines() if e.name == job["engine"] for a in _run_by(e)]) == 1:
                (arch,) = only
            if not arch:
                raise ParityError(
                    f"there is no {spell('arch')}.\nAdd one of {', '.join(ARCHITECTURES)}, transformers, or FILE.py:NAME; "
                    f"or name a model file with {spell('file')}. For example: parity run --arch whisper"
                )
            job = cls({"arch": arch, **job.settings}, folder)
        if (job["arch"], job["engine"]) == ("qwen3-embedding", LlamaText.name) and job.path:
            job = cls(
                {**job.settings, "arch": TRANSFORMERS}, folder
            )  # to llama.cpp it is one embedder of many
        if job["arch"] not in ARCHITECTURES and not is_traced(job["arch"]):
            known = [*ARCHITECTURES, TRANSFORMERS, *plugins.installed(plugins.ARCHITECTURES)]
            raise ParityError(
                f"{spell('arch')} is {job['arch']!r:.80}.\nWrite one of {', '.join(known)}, or FILE.py:NAME."
            )
        job._check(spell)
        return job

    def __getitem__(self, name: str) -> Any:
        flag = run_flags()[name]
        return self.settings.get(name, () if flag.many else flag.default)

    # The objects

    @cached_property
    def architecture(self) -> Architecture:
        return ARCHITECTURES.get(self["arch"]) or traced_architecture(self["arch"])

    def reference(self) -> Reference:
        if self.architecture.traced:
            return traced_reference(self["arch"], self["model"], self.folder, self.given_file, self._asked)
        return Reference(
            self.architecture, self["model"], self["base"], self.options, self.folder, self.given_file
        )

    @property
    def _asked(self) -> Asked:
        templates = [self[name] for name in ("command", "capture") if self[name]]
        own = bool(self.path) and self._engine_class is LlamaText
        return Asked(
            all("{input}" in each for each in templates), own or bool(self["capture"] or self.path), own
        )

    @property
    def options(self) -> dict[str, Any]:
        return {name: self[name] for name in self.architecture.defaults}

    @property
    def has_file(self) -> bool:
        """Whether one is given, is read by the engine, or says how the weights are rounded."""
        if (needed := self.engine().needs_file) and self.architecture.traced and not self.path:
            raise ParityError(
                f"there is no converter for {self.architecture.name}, so there is no file to run.\n"
                "Pass a GGUF of llama.cpp as --file, or write the path of your model file into the command in place of {file}."
            )
        return bool(needed or self.path or self["type"] not in (None, "f32"))

    def prepare_file(self, reference: Reference, store: Cache) -> ModelFile:
        """The file that was given, or else a conversion."""
        return self.given_file or reference.convert(
            self.format, self["type"] or self.format.default_type or "f32", store
        )

    @property
    def given_file(self) -> ModelFile | None:
        return ModelFile(self.format, self.folder / self.path, str(self.path)) if self.path else None

    def engine(self) -> Engine:
        if isinstance(given := self["engine"], Engine):
            return given
        chosen = self._engine_class
        return chosen(**{flag.name: self.settings[flag.name] for flag in self._given(chosen.flags)})

    def clips(self, reference: Reference) -> list[Clip]:
        return reference.inputs.clips(*self.inputs)

    # What they are built from

    @property
    def inputs(self) -> tuple[tuple[Any, ...], tuple[str, ...]]:
        """The recordings or texts, and the made-up signals."""
        return kind_of(self.architecture).given_in(self.settings), self[SIGNAL.name]

    @property
    def allow(self) -> tuple[str, ...]:
        return allowed_ids(self["allow"])

    @property
    def left_out(self) -> tuple[str, ...]:
        until = self["until"] or self._engine_class.ends_at.get(self["arch"])
        return (*self["leave_out"], *([AFTER + until] if until else []))

    @property
    def path(self) -> Path | None:
        return self.settings.get(FILE.name)

    @cached_property
    def format(self) -> Format:
        return self._format_given or next(filter(self._read_by(self._engine_class), self._formats))

    @property
    def _formats(self) -> list[Format]:
        return [] if self.architecture.traced else registry.holding(self.architecture.name)

    @cached_property
    def _format_given(self) -> Format | None:
        if self.architecture.traced:
            return _OF_ANY_MODEL if self.path else None
        return registry.of_file(self.architecture.name, self.folder / self.path) if self.path else None

    @cached_property
    def _engine_class(self) -> type[Engine]:
        if isinstance(given := self["engine"], Engine):
            return type(given)
        # Two engines may share a name, one of them for traced models.
        for engine in sorted(engines(), key=lambda each: each.traced != (self["arch"] == TRANSFORMERS)):
            if engine.chosen_by.name in self.settings if engine.chosen_by else engine.name == given:
                return engine
        if self["arch"] == TRANSFORMERS and self.path:
            return LlamaText
        if self.architecture.traced:
            raise ParityError(
                f"no engine of ours runs {self.architecture.name}.\n"
                "Name yours with --dump, --command or --capture; parity dump lists the taps that it can write."
            )
        format = self._format_given or self._formats[0]
        return next((each for each in engines() if format.name in (each.formats or ())), engines()[0])

    @staticmethod
    def _read_by(engine: type[Engine]) -> Callable[[Format], bool]:
        return lambda format: engine.formats is None or format.name in engine.formats

    def _given(self, among: Iterable[Flag]) -> list[Flag]:
        return [flag for flag in flags.by_name(among).values() if flag.name in self.settings]

    def _able(self, spell: Spelling) -> str:
        """The engines that would do."""
        able = [each for each in engines() if not each.chosen_by and self["arch"] in _run_by(each)]
        given = self._format_given
        names = [each.name for each in able if not given or self._read_by(each)(given)]
        own = f"your own program as {spell('capture')} or {spell('command')}"
        return f"Pass {spell('engine')} {' or '.join(names)}, or {own}." if names else f"Pass {own}."

    def _check(self, spell: Spelling) -> None:
        def refuse_others(among: Iterable[Flag], valid: Iterable[str | None], what: str) -> None:
            if stray := [flag.name for flag in self._given(among) if flag.name not in list(valid)]:
                raise DoesNotApply(f"{spell(stray[0])} does not apply to {what}.\nLeave it out.", stray[0])

        arch, engine, every = self.architecture, self._engine_class, run_flags()
        choosers = [every["engine"], *(each.chosen_by for each in engines() if each.chosen_by)]
        if len(given := [spell(flag.name) for flag in self._given(choosers)]) > 1:
            raise ParityError(f"{' and '.join(given)} each name something to judge.\nPass one of them.")
        refuse_others(option_flags(), arch.defaults, arch.name)
        kind = kind_of(arch)
        refuse_others(input_flags(), [each.name for each in (kind.flag, *kind.others, SIGNAL)], arch.name)
        if arch.traced:
            refuse_others(
                [every[name] for name in ("file", "type", "base")],
                ["file"] * (arch.name == TRANSFORMERS),
                arch.name,
            )
        if arch.name == TRANSFORMERS and not (self["model"] or self.path):
            raise ParityError(f"transformers needs {spell('model')}.\nName a folder or a hub id.")
        called = spell(engine.chosen_by.name) if engine.chosen_by else f"the engine {engine.name}"
        if isinstance(self["engine"], Engine):
            refuse_others(engine_flags(), [], "an engine that is already built")
        refuse_others(engine_flags(), [flag.name for flag in engine.flags], called)
        if self.path:
            refuse_others([every["type"]], [], f"{self.path}, which has its own")
        if not (_takes_any(engine, arch.name) if arch.traced else arch.name in _run_by(engine)):
            raise ParityError(f"{engine.name} does not run {arch.name}.\n{self._able(spell)}")
        if not arch.traced and not self._read_by(engine)(self.format):
            raise ParityError(
                f"{called} does not read {self.path}, which is {self.format.kind}.\n{self._able(spell)}"
            )
        if not arch.traced and (arch.name not in DECODERS or arch.scores):
            refuse_others([every["decoder"]], [], f"{arch.name}, which has none")
        if self["decoder"] and arch.traced and not issubclass(engine, ShowsDecoder | LlamaText):
            raise ParityError(
                f"{spell('decoder')} follows the graphs of a ggml program.\nName that with {spell('capture')}."
            )
        if self["decoder"] and not (arch.traced or issubclass(engine, ShowsDecoder)):
            others = [each for each in engines() if issubclass(each, Transcriber)]
            others = [each for each in others if self._read_by(each)(self.format)]
            raise ParityError(
                f"{called} has no decoder that can be judged.\nPass {spell('engine')} "
                f"{others[0].name if others else 'transcribe-cpp'}, or a ggml program with {spell('capture')}."
            )
        if engine.one_input:
            refuse_others([every["sweep"]], [], f"{called}, which holds one input")
            if sum(map(len, self.inputs)) > 1:
                raise ParityError(
                    f"{called} holds one input, and several were given.\nPass the one that it was made from."
                )

    # The job as a whole

    def or_signal(self, name: str) -> "Job":
        """This job, with a made-up input if it names none."""
        if any(self.inputs) or not name:
            return self
        return replace(self, settings={**self.settings, SIGNAL.name: (name,)})

    def input_files(self) -> list[Path]:
        lists = (value if isinstance(value, tuple) else [value] for value in self.settings.values())
        values = [each for listed in lists for each in listed]
        code = (file_and_name(self["arch"]) or ())[:1]
        named = [*code, self["model"], self["base"], *(value for value in values if isinstance(value, Path))]
        parts = self.format.parts(self.folder / self.path).values() if self.path else ()
        return [*(self.folder / path for path in named if path), *parts]

    def command_line(self, inputs: Mapping[str, Any] | None = None) -> str:
        """The shell command that runs this job; with `inputs`, on those alone."""
        settings = dict(self.settings)
        if inputs is not None:
            others = {"sweep", *(flag.name for flag in input_flags())}
            settings = {name: value for name, value in settings.items() if name not in others} | dict(inputs)
        return flags.command_line(["run"], run_flags(), settings) if self.repeatable else ""


def in_memory(module: Any, inputs: Any, actual: Any, given: Mapping[str, Any]) -> tuple[Job, Reference]:
    """A module as the reference, and a dump of what an engine made of `inputs`."""
    from dumps.traced import nested
    from dumps.traced.own_module import UserModule

    settings = flags.checked({name: run_flags()[name] for name in _OF_A_MODULE}, given, str)
    own = UserModule.of(module, () if inputs is None else inputs, "the module")
    if isinstance(actual, Mapping) and all(isinstance(name, str) for name in actual):
        actual = dict(nested.named_arrays(actual))
    dump = DUMP.checked(actual, lambda _: "actual")
    job = Job({"arch": "the module", "dump": dump, **settings}, repeatable=False)
    return job, OwnReference(job.architecture, build=lambda: own)
