"""llama.cpp on a language model or an embedder."""

import contextlib
import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from dumps.format import Array
from dumps.traced import arrays
from parity.capture.program import Captured, library
from parity.engines.base import DEVICE, FLASH, THREADS, TIMEOUT, Engine, EngineInfo, all_cores
from parity.engines.child import Child
from parity.engines.llama_library import Call, Library
from parity.errors import ParityError
from parity.processes import Process, crash, libraries_of
from parity.subjects.file import weight_types
from parity.verdict.precision import Declared, coarsest, precision_for

_PROGRAMS = ("llama-completion", "llama-embedding", "llama-mtmd-cli", "llama-cli", "llama-server", "llama")
_STEPS = 2  # tokens that go alone through the cache
_TRIES = 8  # its programs may exit before their last words are out
_MOST_LOGITS, _FEWEST_ROWS = 1 << 22, 4


def llama_library() -> Path:
    """The one that the programs on PATH load."""
    if not (program := next(filter(None, map(shutil.which, _PROGRAMS)), None)):
        raise ParityError(
            "llama-completion is not on PATH.\nInstall it (conda-forge has llama.cpp), or add your build to PATH."
        )
    if not (found := [each for each in libraries_of(Path(program)) if each.name.startswith("libllama.so")]):
        raise ParityError(
            f"{program} does not load libllama.so.\nBuild llama.cpp with -DBUILD_SHARED_LIBS=ON."
        )
    return found[0].resolve()


class LlamaText(Engine):
    name, formats, flags, traced = "llama-cpp", ("llama-cpp",), (DEVICE, THREADS, FLASH, TIMEOUT), True
    architectures = ("transformers",)

    def open(self) -> EngineInfo:
        library()
        self._loading = llama_library(), self.task.path.absolute(), self.settings["device"]
        declared = Declared(coarsest([precision_for(weight_types(self.task.file)), "f16"]))
        threads = self.settings["threads"] or all_cores()
        name = f"{self.name} ({self._loading[0]})"
        return EngineInfo(name, declared=declared, threads=threads, selects_taps=True, has_graph=True)

    def tokenizer(self) -> Child:
        """Its host has `ids` and `special`."""
        return Child(Library, *self._loading[:2], "cpu", timeout=self.timeout())

    def run(self, sources: Sequence[Array], *, tapped: bool = True) -> list[Captured]:
        return [self._program(each, whole=True) for each in sources]

    def captured(self, source: Array) -> Captured:
        return self._program(source, whole=not self.task.in_steps)

    def _program(self, source: Array, whole: bool) -> Captured:
        given = arrays.unpacked(source)
        if "input_ids" not in given or len(given["input_ids"]) != 1:
            raise ParityError(
                "llama.cpp is given one row of token ids, and this input has none.\nPass --text."
            )
        ids, embeds = given["input_ids"][0].tolist(), arrays.POOLED in given
        first = int(given["position_ids"].flat[0]) if "position_ids" in given else 0
        prompt = len(ids) if whole or embeds else max(len(ids) - _STEPS, 1)
        assert self.task.file
        rows = len(self.task.file.format.open(self.task.path).metadata.get("tokenizer.ggml.tokens", "a"))
        scored = prompt if whole or embeds or prompt * rows <= _MOST_LOGITS else min(prompt, _FEWEST_ROWS)
        calls = [
            Call(ids[:prompt], first, scored),
            *(Call([ids[n]], first + n, 1) for n in range(prompt, len(ids))),
        ]
        running = calls, self.info.threads, self.settings["flash"], embeds
        return self.as_a_program(Library.__module__, (self._loading, running), source)

    def normalises_rightly(self, text: str) -> bool | None:
        """Whether llama-embedding scales its result to length 1. It does that after the graph."""
        if not (program := shutil.which("llama-embedding")):
            return None
        raw, scaled = (self._printed(program, text, how) for how in ("-1", "2"))
        return raw.shape == scaled.shape and bool(np.abs(raw / np.linalg.norm(raw) - scaled).max() < 1e-6)

    def _printed(self, program: str, text: str, normalize: str) -> Array:
        words = [
            program,
            "-m",
            str(self._loading[1]),
            "-p",
            text,
            "-t",
            str(self.info.threads),
            "-dev",
            "none",
            "-c",
            "512",
        ]
        words += ["--no-warmup", "--embd-output-format", "array", "--embd-normalize", normalize]
        for _ in range(_TRIES):
            with Process(words, self.task.folder, piped=True) as process, process.within(self.timeout()):
                process.pipes[0].close()
                printed = process.pipes[1].read()
                if process.wait():
                    raise process.failure()
            with contextlib.suppress(ValueError):
                return np.array(json.loads(printed)[0], np.float64)
        raise crash("printed no whole embedding")
