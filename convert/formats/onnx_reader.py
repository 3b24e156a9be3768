"""Reads the tensors of an ONNX file: its initializers and its constants, wherever their bytes lie."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from convert.checkpoint.containers import Array
from convert.errors import ConvertError
from convert.formats.stored import AGAIN, StoredModel, TensorRecord

_TYPES = {1: "f32", 10: "f16", 16: "bf16"}  # by ONNX's numbers


class OnnxFile(StoredModel):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        try:
            import onnx
        except ImportError:
            raise ConvertError(f"reading {path} needs the onnx package. Run: pip install onnx") from None
        try:
            model = onnx.load(path, format="protobuf", load_external_data=False)
        except Exception as error:  # protobuf's errors, as well as the system's
            raise ConvertError(f"{path} cannot be read as ONNX: {error}. {AGAIN}") from None
        self.metadata = {entry.key: entry.value for entry in model.metadata_props}
        self.value_types = dict.fromkeys(self.metadata, "string")
        self._protos = dict(_tensors(model.graph))
        for name, tensor in self._protos.items():
            type = _TYPES.get(tensor.data_type) or f"type {tensor.data_type}"
            size = next((int(each.value) for each in tensor.external_data if each.key == "length"), None)
            self.tensors[name] = TensorRecord(tuple(tensor.dims), type, size or tensor.ByteSize(), 0)

    def values(self, name: str) -> Array:
        import onnx

        tensor = onnx.TensorProto()
        tensor.CopyFrom(self._protos[name])  # external data is read into it
        try:
            return np.asarray(onnx.numpy_helper.to_array(tensor, str(self.path.parent)))
        except Exception as error:  # as above
            raise ConvertError(f"{self.path}: {name} cannot be read: {error}. {AGAIN}") from None

    def raw(self, name: str) -> memoryview:
        values = self.values(name)
        return memoryview(repr(values.tolist()).encode() if values.dtype.hasobject else values.tobytes())


def _tensors(graph: Any) -> Iterator[tuple[str, Any]]:
    yield from ((each.name, each) for each in graph.initializer)
    yield from ((each.values.name, each.values) for each in graph.sparse_initializer)
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield "".join(node.output[:1]), attribute.t
            for inner in (attribute.g, *attribute.graphs):
                yield from ((f"{node.name}/{attribute.name}/{name}", each) for name, each in _tensors(inner))
