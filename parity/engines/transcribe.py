"""transcribe.cpp, through its Python package and the dumps that it writes."""

from __future__ import annotations

import contextlib
import importlib.metadata
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import dumps
from parity.engines import Engine, EngineInfo
from parity.engines.child import Child
from parity.engines.external import written_by_engine
from parity.engines.ggml import all_cores
from parity.errors import EngineCrash, ParityError
from parity.verdict.limits import allowed_by

if TYPE_CHECKING:
    from dumps.format import Array
    from parity.jobs.job import Job
    from parity.models.model import Model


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


def run_options(job: Job) -> dict[str, Any]:
    if "itn" not in job.architecture.options:
        return {}
    return {"itn": "on" if job.itn else "off", "language": None if job.language == "auto" else job.language}


class Transcribe(Engine):
    def __init__(self, job: Job, model: Model) -> None:
        self._options = run_options(job)
        threads = job.threads or all_cores()
        with contextlib.ExitStack() as stack:
            self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="parity-")))
            environment = {"TRANSCRIBE_DUMP_DIR": str(self._folder)} | (
                {} if job.flash else {"TRANSCRIBE_NO_FLASH": "1"}
            )
            self._child = stack.enter_context(Child(Host, model.gguf, threads, environment=environment))
            precision = allowed_by(model.encoder_types)
            versions = {"transcribe-cpp": importlib.metadata.version("transcribe-cpp")}
            self.info = EngineInfo("transcribe-cpp", "CPU", precision, versions=versions, threads=threads)
            self._resources = stack.pop_all()

    def run(self, sources: Sequence[Array], *, tapped: bool = True) -> list[dumps.Dump]:
        (samples,) = sources
        for stale in self._folder.iterdir():
            stale.unlink()
        self._child.call("run", samples, self._options)
        for of_the_decoder in self._folder.glob("dec.*"):
            of_the_decoder.unlink()
        return [written_by_engine(self._folder)]

    def close(self) -> None:
        self._resources.close()
