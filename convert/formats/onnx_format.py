"""ONNX. Any tool's export may be judged, so a weight that lacks its name is sought by its values."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from convert import planning
from convert.checkpoint import Checkpoint
from convert.checkpoint.containers import Array
from convert.errors import ConvertError
from convert.formats import embedding_table, onnx_writer, weight_types
from convert.formats.base import Format
from convert.formats.onnx_reader import OnnxFile
from convert.formats.stored import Fingerprint, Mismatch, Origin, Verification
from convert.formats.weight_check import compare_stored
from convert.spec import Plan
from convert.system.files import file_digest


class Onnx(Format):
    name, kind, suffix = "onnx", "ONNX", ".onnx"
    chosen_by_suffix = True

    def holds(self, arch: str) -> bool:
        return arch == "qwen3-embedding"

    def recognises(self, path: Path) -> bool:
        return path.suffix.lower() == self.suffix  # protobuf starts with nothing of its own

    def plan(self, arch: str, checkpoint: Checkpoint) -> Plan:
        return planning.plan_model(arch, checkpoint)  # it holds no tokenizer

    def types(self, plan: Plan, type: str | None, keep: Sequence[tuple[str, str]]) -> dict[str, str]:
        if keep or type not in (None, "f32"):
            raise ConvertError("ONNX is written as f32 alone. Leave --type and --keep out, or write a GGUF.")
        return super().types(plan, "f32", ())

    def outputs(self, plan: Plan, out: Path) -> list[Path]:
        return onnx_writer.outputs(plan, out)

    def save(self, plan: Plan, types: Mapping[str, str], outputs: list[Path]) -> None:
        onnx_writer.write_onnx(plan, outputs)

    def open(self, path: Path) -> OnnxFile:
        return OnnxFile(path)

    def verify(self, arch: str, checkpoint: Checkpoint, path: Path) -> Verification:
        plan, file, table = self.plan(arch, checkpoint), self.open(path), path.with_name(embedding_table.NAME)
        problems = embedding_table.verify(checkpoint, table) if table.exists() else []
        types, unverified = {}, []
        for tensor in plan.tensors:
            ((source, values),) = plan.parts(tensor)
            named = [name for name in (tensor.name, source, f"model.{source}") if name in file.tensors][:1]
            faults = {name: _fault(file, name, values) for name in named or _alike(file, values)}
            if right := [name for name, fault in faults.items() if not fault]:
                types[right[0]] = "f32"
            elif named and faults[named[0]] != _UNLIKE:
                problems.append(Mismatch(named[0], f"{faults[named[0]]} (from {source})"))
            else:
                unverified.append(source)
        checked = len(plan.tensors) - len(unverified)
        return Verification(checked, problems, types, False, checkpoint, unverified=tuple(unverified))

    def origin(self, path: Path) -> Origin:
        return Origin.recorded_in(self.open(path).metadata)

    def acts_on(self, key: str) -> bool:
        return False

    def encoder_types(self, path: Path) -> Counter[str]:
        return Counter(["f32"])

    def fingerprint(self, path: Path) -> Fingerprint:
        found, table = super().fingerprint(path), path.with_name(embedding_table.NAME)
        return Fingerprint(
            found.tensors | ({table.name: ("", file_digest(table)[:16])} if table.exists() else {})
        )


_UNLIKE = "is stored in another form"


def _alike(file: OnnxFile, values: Array) -> list[str]:
    return [
        name for name, record in file.tensors.items() if record.shape in (values.shape, values.shape[::-1])
    ]


def _fault(file: OnnxFile, name: str, values: Array) -> str | None:
    """Exporters transpose matrices."""
    record = file.tensors[name]
    if record.type not in weight_types.FLOATS or record.shape not in (values.shape, values.shape[::-1]):
        return _UNLIKE
    found = file.values(name)
    faults = [
        compare_stored(
            values, np.ascontiguousarray(each).reshape(-1, values.shape[-1]).view(np.uint8), record.type
        )[0]
        for each in (found, found.T)[: found.ndim]
        if each.shape == values.shape
    ]
    return faults[0] if all(faults) else None
