"""CrispASR's GGUF. Its Whisper is whisper.cpp's file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from convert import planning
from convert.checkpoint import Checkpoint
from convert.formats.crispasr_layout import FILTERBANK, TOKENS, WINDOW, laid_out
from convert.formats.crispasr_reader import ARCHITECTURES, held_in
from convert.formats.gguf_formats import Gguf
from convert.formats.gguf_writer import write_gguf
from convert.formats.stored import StoredModel
from convert.spec import Plan


class CrispAsr(Gguf):
    name, computed = "crispasr", (FILTERBANK, WINDOW)

    def holds(self, arch: str) -> bool:
        return arch in ARCHITECTURES

    def recognises(self, path: Path) -> bool:
        return held_in(path) is not None

    def plan(self, arch: str, checkpoint: Checkpoint) -> Plan:
        return laid_out(planning.plan(arch, checkpoint))

    def write(self, plan: Plan, types: Mapping[str, str], path: Path) -> None:
        write_gguf(plan, types, path, ARCHITECTURES[plan.arch])

    def describe(self, file: StoredModel) -> str:
        return f"a GGUF of {self.architecture(file.path)}, in CrispASR's layout"

    def expected_in(self, file: StoredModel, plan: Plan) -> Plan:
        """Its own converters spell a row with no text as [PAD9], or end the list before such rows."""
        found = file.metadata.get(TOKENS)
        if isinstance(found, list):
            ours: Any = plan.metadata[TOKENS]
            unused = {index for index, token in enumerate(ours) if token == f"<|unused_{index}|>"}
            plan.metadata[TOKENS] = [
                f"[PAD{index}]"
                if index in unused and found[index : index + 1] == [f"[PAD{index}]"]
                else token
                for index, token in enumerate(ours)
            ][: len(found) if unused.issuperset(range(len(found), len(ours))) else None]
        return plan

    def in_encoder(self, name: str) -> bool:
        return name.startswith(("audio.", "sensevoice.", "funasr."))
