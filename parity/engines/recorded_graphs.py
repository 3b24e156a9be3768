"""A program that builds a recording's graphs in our own ggml, and runs them on their recorded inputs.

python -m parity.engines.recorded_graphs DEVICE RECORDING [MODEL]
"""

import ctypes
import sys
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_ubyte, c_void_p
from pathlib import Path
from typing import Any

import gguf

from parity.engines.child import native_package
from parity.errors import ParityError
from parity.graph import operations
from parity.graph.tensor import VIEWS, Tensor
from parity.recordings.file import RecordingFile
from parity.recordings.graph import Recorded

_KINDS = {
    "UNARY": "unary_op_name",
    "GLU": "glu_op_name",
}  # operations that name another by their first parameter


class _Fields(ctypes.Structure):
    """The start of a ggml_tensor."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("params", c_ubyte * 64),
        ("flags", c_int),
        ("src", c_void_p * 10),
        ("view_src", c_void_p),
        ("view_offs", c_size_t),
    )


class _Settings(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


class Ggml:
    """The one that our engine is linked with."""

    def __init__(self, device: str) -> None:
        with native_package() as native:
            devices, self._library = native.devices(), ctypes.CDLL(native._engine.__file__)
        asked, ranked = device.lower(), sorted(devices, key=lambda each: each.kind == "cpu")
        if not (found := [each.name for each in ranked if asked in ("auto", each.kind, each.name.lower())]):
            raise ParityError(
                f"ggml sees no device {device}.\nPass one of {', '.join(each.name for each in devices)}."
            )
        self._device = found[0]

    def device(self) -> str:
        return str(self._device)

    def call(self, name: str, *arguments: Any, gives: Any = c_void_p) -> Any:
        function = self._library[f"ggml_{name}"]
        function.restype = gives
        return function(*(c_int64(each) if isinstance(each, int) else each for each in arguments))

    def _numbers(self, function: str, last: str) -> dict[str, int]:
        """ggml has no count of them that a program can ask for, so the list ends at the last that is wanted."""
        found = dict[str, int]()
        while last not in found:
            found[self.call(function, len(found), gives=c_char_p).decode()] = len(found)
        return found

    def operations(self) -> dict[str, tuple[int, int | None]]:
        plain = self._numbers("op_name", "GLU")
        found: dict[str, tuple[int, int | None]] = {name: (number, None) for name, number in plain.items()}
        for kind, last in {"UNARY": "TRUNC", "GLU": "GEGLU_QUICK"}.items():
            found |= {
                name: (plain[kind], number) for name, number in self._numbers(_KINDS[kind], last).items()
            }
        return found

    def require(self, path: Path) -> None:
        """That it has every operation. A custom one would be an address to call, so it is never built."""
        own = self.operations()
        for listing in RecordingFile(path).passes[0].values():
            for op in {line[1] for line in listing.lines if line[0] == "node"} - {"", "SET_ROWS", *VIEWS}:
                if op not in own or op not in operations.OPERATIONS:
                    raise ParityError(
                        f"{path} has a {op} node, which our ggml cannot run.\nLeave --device out."
                    )

    def run(self, graph: Recorded, backends: list[int]) -> None:
        call, own, made, count = self.call, self.operations(), dict[Tensor | None, Any](), len(graph.tensors)
        room = 2 * count * call("tensor_overhead") + call("graph_overhead_custom", count, False)
        held, context = (call("init", _Settings(room, None, True)) for _ in range(2))
        for tensor in graph.tensors:
            type = int(gguf.GGMLQuantizationType[tensor.type.upper()])
            home = context if tensor.op or tensor.view_of else held
            made[tensor] = call("new_tensor_4d", home, type, *tensor.shape[::-1])
            call("set_name", made[tensor], tensor.name.encode(errors="replace"))
            fields, (op, kind) = _Fields.from_address(made[tensor]), own[tensor.op or "NONE"]
            fields.nb[:], fields.op, fields.flags = tensor.strides[::-1], op, 2 * tensor.is_output
            fields.params[:] = (
                tensor.params if kind is None else kind.to_bytes(4, sys.byteorder) + tensor.params[4:]
            )
            fields.src[: len(tensor.sources)] = [made.get(each) for each in tensor.sources]
            fields.src[1] = fields.src[1] or (
                made[tensor] if tensor.op == "CPY" else None
            )  # a cast's destination
            fields.view_src, fields.view_offs = made.get(tensor.view_of), tensor.offset
        buffer = call("backend_alloc_ctx_tensors", held, backends[0])
        for leaf, data in graph.leaves():
            call("backend_tensor_set", made[leaf], data.ctypes.data, 0, len(data))
        built = call("new_graph_custom", context, count, False)
        listed = (c_void_p * len(backends))(*backends)
        scheduler = call("backend_sched_new", listed, None, len(backends), 2 * count, False, False)
        for leaf in (each for each in graph.tensors if not each.op):  # a view's root may be no node's source
            call("build_forward_expand", built, made[leaf])
        for node in graph.nodes:
            call("build_forward_expand", built, made[node])
            if not node.view_of and call("backend_supports_op", backends[0], made[node], gives=c_bool):
                call("backend_sched_set_tensor_backend", scheduler, made[node], backends[0])
        if not call("backend_sched_alloc_graph", scheduler, built, gives=c_bool):
            raise MemoryError
        call("backend_sched_graph_compute", scheduler, built)
        for name, each in (
            ("backend_sched_free", scheduler),
            ("backend_buffer_free", buffer),
            ("free", held),
            ("free", context),
        ):
            call(name, each)


if __name__ == "__main__":
    ggml, file = Ggml(sys.argv[1]), RecordingFile(*map(Path, sys.argv[2:4]))
    started = [
        ggml.call("backend_init_by_name", each.encode(), None)
        for each in dict.fromkeys([ggml.device(), "CPU"])
    ]
    for listing in file.passes[0].values():
        ggml.run(Recorded(file, listing, fill=0), started)
