"""Writes Qwen3-Embedding as an ONNX model, with its embedding table beside it."""

import contextlib
import os
from pathlib import Path
from typing import BinaryIO

from convert.errors import ConvertError
from convert.formats import embedding_table, weight_types
from convert.formats.gguf_writer import encoded_chunks, progress_bar, provenance
from convert.spec import Plan
from convert.system.atomic import atomic_output

INLINE_BYTES = 2_000_000_000  # protobuf stops at 2 GiB, and the graph needs room too
DATA_ALIGNMENT = 1 << 16  # lets a runtime map each tensor on any system


def outputs(plan: Plan, out: Path) -> list[Path]:
    """The model, its table, and its external data if it needs any."""
    paths = [out, out.with_name(embedding_table.NAME)]
    return [*paths, out.with_name(f"{out.name}.data")] if _weight_bytes(plan) > INLINE_BYTES else paths


def write_onnx(plan: Plan, paths: list[Path]) -> None:
    """Write the files that `outputs` names. None is replaced until all are on the disk."""
    try:
        import onnx
    except ImportError:
        raise ConvertError("writing ONNX needs the onnx package. Run: pip install onnx") from None
    from convert.formats.onnx_graph import build

    table = paths[1]
    others = [each for each in table.parent.glob("*.[oO][nN][nN][xX]") if each.name != paths[0].name]
    if others and table.exists() and embedding_table.verify(plan.checkpoint, table):
        raise ConvertError(
            f"{table} holds the embedding of another model, and {others[0].name} beside it may read it. "
            f"Write {paths[0].name} to a folder of its own."
        )
    model = build(plan)
    origin = provenance(plan.checkpoint, plan.checkpoint.digest())
    onnx.helper.set_model_props(model, {key: str(value) for key, value in origin.items()})
    with contextlib.ExitStack() as stack:
        temporaries = [stack.enter_context(atomic_output(path)) for path in paths]
        files: list[BinaryIO] = [stack.enter_context(path.open("wb")) for path in temporaries]
        bar = stack.enter_context(progress_bar(_weight_bytes(plan)))
        model_file, table_file, *data_files = files
        model_file.write(model.SerializeToString())
        for tensor in plan.tensors:
            chunks, size = encoded_chunks(plan, tensor, "f32"), weight_types.stored_size(tensor.shape, "f32")
            weight = onnx.TensorProto(name=tensor.name, dims=tensor.shape, data_type=onnx.TensorProto.FLOAT)
            if data_files and len(tensor.shape) > 1:
                data = data_files[0]
                data.write(bytes(-data.tell() % DATA_ALIGNMENT))
                weight.data_location = onnx.TensorProto.EXTERNAL
                for key, value in (("location", paths[2].name), ("offset", data.tell()), ("length", size)):
                    weight.external_data.add(key=key, value=str(value))
                data.writelines(chunk.data for chunk in chunks)
            else:
                weight.raw_data = b"".join(chunk.data for chunk in chunks)
            # Protobuf merges messages that follow one another, so the weights are never all in memory.
            model_file.write(onnx.ModelProto(graph=onnx.GraphProto(initializer=[weight])).SerializeToString())
            bar.update(size)
        embedding_table.write(plan, table_file)
        for file in files:
            file.flush()
            os.fsync(file.fileno())


def _weight_bytes(plan: Plan) -> int:
    return sum(weight_types.stored_size(tensor.shape, "f32") for tensor in plan.tensors)
