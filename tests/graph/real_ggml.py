"""Builds and runs graphs on a real ggml of any version: the pinned one, or that in the folder $GGML_LIBRARIES."""

import ctypes
import functools
import os
from ctypes import POINTER, c_bool, c_char, c_char_p, c_float, c_int, c_int64, c_size_t, c_ubyte, c_void_p
from importlib.util import find_spec
from pathlib import Path

import gguf
import ml_dtypes
import numpy as np

from parity.graph.flow import values_at
from parity.graph.tensor import INTEGERS, Tensor

FOLDER = Path(os.environ.get("GGML_LIBRARIES") or Path(find_spec("ggml").origin).parent / "lib")
PLAIN = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16, **INTEGERS}


class Struct(ctypes.Structure):
    pass


Handle = POINTER(Struct)
Struct._fields_ = [
    *[("type", c_int), ("buffer", c_void_p), ("ne", c_int64 * 4), ("nb", c_size_t * 4), ("op", c_int)],
    *[("params", c_ubyte * 64), ("flags", c_int), ("src", Handle * 10), ("view_src", Handle)],
    *[("view_offs", c_size_t), ("data", c_void_p), ("name", c_char * 64)],
]


class Settings(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool)]


@functools.cache
def libraries():
    return [ctypes.CDLL(str(FOLDER / f"lib{name}.so")) for name in ("ggml-base", "ggml-cpu", "ggml")]


def has(name):
    return any(hasattr(each, f"ggml_{name}") for each in libraries())


def call(name, *arguments, gives=c_void_p):
    def converted(each):
        if isinstance(each, np.ndarray):
            return c_void_p(each.ctypes.data)
        if isinstance(each, float):
            return c_float(each)
        return c_int64(int(each)) if isinstance(each, int | np.integer) else each

    function = next(each[f"ggml_{name}"] for each in libraries() if hasattr(each, f"ggml_{name}"))
    function.restype = gives
    return function(*map(converted, arguments))


def number_of(type):
    return int(gguf.GGMLQuantizationType[type.upper()])


@functools.cache
def backend(device):
    started = call("backend_init_by_name", device.encode(), None)
    if started and device == "CPU":
        call("backend_cpu_set_n_threads", started, 1)
    return started


def repacking_buffers():
    cpu = call("backend_get_device", backend("CPU"))
    address = call(
        "backend_reg_get_proc_address", call("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts"
    )
    return ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)(cpu)[0]


def stored(values, type):
    if type in PLAIN:
        return np.ascontiguousarray(values).astype(PLAIN[type]).reshape(-1).view(np.uint8)
    rows = np.ascontiguousarray(values, np.float32).reshape(-1, values.shape[-1])
    data = np.empty(len(rows) * call("row_size", number_of(type), rows.shape[1], gives=c_size_t), np.uint8)
    call("quantize_chunk", number_of(type), rows, data, 0, *rows.shape, None)
    return data


class Program:
    """One graph. `program.add(a, b)` is `ggml_add(context, a, b)`, and shapes are in NumPy's order."""

    def __init__(self, seed=0, device="CPU"):
        self.rng, self.device, self.nodes = np.random.default_rng(seed), device, []
        self._contexts = [call("init", Settings(1 << 20, None, True)) for _ in range(2)]
        self._inputs, self._tensors, self._handles, self._buffers, self._repacked = [], {}, {}, [], {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for buffer in self._buffers:
            call("backend_buffer_free", buffer)
        for context in self._contexts:
            call("free", context)

    def __getattr__(self, name):
        return lambda *arguments: call(name, self._contexts[0], *arguments, gives=Handle)

    def holding(self, values, type="f32", repacked=False):
        sizes = (*values.shape[::-1], 1, 1, 1)[:4]
        handle = call("new_tensor_4d", self._contexts[repacked], number_of(type), *sizes, gives=Handle)
        self._inputs.append((handle, stored(values, type)))
        if repacked:
            self._repacked[self.tensor(handle)] = self._inputs[-1][1]
        return handle

    def normal(self, *shape, type="f32", scale=1.0):
        return self.holding(self.rng.normal(0, scale, shape), type)

    def size(self, most=5, least=1):
        return int(self.rng.integers(least, most + 1))

    def sizes(self, count, most=5):
        return [self.size(most) for _ in range(count)]

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def tensor(self, handle):
        """As the recorder would describe it."""
        if not handle:
            return None
        if (address := ctypes.addressof(struct := handle.contents)) not in self._tensors:
            made = self._tensors[address] = Tensor(
                op=call("op_desc", handle, gives=c_char_p).decode() if struct.op else "",
                type=call("type_name", struct.type, gives=c_char_p).decode().lower(),
                shape=tuple(struct.ne)[::-1],
                strides=tuple(struct.nb)[::-1],
                params=bytes(struct.params),
                offset=struct.view_offs,
                block=(
                    call("blck_size", struct.type, gives=c_int64),
                    call("type_size", struct.type, gives=c_size_t),
                ),
                device=self.device,
            )
            # A cast names itself as its destination.
            made.sources = tuple(None if each is made else each for each in map(self.tensor, struct.src))
            made.view_of = self.tensor(struct.view_src)
            self._handles[made] = handle
        return self._tensors[address]

    def load(self, result):
        """Ready to run, if the device can run it all."""
        self._graph = call("new_graph", self._contexts[0])
        call("build_forward_expand", self._graph, result)
        count = call("graph_n_nodes", self._graph, gives=c_int)
        handles = [call("graph_node", self._graph, index, gives=Handle) for index in range(count)]
        self.nodes, self._done = [self.tensor(each) for each in handles], 0
        self._buffers.append(call("backend_alloc_ctx_tensors", self._contexts[0], backend(self.device)))
        if self._repacked:
            self._buffers.append(
                call("backend_alloc_ctx_tensors_from_buft", self._contexts[1], repacking_buffers())
            )
        if not all(call("backend_supports_op", backend(self.device), each, gives=c_bool) for each in handles):
            return False
        for handle, data in (each for each in self._inputs if each[1].size):
            call("backend_tensor_set", handle, data, 0, data.size)
        return True

    def run_to(self, node=None):
        """One node at a time, so that none is fused."""
        end = self.nodes.index(node) + 1 if node else len(self.nodes)
        for each in self.nodes[self._done : end]:
            call("graph_clear", self._graph)
            self._handles[each].contents.flags |= 16  # a newer ggml computes only nodes that have this
            call("graph_add_node", self._graph, self._handles[each])
            assert call("backend_graph_compute", backend(self.device), self._graph, gives=c_int) == 0
        self._done = max(self._done, end)

    def read(self, root, start, size):
        if root in self._repacked:
            return self._repacked[root][start : start + size]
        data = np.empty(size, np.uint8)
        call("backend_tensor_get", self._handles[root], data, start, size)
        return data

    def values(self, tensor):
        if not tensor.size:
            return np.zeros(tensor.shape, np.float32)
        values = values_at(self, tensor.root, tensor.layout)
        values.flags.writeable = False
        return values
