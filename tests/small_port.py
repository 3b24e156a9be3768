"""A small model and its ggml port, in many variants: `python small_port.py WEIGHTS INPUT VARIANT...`.

The port's weights are float32 arrays, which it quantizes itself.
"""

import ctypes
import sys

import numpy as np

WIDTH, ROWS, BLOCKS = 64, 12, 2


def build():
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.RMSNorm(WIDTH, eps=1e-5)
            self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
            nn.init.uniform_(self.norm.weight, 0.5, 1.5)

        def forward(self, x):
            h = self.norm(x)
            return x + self.down(torch.tanh(self.gate(h) * 0.125) * self.up(h))

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.layers = nn.Embedding(40, WIDTH), nn.ModuleList(Block() for _ in range(BLOCKS))
            self.head = nn.Linear(WIDTH, 32, bias=False)

        def forward(self, ids):
            x = self.embed(ids)
            for layer in self.layers:
                x = layer(x)
            return self.head(x)

    torch.manual_seed(0)
    return Model(), torch.arange(ROWS)


class Port:
    def __init__(self, weights, variants):
        import ggml

        self.ggml, self.weights, self.has = ggml, weights, set(variants).__contains__
        self.context = ggml.ggml_init(
            ggml.ggml_init_params(mem_size=1 << 24, mem_buffer=None, no_alloc=False)
        )
        self.type = ggml.GGML_TYPE_F32 if self.has("f32") else ggml.GGML_TYPE_Q4_0

    def __getattr__(self, name):
        return lambda *arguments: getattr(self.ggml, f"ggml_{name}")(self.context, *arguments)

    def tensor(self, array, type=None):
        ggml, array = self.ggml, np.ascontiguousarray(np.atleast_2d(array))
        plain = ggml.GGML_TYPE_I32 if array.dtype == np.int32 else ggml.GGML_TYPE_F32
        tensor = self.new_tensor_2d(type or plain, array.shape[1], len(array))
        if type:
            source = array.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            ggml.ggml_quantize_chunk(type, source, ggml.ggml_get_data(tensor), 0, *array.shape, None)
        else:
            ctypes.memmove(ggml.ggml_get_data(tensor), array.ctypes.data, array.nbytes)
        return tensor

    def times(self, matrix, x):
        return self.mul_mat(self.tensor(np.float32(matrix), self.type), x)

    def computed(self, y, *others):
        self.ggml.ggml_set_output(y)
        graph = self.new_graph()
        for each in (*others, y):
            self.ggml.ggml_build_forward_expand(graph, each)
        self.graph_compute_with_ctx(graph, 1)
        data = ctypes.cast(self.ggml.ggml_get_data(y), ctypes.POINTER(ctypes.c_float))
        return np.ctypeslib.as_array(data, (y.contents.ne[1], y.contents.ne[0])).copy()

    def through_the_host(self, x, change=lambda same: same):
        self.ggml.ggml_set_input(given := self.tensor(change(self.computed(x))))
        return given

    def tanh_of(self, x, last):
        if last and self.has("host"):
            return self.through_the_host(x, lambda value: np.tanh(value) * (3 if self.has("wrong") else 1))
        if not (last and self.has("custom")):
            return self.tanh(x)

        @self.ggml.ggml_custom1_op_t
        def custom(y, x, thread, threads, _):
            x, y = (
                ctypes.cast(self.ggml.ggml_get_data(each), ctypes.POINTER(ctypes.c_float)) for each in (x, y)
            )
            x, y = (np.ctypeslib.as_array(each, (ROWS * WIDTH,)) for each in (x, y))
            y[:] = np.tanh(x) * (3 if self.has("wrong") else 1)

        self.kept = custom
        return self.map_custom1(x, custom, 1, None)

    def block(self, x, n):
        gain, gate, up, down = (
            self.weights[f"layers.{n}.{name}.weight"] for name in ("norm", "gate", "up", "down")
        )
        h = self.rms_norm(x, 1e-5)
        if self.has("gain-folded"):
            gate, up = gate * gain, up * gain
        else:
            h = self.mul(h, self.tensor(gain))
        if self.has("permuted"):
            order = np.random.default_rng(0).permutation(WIDTH)
            gate, up, h_order = gate[order], up[order], np.argsort(order)
        gate = gate * 0.125 if self.has("scale-folded") else gate
        gate = gate * 1.02 if self.has("weight-scaled") and n == 1 else gate
        gate = (
            np.random.default_rng(0).normal(0, 0.07, gate.shape) if self.has("stranger") and n == 1 else gate
        )
        if self.has("joined"):
            both = self.times(np.concatenate([gate, up]), h)
            g, u = (self.cont(self.view_2d(both, WIDTH, ROWS, 8 * WIDTH, at)) for at in (0, 4 * WIDTH))
        else:
            g, u = self.times(gate, h), self.times(up, h)
        scale = 0.126 if self.has("scale") else 0.127 if self.has("larger-scale") else 0.125
        g = g if self.has("scale-folded") else self.scale(g, scale)
        inner = self.mul(self.tanh_of(g, n == BLOCKS - 1), u)
        if self.has("permuted"):
            inner = self.cont(
                self.transpose(
                    self.get_rows(self.cont(self.transpose(inner)), self.tensor(np.int32(h_order)))
                )
            )
        branch = self.times(down, inner)
        return self.add(x, self.scale(branch, 1.01) if self.has("branch") else branch)

    def run(self, ids):
        table = self.weights["embed.weight"].copy()
        table[30:] *= 0 if self.has("unread-rows") else 1
        table[[30, 31]] = table[[31, 30] if self.has("swapped-rows") else [30, 31]]
        self.ggml.ggml_set_input(ids := self.tensor(np.int32(ids)))
        x = self.get_rows(self.tensor(table, self.type), ids)
        for n in range(BLOCKS):
            x = self.block(x, n)
            x = self.through_the_host(x) if self.has("two-graphs") and n == 0 else x
        y = self.times(self.weights["head.weight"], x)
        if self.has("rival"):
            self.computed(self.times(self.weights["head.weight"], self.tanh(self.sqr(x))), y)
        self.computed(self.cont(self.view_2d(y, 32, 4, 128, 0)) if self.has("cut") else y)


if __name__ == "__main__":
    (given,) = np.load(sys.argv[2]).values()
    Port(np.load(sys.argv[1]), sys.argv[3:]).run(given.ravel())
