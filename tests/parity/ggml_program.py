"""Two residual blocks in plain ggml, with no scheduler: `python ggml_program.py context|backend`."""

import ctypes
import sys

import ggml
import numpy as np

VALUES = np.linspace(-1, 1, 10 * 16, dtype=np.float32).reshape(10, 16)

if __name__ == "__main__":
    on_backend = sys.argv[1] == "backend"
    context = ggml.ggml_init(ggml.ggml_init_params(mem_size=1 << 24, mem_buffer=None, no_alloc=on_backend))
    x = start = ggml.ggml_new_tensor_2d(context, ggml.GGML_TYPE_F32, 16, 10)
    for _ in range(2):
        x = ggml.ggml_add(context, ggml.ggml_tanh(context, ggml.ggml_sqr(context, x)), x)
    graph = ggml.ggml_new_graph(context)
    ggml.ggml_build_forward_expand(graph, ggml.ggml_neg(context, x))
    if on_backend:  # where each tensor's memory is used again
        backend = ggml.ggml_backend_cpu_init()
        allocator = ggml.ggml_gallocr_new(ggml.ggml_backend_get_default_buffer_type(backend))
        ggml.ggml_gallocr_alloc_graph(allocator, graph)
    ctypes.memmove(ggml.ggml_get_data(start), VALUES.ctypes.data, VALUES.nbytes)
    if on_backend:
        ggml.ggml_backend_graph_compute(backend, graph)
    else:
        ggml.ggml_graph_compute_with_ctx(context, graph, 1)
    print("went on")
