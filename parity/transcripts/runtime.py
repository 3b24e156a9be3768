"""A runtime at work on many pieces of audio: side by side on the machine's cores, and with its texts cached."""

import contextlib
import itertools
import os
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from multiprocessing.pool import ThreadPool
from pathlib import Path

from convert.system.files import file_digest
from dumps.decoders.speech import DecodedText, DecodeOptions
from dumps.format import Array
from parity import cache
from parity.engines.base import Task, Transcriber, all_cores
from parity.errors import EngineCrash
from parity.progress import waiting

_SHARE_OF_MEMORY, _BESIDE_THE_FILE = 0.5, 1 << 30  # what all workers may take, and what one needs to compute
_ITS_VARIABLES = ("GGML_", "WHISPER_", "LLAMA_", "TRANSCRIBE_", "CRISP", "LD_", "CUDA_", "VK_")

Said = DecodedText | EngineCrash


@dataclass(frozen=True)
class Request:
    digest: str
    length: int
    asked: DecodeOptions
    read: Callable[[], Array]


class Runtime:
    def __init__(self, engine: Transcriber, task: Task, size: int, store: cache.Cache | None) -> None:
        """With no `store`, everything is really run."""
        self._engine, self._task, self._store = engine, task, store
        memory = _SHARE_OF_MEMORY * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._most_workers = max(1, int(memory / (size + _BESIDE_THE_FILE)))
        engine.task = task

    def transcribe(self, name: str, requests: Sequence[Request]) -> list[Said]:
        with self._remembering() as key_of:
            keys = list(map(key_of, requests))
            stored = (self._store and self._store.recall(key) for key in keys)
            said: dict[int, Said] = {n: DecodedText(**each) for n, each in enumerate(stored) if each}
            # Alike requests come together, and each worker gets its share of the long ones.
            pending = sorted(
                (n for n in range(len(requests)) if n not in said),
                key=lambda n: (repr(requests[n].asked), -requests[n].length),
            )
            threads = self._engine.settings["threads"]
            workers = max(1, min(len(pending), all_cores() // (threads or 1), self._most_workers))
            over = threading.Event()

            def work(share: Sequence[int]) -> None:
                with self._engine.twin(threads=threads or all_cores() // workers).started(
                    self._task
                ) as engine:
                    for asked, group in itertools.groupby(share, lambda n: requests[n].asked):
                        numbers = list(group)
                        texts = engine.transcribe_each((requests[n].read() for n in numbers), asked)
                        for number, text in zip(numbers, texts, strict=True):
                            said[number] = text
                            if self._store and isinstance(text, DecodedText):
                                self._store.keep(keys[number], asdict(text))
                            advance()
                            if over.is_set():
                                return

            with waiting(name, len(pending)) as advance, ThreadPool(workers) as pool:
                try:
                    pool.map(work, [pending[n::workers] for n in range(min(workers, len(pending)))])
                finally:
                    over.set()
        return [said[n] for n in range(len(requests))]

    @contextlib.contextmanager
    def _remembering(self) -> Iterator[Callable[[Request], str]]:
        """A script can run anything, so its texts serve only to finish a run that was interrupted."""
        store, engine, file = self._store, self._engine, self._task.file
        if not (store and file):
            yield lambda request: ""
            return
        files = engine.made_of()
        code: Sequence[object] = sorted(
            (str(each), each.stat().st_size, each.stat().st_mtime_ns) for each in files
        )
        if not files and (program := shutil.which(getattr(engine, "program", ""))):
            code = [file_digest(Path(program))]
        variables = {
            name: value
            for name, value in os.environ.items()
            if name.startswith(_ITS_VARIABLES) and not name.startswith("GGML_PARITY_")
        }
        runtime = cache.key(("parity",), engine.name, dict(engine.settings), code, variables, file.digest)
        runs = (cache.key((), runtime, number) for number in itertools.count())
        run = runtime if files else next(each for each in runs if not store.recall(each))
        yield lambda request: cache.key((), run, request.digest, asdict(request.asked))
        if not files:
            store.keep(run, "finished")
