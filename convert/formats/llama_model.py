"""Any language model or embedder as llama.cpp's own converter writes it. It is read here, and never written."""

import math
import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

from convert.formats.gguf_formats import Gguf
from convert.formats.stored import Origin
from convert.system.files import head_of

# Those that name the model itself. general.base_model is what it was tuned from.
_SOURCES = ("source.repo_url", "source.url", "source.huggingface.repository", "repo_url", "url")


class LlamaModel(Gguf):
    name = "llama-cpp"

    def holds(self, arch: str) -> bool:
        return False

    def recognises(self, path: Path) -> bool:
        """But for an embedder of ours, and a text model that has its projector."""
        if not head_of(path).startswith(b"GGUF"):
            return False
        metadata = self.open(path).metadata
        arch = metadata.get("general.architecture")
        ours = arch == "qwen3" and ("qwen3.pooling_type" in metadata or "ggml_parity.source" in metadata)
        return f"{arch}.block_count" in metadata and not ours and super().recognises(path)

    def origin(self, path: Path) -> Origin:
        metadata = self.open(path).metadata
        named = (
            re.fullmatch(
                r"(?:https://[\w.]*(?:huggingface|hf)\.co/)?([\w.-]+/[\w.-]+)/?",
                str(metadata.get(f"general.{key}")),
            )
            for key in _SOURCES
        )
        found = Origin.recorded_in(metadata)
        return (
            found if found.source else replace(found, source=next((each[1] for each in named if each), None))
        )

    def encoder_types(self, path: Path) -> Counter[str]:
        counts = Counter[str]()
        for record in self.open(path).tensors.values():
            counts[record.type] += math.prod(record.shape)
        return counts
