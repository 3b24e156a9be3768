"""Everything that differs between a speech model's input and a text model's."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from convert.checkpoint import Checkpoint
from dumps.format import Array
from dumps.importers import as_array
from dumps.upstream import Architecture, TextInput
from parity.errors import ParityError
from parity.flags import Flag
from parity.inputs import audio, signals
from parity.inputs.clip import Clip

WITHOUT_FFMPEG = (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff")
_SUFFIXES = (*WITHOUT_FFMPEG, ".m4a", ".aac", ".webm", ".mp4")
SIGNAL = Flag("signal", "one of the sweep's made-up inputs; repeatable", metavar="KIND:LENGTH", many=True)


def files_in(folder: Path, suffixes: Sequence[str], kind: str, root: Path = Path()) -> list[Path]:
    """At any depth, by name. Hidden files, such as those that macOS leaves, are left out."""
    home = root / folder
    files = (path for path in home.rglob("*") if path.suffix.lower() in suffixes and not path.is_dir())
    found = (path.relative_to(home) for path in files)
    names = sorted(path for path in found if not any(part.startswith(".") for part in path.parts))
    if not names:
        raise ParityError(
            f"{folder} holds no {kind}.\nPass files, or a folder with some that end in {', '.join(suffixes)}."
        )
    return [folder / name for name in names]


@dataclass(frozen=True)
class Named:
    """An input that has not been read yet."""

    name: str
    settings: Mapping[str, Any]
    read: Callable[[], Array]
    file: Path | None = None
    text: str | None = None


class Inputs:
    """The inputs of one architecture. `checkpoint` is called only where an input needs it."""

    flag: Flag
    others: tuple[Flag, ...] = ()  # further flags that give such inputs
    placeholders: tuple[str, ...]  # in a --command, which needs one of them
    from_checkpoint = False  # inputs cannot be made without it, so goldens store them
    # Made-up inputs: for the selftest; for a benchmark; a short and a longer one for invariance checks.
    typical: str
    full: str
    pair: tuple[str, str]

    def __init__(
        self,
        architecture: Architecture,
        checkpoint: Callable[[], Checkpoint],
        folder: Path = Path(),
        window: Callable[[], int | None] = lambda: None,
    ) -> None:
        self.architecture, self._checkpoint, self._folder = architecture, checkpoint, folder
        self.window = functools.cache(window)

    @classmethod
    def given_in(cls, settings: Mapping[str, Any]) -> tuple[Any, ...]:
        return tuple(settings.get(cls.flag.name, ()))

    @classmethod
    def files(
        cls, source: Array, folder: Path, used: Collection[str], text: str | None = None
    ) -> dict[str, str]:
        """Write the input for another program, and return the values of its placeholders."""
        found = {cls.placeholders[0]: str(cls.write(source, folder))}
        if "text" in set(used) & set(cls.placeholders):
            if text is None:
                raise ParityError(
                    "this input has no text to put in place of {text}.\nPass --text, or use {tokens}."
                )
            (path := folder / "text.txt").write_bytes(text.encode())
            found["text"] = str(path)
        return found

    def named(self, given: Sequence[Any] = (), made_up: Sequence[str] = ()) -> list[Named]:
        """The inputs asked for, or the bundled one if there are none."""
        found = [self._given(value, number) for number, value in enumerate(self._expanded(given), 1)]
        return found + [self._made_up(name) for name in made_up] or [self._bundled()]

    def clips(self, given: Sequence[Any] = (), made_up: Sequence[str] = ()) -> list[Clip]:
        clips = [
            Clip(each.name, each.read(), each.settings, each.file, self.window, each.text)
            for each in self.named(given, made_up)
        ]
        shortest = self.architecture.input.shortest
        for clip in clips:
            if len(clip.source) < shortest:
                raise ParityError(
                    f"{clip.name} has {len(clip.source)} samples at 16 kHz, and {self.architecture.name} needs "
                    f"at least {shortest}.\nPass a longer recording."
                )
        return clips

    def signal(self, name: str) -> Clip:
        return self.clips(made_up=[name])[0]

    def sweep(self) -> list[tuple[str, int]]:
        """The kind and length of each made-up input that exposes ports."""
        raise NotImplementedError

    @staticmethod
    def write(source: Array, folder: Path) -> Path:
        """The input as a file that another program reads."""
        raise NotImplementedError

    def _expanded(self, given: Sequence[Any]) -> Sequence[Any]:
        return given

    def _lengths(self) -> list[int]:
        declared = self.architecture.input
        around = {edge + step for edge in declared.boundaries for step in (-1, 0, 1)}
        return sorted(length for length in {declared.shortest, *around} if length >= declared.shortest)

    def _made_up(self, name: str) -> Named:
        return Named(name, {SIGNAL.name: (name,)}, lambda: self._signal(name))

    def _signal(self, name: str) -> Array:
        raise NotImplementedError

    def _given(self, value: Any, number: int) -> Named:
        raise NotImplementedError

    def _bundled(self) -> Named:
        raise NotImplementedError


class Recordings(Inputs):
    flag = Flag(
        "audio",
        "recordings, or folders of them (default: bundled speech)",
        Path,
        metavar="PATH",
        many=True,
        listed=True,
        in_memory=lambda value: hasattr(value, "shape"),
    )
    placeholders = ("audio",)
    # Longer than an attention window, with a ragged last chunk and a last LFR row that needs the last frame.
    typical = "speech:150320"
    full, pair = "speech:480000", ("speech:37000", "noise:90000")
    _SIGNAL_LENGTH = 37_000  # no frame, row or chunk ends there

    def sweep(self) -> list[tuple[str, int]]:
        others = [(kind, self._SIGNAL_LENGTH) for kind in signals.AUDIO if kind != "speech"]
        return [("speech", length) for length in self._lengths()] + others

    @staticmethod
    def write(source: Array, folder: Path) -> Path:
        audio.write_wav(path := folder / "input.wav", source)
        return path

    def _expanded(self, given: Sequence[Any]) -> Sequence[Any]:
        return [
            each for value in given for each in (self._inside(value) if self._is_folder(value) else [value])
        ]

    def _is_folder(self, value: Any) -> bool:
        return isinstance(value, Path) and (self._folder / value).is_dir()

    def _inside(self, folder: Path) -> list[Path]:
        return files_in(folder, _SUFFIXES, "recordings", self._folder)

    def _signal(self, name: str) -> Array:
        return signals.make(name, None)

    def _given(self, value: Any, number: int) -> Named:
        settings = {self.flag.name: (value,)}
        if isinstance(value, Path):
            path = self._folder / value
            return Named(str(value), settings, lambda: audio.decode(path), path)
        name = f"audio array {number}"
        return Named(name, settings, lambda: audio.from_array(as_array(value, name), name))

    def _bundled(self) -> Named:
        return Named(audio.SPEECH.name, {}, lambda: audio.decode(audio.SPEECH), audio.SPEECH)


class Texts(Inputs):
    flag = Flag("text", "input for a text encoder; repeatable", many=True, blank=True)
    placeholders, from_checkpoint = ("tokens", "text"), True
    typical, full, pair = "tokens:96", "tokens:512", ("tokens:37", "tokens:90")

    def sweep(self) -> list[tuple[str, int]]:
        return [("tokens", length) for length in self._lengths()]

    @staticmethod
    def write(source: Array, folder: Path) -> Path:
        (path := folder / "input.txt").write_text(" ".join(map(str, source)) + "\n")
        return path

    @property
    def _declared(self) -> TextInput:
        assert isinstance(self.architecture.input, TextInput)
        return self.architecture.input

    def _signal(self, name: str) -> Array:
        return signals.make(name, lambda: self._declared.vocabulary(self._checkpoint()))

    def _given(self, value: Any, number: int) -> Named:
        return self._text(value, {self.flag.name: (value,)})

    def _bundled(self) -> Named:
        return self._text(self.bundled(), {})

    def _text(self, text: str, settings: Mapping[str, Any]) -> Named:
        def tokens() -> Array:
            return np.asarray(self._declared.tokenize(self._checkpoint(), self.checked(text)), np.int64)

        return Named(self.label(text), settings, tokens, text=text)

    @staticmethod
    def bundled() -> str:
        return audio.SPEECH.with_suffix(".txt").read_text(encoding="utf-8").strip()

    @staticmethod
    def label(text: str) -> str:
        return text if len(text) <= 40 else text[:37] + "..."

    @staticmethod
    def checked(text: str) -> str:
        if any("\ud800" <= char <= "\udfff" for char in text):
            raise ParityError("--text holds bytes that are not UTF-8.\nConvert it to UTF-8 first.")
        return text
