"""Runs an unmodified program twice, with the recorder loaded into it."""

import os
import sys
import tempfile
from pathlib import Path

from convert.system.atomic import atomic_output
from parity.capture.program import Captured, installed, preloading, still_preloading
from parity.errors import ParityError
from parity.processes import Process
from parity.progress import waiting
from parity.recordings.file import RecordingFile

LIBRARY = "ggml-parity-record.so"
_MODELS = (b"GGUF", b"lmgg")  # how such files start
_PASSES = {1: "recording each node", 2: "recording it uninterrupted"}


def record(captured: Captured, output: Path, most: int | None = None) -> RecordingFile:
    with atomic_output(output) as partial, tempfile.TemporaryDirectory(prefix="parity-") as name:
        words, library = captured.words(Path(name)), installed(LIBRARY)
        models = [
            str(path) for each in words[1:] if _is_a_model(path := captured.cwd / each.rpartition("=")[2])
        ]
        if any(output.exists() and output.samefile(each) for each in models):
            raise ParityError(f"{output} is the program's model file.\nName another file to write.")
        settings = {"": partial, "_MODEL": "\n".join(map(os.path.abspath, models)), "_GRAPHS": most or ""}
        on_a_mac = sys.platform == "darwin"
        loading = {"DYLD_INSERT_LIBRARIES": str(library)} if on_a_mac else preloading(library, Path(name))
        for number, doing in _PASSES.items():
            own = {
                f"GGML_PARITY_RECORD{key}": str(each) for key, each in (settings | {"_PASS": number}).items()
            }
            with (
                waiting(doing),
                Process(
                    still_preloading(words, loading), captured.cwd, {**captured.environment, **loading, **own}
                ) as process,
            ):
                process.finish(captured.timeout)
            if not partial.stat().st_size:
                raise ParityError(
                    f"{words[0]} ran no ggml graph that could be seen: its ggml may be linked statically"
                    f"{', or it may be hardened or a script' * on_a_mac}.\nBuild it with -DBUILD_SHARED_LIBS=ON, or "
                    f"with the header {library.parent / 'include/ggml_parity_record.h'}."
                )
        RecordingFile(partial)
    return RecordingFile(output)


def _is_a_model(path: Path) -> bool:
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return file.read(4) in _MODELS
    except OSError:  # a long prompt is no path
        return False
