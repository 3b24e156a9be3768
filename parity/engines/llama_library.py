"""llama.cpp's library, as the user's build has it. Unlike its programs, it takes token ids and positions.

Its structures of settings change from version to version, so only their first fields, which do not, are set.
"""

import ctypes
import os
import pickle
import sys
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int8, c_int32, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from parity.errors import ParityError

_UNSPECIFIED, _CACHE_STEP = -1, 256


class _Settings(ctypes.Structure):
    _fields_ = (("words", c_int32 * 256),)


class _Batch(ctypes.Structure):
    _fields_ = (
        ("count", c_int32),
        ("tokens", POINTER(c_int32)),
        ("rows", c_void_p),
        ("positions", POINTER(c_int32)),
        ("sequence_counts", c_void_p),
        ("sequences", c_void_p),
        ("scored", POINTER(c_int8)),
    )


@dataclass(frozen=True)
class Call:
    ids: Sequence[int]
    first: int  # position
    scored: int  # of its last ids


class Library:
    def __init__(self, library: Path, file: Path, device: str) -> None:
        self._library = ctypes.CDLL(str(library), os.RTLD_GLOBAL)
        # A build with loadable backends keeps them beside its programs or its libraries.
        if not self._call("ggml_backend_reg_count", ctypes.c_size_t):
            for folder in (library.parent, library.parent.with_name("bin")):
                self._call("ggml_backend_load_all_from_path", None, c_char_p(bytes(folder)))
        self._call("llama_backend_init", None)
        settings = self._call("llama_model_default_params", _Settings)
        self._devices = (c_void_p * 2)(self._device(device))
        if device.lower() != "auto":
            ctypes.cast(settings.words, POINTER(c_void_p))[0] = ctypes.addressof(self._devices)
        if not (model := self._call("llama_model_load_from_file", c_void_p, c_char_p(bytes(file)), settings)):
            sys.exit("llama.cpp cannot load the file")
        self._model = c_void_p(model)
        self._vocabulary = c_void_p(self._call("llama_model_get_vocab", c_void_p, self._model))

    def _call(self, name: str, result: Any, *arguments: Any) -> Any:
        try:
            function = self._library[name]
        except AttributeError:
            raise ParityError(
                f"this llama.cpp has no {name}.\nUse another version, or pass its program as --capture."
            ) from None
        function.restype = result
        return function(*arguments)

    def _device(self, wanted: str) -> int | None:
        if wanted.lower() in ("cpu", "auto"):
            return None
        count = self._call("ggml_backend_dev_count", ctypes.c_size_t)
        handles = [self._call("ggml_backend_dev_get", c_void_p, ctypes.c_size_t(n)) for n in range(count)]
        names = {
            self._call("ggml_backend_dev_name", c_char_p, c_void_p(each)).decode(): each for each in handles
        }
        starts = ("metal", "mtl") if wanted.lower() == "metal" else wanted.lower()
        if not (found := [each for name, each in names.items() if name.lower().startswith(starts)]):
            raise ParityError(
                f"this llama.cpp has no device {wanted}, but {', '.join(names)}.\nPut a build with that backend first on PATH."
            )
        return int(found[0])

    def ids(self, text: str, around: bool) -> list[int]:
        data = text.encode()
        found = (c_int32 * (4 * len(data) + 16))()
        how = c_bool(around), c_bool(True)
        count = self._call(
            "llama_tokenize", c_int32, self._vocabulary, data, len(data), found, len(found), *how
        )
        return list(found[:count])

    def special(self) -> tuple[dict[str, int], list[int]]:
        """Its ids by role, and those at which it stops."""
        roles = {
            role: self._call(f"llama_vocab_{role}", c_int32, self._vocabulary)
            for role in ("bos", "eos", "pad")
        }
        ids = range(self._call("llama_vocab_n_tokens", c_int32, self._vocabulary))
        ends = [id for id in ids if self._call("llama_vocab_is_eog", c_bool, self._vocabulary, id)]
        return {role: id for role, id in roles.items() if id >= 0}, ends

    def run(self, calls: Sequence[Call], threads: int, flash: bool, embeds: bool) -> None:
        settings = self._call("llama_context_default_params", _Settings)
        words, longest = settings.words, max(len(each.ids) for each in calls)
        words[0] = -(-(calls[-1].first + len(calls[-1].ids)) // _CACHE_STEP) * _CACHE_STEP
        words[1] = words[2] = max(longest, 32)
        if not flash:  # it is the last of four settings in a row that are left to the model
            at = next(n for n in range(len(words)) if words[n : n + 4] == [_UNSPECIFIED] * 4)
            words[at + 3] = 0
        if not (context := c_void_p(self._call("llama_init_from_model", c_void_p, self._model, settings))):
            sys.exit("llama.cpp cannot make a context for the file")
        self._call("llama_set_n_threads", None, context, threads, threads)
        self._call("llama_set_embeddings", None, context, c_bool(embeds))
        for call in calls:
            count = len(call.ids)
            ids, positions = (
                (c_int32 * count)(*each) for each in (call.ids, range(call.first, call.first + count))
            )
            scored = (c_int8 * count)(*[0] * (count - call.scored), *[1] * call.scored)
            if status := self._call(
                "llama_decode", c_int32, context, _Batch(count, ids, None, positions, None, None, scored)
            ):
                sys.exit(f"llama_decode failed with {status}")
            self._call("llama_synchronize", None, context)


if __name__ == "__main__":
    loading, running = pickle.loads(Path(sys.argv[1]).read_bytes())
    Library(*loading).run(*running)
