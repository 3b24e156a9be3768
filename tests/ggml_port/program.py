"""Building the port, and running it. Nothing here judges it."""

import fcntl
import functools
import hashlib
import json
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import numpy as np

from .faults import PLACE_OF

HERE = Path(__file__).resolve().parent
EDITED = ("qwen3-embedding", "qwen3-asr", "sensevoice")  # Whisper always has 1500 rows, and is slow
ARCHITECTURES = (*EDITED, "whisper")
NOISE = 2e-6  # float32's, as a relative L2 error of the output


def arch_of_edit(seed):
    """The kind is `seed % 5`, so any 15 seeds in a row make each kind in each model."""
    return EDITED[seed % len(EDITED)]


def audio_for(fault=None):
    """Speech that ends in the middle of a chunk. One fault needs more than one window of attention."""
    import soundfile

    speech = soundfile.read(resources.files("parity") / "data" / "speech.flac", dtype="float32")[0][16_000:]
    return speech[: 140_000 if fault == "attention-option" else 22_100]


@functools.cache
def built(folder=None):
    """The binary, which is compiled again only when a source or ggml has changed."""
    site = next((Path(path) for path in sys.path if (Path(path) / "lib/libggml-base.so").exists()), None)
    if site is None:
        raise FileNotFoundError("no folder of sys.path has lib/libggml-base.so")
    sources = sorted(HERE.glob("*.cpp"))
    command = [
        "g++",
        "-std=gnu++17",
        "-g",
        "-O0",
        "-Wall",
        "-Wextra",
        "-Werror",
        f"-I{site}/include",
        *sources,
    ]
    command += [f"-L{site}/lib", "-lggml-base", "-lggml-cpu", f"-Wl,-rpath,{site}/lib"]
    digest = hashlib.sha256(repr(command).encode())
    for path in (*sources, *sorted(HERE.glob("*.h")), site / "include/ggml.h"):
        digest.update(path.read_bytes())
    folder = Path(folder or HERE.parents[1] / "build/ggml_port").resolve()
    folder.mkdir(parents=True, exist_ok=True)
    binary = folder / f"port-{digest.hexdigest()[:12]}"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not binary.exists():
            subprocess.run([*command, "-o", folder / "unfinished"], check=True)
            (folder / "unfinished").replace(binary)
    return binary


def distance(actual, expected):
    """The relative L2 error. It is infinite for another shape, or for NaN in other places."""
    if actual.shape != expected.shape or not np.array_equal(np.isfinite(actual), np.isfinite(expected)):
        return np.inf
    actual, expected = (np.float64(x[np.isfinite(x)]) for x in (actual, expected))
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected) if expected.size else 0.0


@dataclass(frozen=True)
class Edit:
    kind: str  # operation, parameter, dropped, added or swapped
    operation: str  # the ggml function that the honest port calls
    change: str  # the function that replaces or follows it, or how far its parameter is off
    tap: str  # the step that has it
    places: list  # "file.cpp:LINE" of the call; for a dropped node, then those of its readers


class Program:
    """The port on one GGUF. `source_for(fault)` gives the samples or the token ids."""

    def __init__(self, path, source_for, folder=None):
        self.path, self.source_for, self.binary = path, functools.cache(source_for), built(folder)
        self._scratch = tempfile.TemporaryDirectory(prefix="ggml-port-")
        self._folder = Path(self._scratch.name)

    def template(self, fault=None, edit=None, input_of=None, **how):
        """For `--capture`. It names a file that lasts as long as this object."""
        given = (
            ["tokens={tokens}"] if self._takes_tokens else ["audio={audio}", self._input(input_of or fault)]
        )
        return shlex.join([str(self.binary), "model={file}", *given, *_options(fault, edit, **how)])

    def output(self, fault=None, edit=None, **how):
        """What the port really computes, as [rows, channels]."""
        data = self._written("output", fault, edit, **how)
        return np.frombuffer(data, np.float32, offset=16).reshape(np.frombuffer(data, np.int64, 2))

    def truth(self, edit, **how):
        return Edit(**json.loads(self._written("truth", None, edit, **how)))

    def effect(self, edit):
        """How far an edit moves the output. Ask this of an f32 file: any rounding makes a small change larger."""
        return distance(self.output(edit=edit, rounding=False), self.output(rounding=False))

    def changes_nothing(self, edit):
        return self.effect(edit) <= NOISE

    @property
    def _takes_tokens(self):
        return self.source_for(None).dtype.kind == "i"

    def _input(self, fault):
        source = self.source_for(fault)
        path = self._folder / hashlib.sha256(source.tobytes()).hexdigest()[:12]
        if not path.exists():
            path.write_bytes(
                " ".join(map(str, source)).encode() if self._takes_tokens else self._features(source)
            )
        return f"{'tokens' if self._takes_tokens else 'features'}={path}"

    def _features(self, samples):
        from port import Port

        return next(iter(Port(self.path).taps(samples).values())).tobytes()

    def _written(self, what, fault, edit, input_of=None, **how):
        path = self._folder / what
        files = [f"model={self.path}", self._input(input_of or fault), f"{what}={path}"]
        subprocess.run([self.binary, *files, *_options(fault, edit, **how)], check=True)
        return path.read_bytes()


def _options(fault, edit, rounding=True, stop_at=None):
    options = {"fault": fault, "at": fault and PLACE_OF[fault][1], "edit": edit, "until": stop_at}
    options["rounding"] = None if rounding else "off"
    return [f"{key}={value}" for key, value in options.items() if value is not None]
