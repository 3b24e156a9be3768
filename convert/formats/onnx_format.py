"""ONNX. Any tool's export may be judged, so its weights are left to the taps, and its table is checked."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from convert import planning
from convert.checkpoint import Checkpoint
from convert.errors import ConvertError
from convert.formats import embedding_table, onnx_writer
from convert.formats.base import Format
from convert.formats.stored import Fingerprint, Origin, StoredModel, Verification
from convert.spec import Plan
from convert.system.files import file_digest


class Onnx(Format):
    name, kind, suffix, flag = "onnx", "ONNX", ".onnx", "onnx"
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

    def open(self, path: Path) -> StoredModel:
        raise ConvertError(
            f"{path} is ONNX, whose tensors ggml-parity does not list. Open it with the onnx package."
        )

    def verify(self, arch: str, checkpoint: Checkpoint, path: Path) -> Verification:
        table = path.with_name(embedding_table.NAME)
        problems = embedding_table.verify(checkpoint, table) if table.exists() else []
        return Verification(0, problems, {}, False, checkpoint)

    def origin(self, path: Path) -> Origin:
        try:
            import onnx

            entries = onnx.load(path, load_external_data=False).metadata_props
        except Exception:  # the runtime says what is wrong with a file, and a dump needs no onnx package
            return Origin()
        return Origin.recorded_in({entry.key: entry.value for entry in entries})

    def encoder_types(self, path: Path) -> set[str]:
        return {"f32"}

    def fingerprint(self, path: Path) -> Fingerprint:
        table = path.with_name(embedding_table.NAME)
        return Fingerprint({table.name: ("", file_digest(table)[:16])} if table.exists() else {})
