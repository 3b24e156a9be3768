"""transcribe.cpp, through its Python package and the dumps that it writes."""

import contextlib
import importlib.metadata
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dumps
from dumps.format import Array
from dumps.upstream import Options
from parity.engines.base import FLASH, THREADS, TIMEOUT, Engine, EngineInfo, all_cores
from parity.engines.child import Child
from parity.engines.command import written_by_engine
from parity.errors import EngineCrash, ParityError
from parity.models.file import weight_types
from parity.verdict.precision import Declared, called_for


class Host:
    def __init__(self, path: Path, threads: int) -> None:
        try:
            import transcribe_cpp
        except ImportError:
            raise ParityError(
                "transcribe-cpp is not installed.\nInstall it with: pip install transcribe-cpp"
            ) from None
        self._package = transcribe_cpp
        try:
            self._session: Any = transcribe_cpp.Model(path, backend="cpu").session(n_threads=threads)
        except transcribe_cpp.TranscribeError as error:
            raise ParityError(f"transcribe-cpp cannot load {path}: {error}\nConvert it again.") from None

    def run(self, samples: Array, options: dict[str, Any]) -> float:
        """Transcribe, and return the seconds that the encoder took."""
        try:
            result = self._session.run(samples, **options)
        except self._package.OutputTruncated as error:  # the decoder's trouble, after the encoder has run
            result = error.partial_result
        except self._package.TranscribeError as error:
            raise EngineCrash(f"refused the input: {error}") from None
        return float(result.timings.encode_ms) / 1000


def run_options(options: Options) -> dict[str, Any]:
    """The options that transcribe.cpp has, as it spells them."""
    spelled: dict[str, dict[Any, Any]] = {"itn": {True: "on", False: "off"}, "language": {"auto": None}}
    return {name: spelled[name].get(value, value) for name, value in options.items() if name in spelled}


class TranscribeCpp(Engine):
    name, flags, formats = "transcribe-cpp", (THREADS, FLASH, TIMEOUT), ("transcribe-cpp",)

    def open(self) -> EngineInfo:
        threads = self.settings["threads"] or all_cores()
        with contextlib.ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="parity-")))
            environment = {"TRANSCRIBE_DUMP_DIR": str(self._folder)} | (
                {} if self.settings["flash"] else {"TRANSCRIBE_NO_FLASH": "1"}
            )
            self._child = stack.enter_context(
                Child(Host, self.task.path, threads, environment=environment, timeout=self.timeout())
            )
            self._resources = stack.pop_all()
        declared = Declared(called_for(weight_types(self.task.file)), on_cpu=True)
        versions = {self.name: importlib.metadata.version(self.name)}
        return EngineInfo(self.name, "CPU", declared, versions=versions, threads=threads)

    def run(self, sources: Sequence[Array], *, tapped: bool = True) -> list[dumps.Dump]:
        (samples,) = sources
        for stale in self._folder.iterdir():
            stale.unlink()
        self._child.call("run", samples, run_options(self.task.options), timeout=self.timeout(sources))
        for of_the_decoder in self._folder.glob("dec.*"):
            of_the_decoder.unlink()
        return [written_by_engine(self._folder)]

    def close(self) -> None:
        self._resources.close()
