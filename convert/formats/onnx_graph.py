"""Qwen3-Embedding as an ONNX graph of standard operators, with each tap as a named value."""

from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from convert.spec import Plan

OPSET, IR_VERSION = 18, 8


class Graph:
    """Collects nodes. An input is a value's name, or a number or list that becomes a constant."""

    def __init__(self, plan: Plan) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[bytes, onnx.TensorProto] = {}
        self.sizes: dict[str, Any] = {key.removeprefix("qwen3."): v for key, v in plan.metadata.items()}

    def __call__(self, operator: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        name = name or f"{operator}_{len(self.nodes)}"
        names = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [name], name=name, **attributes))
        return name

    def constant(self, value: Any) -> str:
        array = np.asarray(value)
        tensor = numpy_helper.from_array(array.astype(np.float32 if array.dtype.kind == "f" else np.int64))
        key = tensor.SerializeToString()
        tensor.name = f"constant_{len(self.constants)}"
        return str(self.constants.setdefault(key, tensor).name)

    def linear(self, x: str, module: str) -> str:
        return self("Gemm", x, f"{module}.weight", transB=1)  # so weights stay in PyTorch's order

    def rms_norm(self, x: str, module: str) -> str:
        mean = self("ReduceMean", self("Pow", x, 2.0), [-1])
        root = self("Sqrt", self("Add", mean, self.sizes["attention.layer_norm_rms_epsilon"]))
        return self("Mul", self("Div", x, root), f"{module}.weight")


def build(plan: Plan) -> onnx.ModelProto:
    """The model without its weights, which it names as the GGUF does."""
    g = Graph(plan)
    head = g.sizes["attention.key_length"]
    ids = g("Reshape", "input_ids", [-1])
    steps = g("Range", 0, g("Size", ids), 1)
    column = g("Unsqueeze", steps, [1])
    mask = g("Where", g("Greater", steps, column), float(np.finfo(np.float32).min), 0.0)  # [S, S]
    frequencies = g.sizes["rope.freq_base"] ** (-np.arange(0, head, 2) / head)
    angles = g("Mul", g("Cast", column, to=TensorProto.FLOAT), np.tile(frequencies, 2))  # [S, head]
    rope = g("Cos", angles), g("Mul", g("Sin", angles), np.repeat([-1.0, 1.0], head // 2))

    x = g("Gather", "token_embd.weight", ids, name="embed_out")  # [S, H]
    for index in range(g.sizes["block_count"]):
        block = f"blk.{index}"
        x = g("Add", x, attention(g, g.rms_norm(x, f"{block}.attn_norm"), block, rope, mask))
        x = g("Add", x, feed_forward(g, g.rms_norm(x, f"{block}.ffn_norm"), block), name=f"block_{index}_out")
    g("Unsqueeze", g.rms_norm(x, "output_norm"), [0], name="hidden_states")

    graph = helper.make_graph(
        g.nodes,
        "qwen3-embedding",
        [helper.make_tensor_value_info("input_ids", TensorProto.INT64, [1, "S"])],
        [
            helper.make_tensor_value_info(
                "hidden_states", TensorProto.FLOAT, [1, "S", g.sizes["embedding_length"]]
            )
        ],
        list(g.constants.values()),
    )
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, producer_name="ggml-parity", opset_imports=opsets, ir_version=IR_VERSION)


def attention(g: Graph, x: str, block: str, rope: tuple[str, str], mask: str) -> str:
    head, heads, kv_heads = (
        g.sizes[f"attention.{key}"] for key in ("key_length", "head_count", "head_count_kv")
    )

    def project(part: str, group: int) -> str:
        """[kv heads, group, S, head]: the queries of a group share its key and value by broadcasting."""
        split = g("Reshape", g.linear(x, f"{block}.attn_{part}"), [-1, kv_heads, group, head])
        return g("Transpose", split, perm=[1, 2, 0, 3])

    def rotate(part: str, group: int) -> str:
        """RoPE pairs channel i with channel i + head / 2."""
        y = g.rms_norm(project(part, group), f"{block}.attn_{part}_norm")
        low, high = (g("Slice", y, [start], [start + head // 2], [-1]) for start in (0, head // 2))
        return g("Add", g("Mul", y, rope[0]), g("Mul", g("Concat", high, low, axis=-1), rope[1]))

    scores = g("MatMul", rotate("q", heads // kv_heads), g("Transpose", rotate("k", 1), perm=[0, 1, 3, 2]))
    weights = g("Softmax", g("Add", g("Mul", scores, head**-0.5), mask), axis=-1)
    mixed = g("Transpose", g("MatMul", weights, project("v", 1)), perm=[2, 0, 1, 3])
    return g.linear(g("Reshape", mixed, [-1, heads * head]), f"{block}.attn_output")


def feed_forward(g: Graph, x: str, block: str) -> str:
    gate = g.linear(x, f"{block}.ffn_gate")
    hidden = g("Mul", g("Mul", gate, g("Sigmoid", gate)), g.linear(x, f"{block}.ffn_up"))
    return g.linear(hidden, f"{block}.ffn_down")
