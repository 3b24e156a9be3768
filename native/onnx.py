"""The ONNX Runtime engine for the text encoder: hidden states from a model, and rows from its table."""

import functools
import operator
import os
import re
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from native import onnx_providers
from native.errors import EngineError

__all__ = ["TextEncoder", "load"]

Floats = npt.NDArray[np.float32]

OUTPUT = "hidden_states"
_INNER_TAP = re.compile(r"embed_out|block_\d+_out")
_INTEGERS = {"tensor(int64)": np.int64, "tensor(int32)": np.int32}
# Inputs that other exports have beside the ids, and their value for one unpadded text.
_COMPANIONS: dict[str, Any] = {
    "attention_mask": np.ones,
    "position_ids": np.arange,
    "token_type_ids": np.zeros,
}
_TABLE_HEADER = struct.Struct("<II")


def load(
    path: str | os.PathLike[str],
    *,
    provider: str | None = None,
    device_id: int = 0,
    threads: int = 1,
    table: str | os.PathLike[str] | None = None,
) -> "TextEncoder":
    """Open a model. `provider` is tensorrt, cuda or cpu; by default, the first of these that works.

    `table` is the file for `lookup`; by default, embed_tokens.bin beside the model.
    """
    path = Path(path).absolute()
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on an overlong name)
        raise EngineError(f"{path} is not a file. Write one with `convert qwen3-embedding SOURCE NAME.onnx`.")
    if not 1 <= threads <= 4096 or device_id < 0:
        raise EngineError(
            f"threads must be 1 to 4096 and the device id 0 or more, not {threads} and {device_id}."
        )
    encoder = TextEncoder(path, provider, device_id, threads)
    encoder._open_table(path.with_name("embed_tokens.bin") if table is None else Path(table))
    return encoder


class TextEncoder:
    provider: str  # the one that runs the model, by ONNX Runtime's name for it
    skipped: dict[str, str]  # each provider that was tried before it -> why it does not
    table_problem: str | None = None  # why `lookup` is off

    def __init__(self, path: Path, provider: str | None, device_id: int, threads: int) -> None:
        self.path, self._device_id, self._threads = path, device_id, threads
        self._table: Floats | None = None
        self._longest = onnx_providers.FIRST_LONGEST
        names = onnx_providers.candidates(provider)
        chosen, self._session, self.skipped = onnx_providers.first_working(names, self._start)
        if chosen is None:
            fix = "Convert it again." if names[-1] == onnx_providers.CPU else "Choose another provider."
            raise EngineError(
                f"cannot load {path} on {names[-1]}: {self.skipped[names[-1]].rstrip('.')}. {fix}"
            )
        self.provider = chosen
        inputs = self._session.get_inputs()
        if not inputs or inputs[0].type not in _INTEGERS:
            raise EngineError(f"{path} does not take token ids as its first input. Pass a text encoder.")
        for other in inputs[1:]:
            if other.name not in _COMPANIONS or other.type not in _INTEGERS:
                raise EngineError(
                    f"{path} also needs the input {other.name}. Export it to take token ids alone."
                )

    @functools.cached_property
    def taps(self) -> tuple[str, ...]:
        """In execution order. An export that does not name its inner values as ours has only its output."""
        names = (name for node in self._graph().graph.node for name in node.output)
        return (*filter(_INNER_TAP.fullmatch, names), OUTPUT)

    def forward(self, ids: Iterable[int]) -> Floats:
        """Hidden states [S, H] for S token ids."""
        return self.run(ids)[OUTPUT]

    def run(self, ids: Iterable[int], taps: Iterable[str] | None = None) -> dict[str, Floats]:
        """Tap name -> [S, H]: the output alone, or the taps asked for."""
        tokens = _integers(ids)
        if not tokens:
            raise EngineError("there are no token ids to encode. Pass at least one.")
        if min(tokens) < 0 or max(tokens) >= 1 << 31:  # Gather would count a negative id from the end
            raise EngineError(
                f"token ids {min(tokens)} to {max(tokens)} leave the vocabulary. Check the tokenizer."
            )
        wanted = [OUTPUT] if taps is None else list(dict.fromkeys([taps] if isinstance(taps, str) else taps))
        inner = [name for name in wanted if name != OUTPUT]
        if unknown := [name for name in inner if name not in self.taps]:
            raise EngineError(f"{self.path} has no tap {unknown[0]}. It has {', '.join(self.taps)}.")
        output = self._session.get_outputs()[0].name
        try:
            if self.provider == onnx_providers.TENSORRT and len(tokens) > self._longest:
                self._widen(1 << (len(tokens) - 1).bit_length())
            session = self._tapped_session if inner else self._session
            values = session.run([output, *inner], _feed(session, tokens))
        except Exception as error:  # ONNX Runtime's errors share no other base
            raise EngineError(
                f"{self.path} failed on {len(tokens)} tokens with ids up to {max(tokens)}: "
                f"{onnx_providers.reason(error).rstrip('.')}. Check the tokenizer and the length that it allows."
            ) from error
        results = dict(zip([OUTPUT, *inner], values, strict=True))
        return {name: self._rows(name, results[name], len(tokens)) for name in wanted}

    def lookup(self, ids: Iterable[int]) -> Floats:
        """Raw embedding rows [S, H]. An id outside the table gives zeros."""
        if self._table is None:
            raise EngineError(f"look-up is off: {self.table_problem}")
        tokens = _integers(ids)
        known = [at for at, token in enumerate(tokens) if 0 <= token < len(self._table)]
        rows = np.zeros((len(tokens), self._table.shape[1]), np.float32)
        rows[known] = self._table[[tokens[at] for at in known]]
        return rows

    def _widen(self, longest: int) -> None:
        self._session, self._longest = self._restart(longest), longest
        vars(self).pop("_tapped_session", None)

    def _restart(self, longest: int, model: bytes | None = None) -> Any:
        session = self._start(self.provider, longest, model)
        if session.get_providers()[0] != self.provider:
            raise EngineError(
                f"{self.provider} did not take the {'tapped graph' if model else 'longer input'}"
            )
        return session

    def _start(
        self, provider: str, longest: int = onnx_providers.FIRST_LONGEST, model: bytes | None = None
    ) -> Any:
        runtime, tensorrt = onnx_providers.runtime(), {}
        if provider != onnx_providers.CPU:
            onnx_providers.load_gpu_libraries()
        if provider == onnx_providers.TENSORRT:
            shapes = {
                each.name: [axis.dim_value for axis in each.type.tensor_type.shape.dim]
                for each in self._graph().graph.input
            }
            tensorrt = onnx_providers.tensorrt_options(self.path, shapes, longest, model is not None)
        settings = runtime.SessionOptions()
        settings.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
        settings.intra_op_num_threads = self._threads
        settings.log_severity_level = 4  # failures come back as exceptions
        if model is not None:
            key = "session.model_external_initializers_file_folder_path"
            settings.add_session_config_entry(key, str(self.path.parent))
        providers = onnx_providers.options(provider, self._device_id, tensorrt)
        session = runtime.InferenceSession(
            model or str(self.path), settings, providers, enable_fallback=False
        )
        if session.get_providers()[0] != onnx_providers.CPU:
            session.run(None, _feed(session, [0]))  # a GPU provider may fail only once it builds its kernels
        return session

    def _graph(self) -> Any:
        try:
            import onnx
        except ImportError:
            raise EngineError("taps and TensorRT need the onnx package. Run: pip install onnx") from None
        try:
            return onnx.load(self.path, format="protobuf", load_external_data=False)
        except Exception as error:  # protobuf's, or the system's
            raise EngineError(
                f"cannot read {self.path}: {onnx_providers.reason(error)}. Convert it again."
            ) from error

    @functools.cached_property
    def _tapped_session(self) -> Any:
        """A second session, on a copy of the graph in memory whose taps are outputs."""
        model = self._graph()
        for name in sorted(set(self.taps[:-1]) - {output.name for output in model.graph.output}):
            model.graph.output.add(name=name)
        return self._restart(self._longest, model.SerializeToString())

    def _rows(self, name: str, value: Any, count: int) -> Floats:
        shape = np.shape(value)
        if shape[:-1] not in ((1, count), (count,)) or (name == OUTPUT and len(shape) != 3):
            raise EngineError(
                f"{self.path} gives {name} of shape {list(shape)} for {count} tokens, not [1, {count}, H]. "
                "Export the hidden states, unpooled, as the first output."
            )
        return np.asarray(value, np.float32).reshape(count, -1)

    def _open_table(self, path: Path) -> None:
        width = (self._session.get_outputs()[0].shape or [None])[-1]
        try:
            size = path.stat().st_size
            problem = "is truncated: it ends inside its header"
            if size >= _TABLE_HEADER.size:
                with path.open("rb") as file:
                    shape = _TABLE_HEADER.unpack(file.read(_TABLE_HEADER.size))
                needed = _TABLE_HEADER.size + 4 * shape[0] * shape[1]
                if size != needed or 0 in shape:
                    state = "truncated" if size < needed else "damaged"
                    problem = (
                        f"is {state}: it has {size:,} bytes, and {shape[0]} x {shape[1]} take {needed:,}"
                    )
                elif isinstance(width, int) and width != shape[1]:
                    problem = f"has rows of {shape[1]} values, but the model's have {width}"
                else:
                    self._table = np.memmap(path, "<f4", "r", _TABLE_HEADER.size, shape)
                    return
        except FileNotFoundError:
            problem = "is missing"
        except OSError as error:
            problem = f"cannot be read ({error.strerror})"
        self.table_problem = f"{path} {problem}. `convert qwen3-embedding SOURCE NAME.onnx` writes it."


def _integers(ids: Iterable[int]) -> list[int]:
    try:
        return [operator.index(token) for token in ids]
    except TypeError:
        raise EngineError("token ids must be a flat sequence of integers.") from None


def _feed(session: Any, tokens: list[int]) -> dict[str, Any]:
    first, *others = session.get_inputs()
    values = [(first, tokens), *((other, _COMPANIONS[other.name](len(tokens))) for other in others)]
    return {entry.name: np.asarray(value, _INTEGERS[entry.type])[None] for entry, value in values}
