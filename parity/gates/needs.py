"""What the light install must add for a parity.toml: python -m parity.gates.needs FILE [EXTRA]...

It prints requirements, one on each line.
"""

import contextlib
import importlib.metadata
import re
import sys
from collections.abc import Collection, Iterator

from parity.errors import ParityError
from parity.gates.config import Entry, select
from parity.inputs.kinds import WITHOUT_FFMPEG
from parity.refusals import as_parity_error
from parity.transcripts.study import runtimes_for

_EVERYTHING = "*"
_EXTRA_OF_ENGINE = {"onnxruntime": "onnx", "transcribe-cpp": "transcribe", "crispasr": "crispasr"}


def requirements(file: str, extras: Collection[str] = ()) -> list[str]:
    wanted = {each if each in _EXTRA_OF_ENGINE.values() else _EVERYTHING for each in extras} | set(extras)
    for entry in select(file, {}).entries:
        with contextlib.suppress(ParityError), as_parity_error():  # the gate will say what is wrong with it
            wanted.update(_needs(entry))
    found = []
    for line in importlib.metadata.requires("ggml-parity") or ():
        requirement, *extra = re.split(r"\s*;\s*extra == ", line)
        names = {extra[0].strip("'\"")} if extra else {_EVERYTHING, re.split(r"[^\w-]", requirement)[0]}
        found += [requirement] if names & wanted else []
    return found


def _needs(entry: Entry) -> Iterator[str]:
    job, engine = entry.job, entry.job.engine().name
    if entry.opens_checkpoint:
        yield _EVERYTHING
    yield _EXTRA_OF_ENGINE.get(engine, "")
    if job.has_file and job.format.name == "onnx":  # the one format that needs a package to be read
        yield "onnx"
    if entry.wer:
        runtimes = [each.name for each in runtimes_for(job.format)]
        yield from ("rapidfuzz", "whisper-normalizer", "opencc")
        yield from (_EXTRA_OF_ENGINE.get(name, "") for name in runtimes[:1])
        yield "transformers" if runtimes[:1] == ["llama-cpp"] else ""  # for the names of languages
    files = (each.file for each in job.reference().inputs.named(*job.inputs))
    if any(file and file.suffix.lower() not in WITHOUT_FFMPEG for file in files):
        yield "av"


if __name__ == "__main__":
    try:
        with as_parity_error():
            print(*requirements(sys.argv[1], sys.argv[2:]), sep="\n")
    except ParityError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
