"""The two GGUF layouts: transcribe.cpp's for speech models, and llama.cpp's for the text encoder."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from convert.checkpoint import Checkpoint
from convert.errors import ConvertError
from convert.formats import weight_types
from convert.formats.base import Format
from convert.formats.comparison import compare
from convert.formats.crispasr_reader import held_in
from convert.formats.gguf_reader import GgufFile
from convert.formats.gguf_writer import write_gguf
from convert.formats.identity import refuse_another_model
from convert.formats.llama_pair_reader import part_of
from convert.formats.stored import Mismatch, Origin, StoredModel, Verification
from convert.models import REGISTRY
from convert.spec import Plan
from convert.system.files import head_of

_K_MIXES = {15: "q4_k", 17: "q5_k"}  # general.file_type of llama.cpp's _M mixes
_DESCRIPTIVE = ("general.", "ggml_parity.", "quantize.", "split.")
_MEANINGFUL = ("general.architecture", "general.languages")


class Gguf(Format):
    kind, suffix = "GGUF", ".gguf"

    def recognises(self, path: Path) -> bool:
        return head_of(path).startswith(b"GGUF") and not part_of(path) and not held_in(path)

    def write(self, plan: Plan, types: Mapping[str, str], path: Path) -> None:
        write_gguf(plan, types, path, REGISTRY[plan.arch].gguf_name)

    def open(self, path: Path) -> GgufFile:
        return GgufFile(path)

    def describe(self, file: StoredModel) -> str:
        found = file.metadata.get("general.architecture")
        ours, shown = _architecture_named(found), f"{found!s:.100}"
        speech = any(key.startswith("stt.") for key in file.metadata)
        if ours and (speech or f"{found}.pooling_type" in file.metadata):
            return f"a GGUF of {ours}, in {'transcribe' if speech else 'llama'}.cpp's layout"
        if speech:
            return f"a transcribe.cpp GGUF of {shown}, which ggml-parity does not run"
        if found == "clip" or f"{found}.block_count" in file.metadata:
            what = "multimodal projector" if found == "clip" else f"{shown} model"
            return f"a llama.cpp GGUF: a {what}, not one of ggml-parity's encoders"
        return f"a GGUF of another runtime (architecture: {shown}); convert the checkpoint to get ours"

    def verify(self, arch: str, checkpoint: Checkpoint, path: Path) -> Verification:
        file, plan = self.open(path), self.plan(arch, checkpoint)
        found = file.metadata.get("general.architecture")
        if (known := held_in(path) or _architecture_named(found)) != plan.arch:
            fix = f"Use --arch {known}, or pass" if known else "Pass"
            raise ConvertError(
                f"{path} holds a {known or found!r:.60} model, not {plan.arch}. {fix} a {plan.arch} file."
            )
        if isinstance(self, TranscribeCpp) and not any(key.startswith("stt.") for key in file.metadata):
            raise ConvertError(f"{path} is {self.describe(file)}.")
        refuse_another_model(plan, file, Origin.recorded_in(file.metadata).source)
        result = compare(self.expected_in(file, plan), file, self.acts_on)
        return replace(result, problems=result.problems + wrong_label(file))

    def expected_in(self, file: StoredModel, plan: Plan) -> Plan:
        """The plan, with the file's own choice wherever converters may differ."""
        return plan

    def architecture(self, path: Path) -> str | None:
        return held_in(path) or _architecture_named(self.open(path).metadata.get("general.architecture"))

    def origin(self, path: Path) -> Origin:
        return Origin.recorded_in(self.open(path).metadata)

    def acts_on(self, key: str) -> bool:
        return key in _MEANINGFUL or not key.startswith(_DESCRIPTIVE)


class TranscribeCpp(Gguf):
    name = "transcribe-cpp"

    def types(self, plan: Plan, type: str | None, keep: Sequence[tuple[str, str]]) -> dict[str, str]:
        types = super().types(plan, type, keep)
        for name in types:
            twin = name.replace(".ffn.gate.", ".ffn.up.")
            if types[name] != types[twin]:
                raise ConvertError(
                    f"{name} would be {types[name]} and {twin} {types[twin]}, but transcribe.cpp joins the two. "
                    "Give both the same type."
                )
        return types


class LlamaCpp(Gguf):
    name = "llama-cpp"


def _architecture_named(gguf_name: object) -> str | None:
    return next((name for name, converter in REGISTRY.items() if converter.gguf_name == gguf_name), None)


def wrong_label(file: StoredModel) -> list[Mismatch]:
    labels = {**{number: name for name, number in weight_types.FILE_TYPES.items()}, **_K_MIXES}
    number = file.metadata.get("general.file_type")
    label = labels.get(number) if isinstance(number, int) else None
    if label and all(record.type != label for record in file.tensors.values()):
        return [Mismatch("general.file_type", f"says {label}, but no tensor is of that type")]
    return []
