"""The inputs of a traced model: arrays by argument name, from a file or from the model's own processor."""

import zipfile
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import gguf
import numpy as np

from convert.checkpoint import Checkpoint
from dumps.format import Array
from dumps.importers import as_array
from dumps.traced import arrays
from dumps.upstream import Architecture
from parity.errors import ParityError
from parity.flags import Flag
from parity.inputs import signals
from parity.inputs.kinds import Inputs, Named, Recordings, Texts

INPUT = Flag(
    "input",
    "arrays for a traced model, by argument name; repeatable",
    Path,
    metavar="FILE.npz",
    many=True,
    in_memory=lambda value: isinstance(value, Mapping),
)
_HOW = "Write it with numpy.savez(FILE, NAME=array, ...), under the names of the model's arguments."


class Processor(Protocol):
    """Makes a model's arguments. What is not given, it makes up."""

    @property
    def checkpoint(self) -> Checkpoint: ...

    def arguments(self, **what: Any) -> Mapping[str, Array]:
        """`what` may hold `given` arrays, `samples`, a `text`, or a number of `tokens`."""

    def sweep(self) -> list[tuple[str, int]]: ...


class Arguments(Inputs):
    flag, others = INPUT, (Recordings.flag, Texts.flag)
    from_checkpoint, typical = True, ""
    placeholders = ("input", "input_gguf", "tokens", "text", "audio")

    def __init__(self, architecture: Architecture, processor: Processor, folder: Path) -> None:
        super().__init__(architecture, lambda: processor.checkpoint, folder)
        self._processor, self._recordings = processor, Recordings(architecture, self._checkpoint, folder)

    @classmethod
    def given_in(cls, settings: Mapping[str, Any]) -> tuple[Any, ...]:
        """Each is the settings of one input. A recording goes with a text, which a decoder is made to read."""
        files, recordings, texts = (settings.get(flag.name, ()) for flag in (cls.flag, *cls.others))
        found: list[dict[str, Any]] = [{INPUT.name: each} for each in files]
        if not (recordings and texts):
            return (*found, *({"audio": each} for each in recordings), *({"text": each} for each in texts))
        if len(texts) not in (1, len(recordings)):
            raise ParityError("the recordings and the texts do not pair up.\nPass one text, or one for each.")
        return (
            *found,
            *({"audio": each, "text": texts[n % len(texts)]} for n, each in enumerate(recordings)),
        )

    @classmethod
    def files(
        cls, source: Array, folder: Path, used: Collection[str], text: str | None = None
    ) -> dict[str, str]:
        held, found = arrays.unpacked(source), {}
        writers: dict[str, tuple[str, Callable[[Array], object]]] = {
            "tokens": ("input_ids", lambda ids: Texts.write(ids.ravel(), folder)),
            "text": (arrays.TEXT, lambda data: _written(folder / "text.txt", data.tobytes())),
            "audio": (arrays.AUDIO, lambda samples: Recordings.write(samples, folder)),
        }
        for name in writers.keys() & used:
            if writers[name][0] not in held:
                raise ParityError(f"this input has no {name} to put in place of {{{name}}}.\nUse {{input}}.")
            found[name] = str(writers[name][1](held[writers[name][0]]))
        if "input" in used:
            with zipfile.ZipFile(path := folder / "input.npz", "w") as archive:
                # Numpy.savez keeps some names for itself.
                for name, value in arrays.arguments(source).items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, value)
            found["input"] = str(path)
        if "input_gguf" in used:
            found["input_gguf"] = str(_as_gguf(arrays.arguments(source), folder / "input.gguf"))
        return found

    def _expanded(self, given: Sequence[Any]) -> Sequence[Any]:
        return [
            each | ({"audio": one} if "audio" in each else {})
            for each in given
            for one in self._recordings._expanded([each.get("audio")])
        ]

    def _given(self, value: Any, number: int) -> Named:
        settings, text = {name: (each,) for name, each in value.items()}, value.get("text")
        if isinstance(given := value.get(INPUT.name), Path):
            path = self._folder / given
            return Named(str(given), settings, lambda: self._made(given=_read(path, str(given))), path)
        if given is not None:
            return Named(name := f"input {number}", settings, lambda: self._made(given=_checked(given, name)))
        if "audio" not in value:
            return Named(Texts.label(text), settings, lambda: self._made(text=Texts.checked(text)))
        recording = self._recordings._given(value["audio"], number)
        return Named(
            recording.name,
            settings,
            lambda: self._made(samples=recording.read(), text=text and Texts.checked(text)),
            recording.file,
        )

    def _signal(self, name: str) -> Array:
        if name.startswith("tokens:"):
            return self._made(tokens=len(signals.make(name, lambda: 1)))
        return self._made(samples=signals.make(name, None))

    def sweep(self) -> list[tuple[str, int]]:
        return self._processor.sweep()

    @property
    def pair(self) -> tuple[str, str]:  # type: ignore[override]
        return Texts.pair if self.sweep()[0][0] == "tokens" else Recordings.pair

    def _bundled(self) -> Named:
        return Named("the default input", {}, self._made)

    def _made(self, **what: Any) -> Array:
        return arrays.packed(self._processor.arguments(**what))


def _as_gguf(given: Mapping[str, Array], path: Path) -> Path:
    """As ggml takes them: float32, or int32 for ids and masks."""
    writer = gguf.GGUFWriter(path, "input")
    for name, value in given.items():
        if value.dtype.kind == "c" or value.ndim > 4:
            raise ParityError(f"{name} is complex or has over 4 axes, which no GGUF holds.\nUse {{input}}.")
        writer.add_tensor(
            name, np.atleast_1d(value).astype(np.float32 if value.dtype.kind == "f" else np.int32)
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _written(path: Path, data: bytes) -> Path:
    path.write_bytes(data)
    return path


def _read(path: Path, label: str) -> dict[str, Array]:
    if path.is_file() and not zipfile.is_zipfile(path):
        raise ParityError(f"{label} is not an .npz file.\n{_HOW}")
    with path.open("rb") as file:
        try:
            given = dict(np.load(file, allow_pickle=False))
        except Exception as error:  # NumPy and zipfile each have several
            raise ParityError(f"{label} is not a whole .npz of numbers ({error}).\n{_HOW}") from error
    return _checked(given, label)


def _checked(given: Mapping[str, Any], label: str) -> dict[str, Array]:
    found = {name: as_array(value, f"{label}: {name}") for name, value in given.items()}
    if not found:
        raise ParityError(f"{label} holds no arrays.\n{_HOW}")
    for name, value in found.items():
        if not (isinstance(name, str) and name[:1].isidentifier()) or value.dtype.kind not in "fiubc":
            raise ParityError(
                f"{label} holds {name!r} of the type {value.dtype}, which no model takes.\n{_HOW}"
            )
    return found
