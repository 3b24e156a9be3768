"""A job's model as checkpoint, converted file and reference. Each is made when first used."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import convert
from convert.checkpoint import Checkpoint
from convert.formats.embedding_table import NAME as TABLE_NAME
from convert.formats.gguf_reader import GgufFile
from convert.spec import encoder_reads
from convert.verify import Verification, verify, verify_table
from parity import cache
from parity.jobs.job import Job
from parity.progress import log
from parity.verdict.result import Problem

if TYPE_CHECKING:
    from dumps.reference import HookedModel

SEEDED = "these are seeded random weights in the published layout, not the published weights"
_DIGEST = "sha256"


class Model:
    def __init__(self, job: Job, store: cache.Cache) -> None:
        self.job, self.store = job, store

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return convert.open_source(self.job.arch, self.job.model, base=self.job.base)

    @cached_property
    def gguf(self) -> Path:
        return self.job.gguf or self._converted("model.gguf")

    @cached_property
    def onnx(self) -> Path:
        return self.job.onnx or self._converted("model.onnx")

    def _converted(self, name: str) -> Path:
        weight_type = self.job.type or "f32"

        def digests(folder: Path) -> str:
            files = sorted(file for file in folder.iterdir() if file.is_file() and file.name != _DIGEST)
            return "".join(f"{cache.file_digest(file)}  {file.name}\n" for file in files)

        def fill(folder: Path) -> None:
            convert.convert(self.job.arch, self.checkpoint, folder / name, type=weight_type)
            (folder / _DIGEST).write_text(digests(folder))

        def sound(folder: Path) -> bool:
            return (folder / _DIGEST).is_file() and (folder / _DIGEST).read_bytes() == digests(
                folder
            ).encode()

        key = cache.key(
            ("convert",), self.job.arch, self.checkpoint.digest(), self.checkpoint.label, name, weight_type
        )
        return self.store.folder(key, fill, sound) / name

    @property
    def uses_gguf(self) -> bool:
        """Whether a GGUF is judged, or says how the weights that are judged were rounded."""
        job = self.job
        runs_one = job.engine_name in ("native", "transcribe-cpp") or "{gguf}" in (job.command or "")
        return bool(job.gguf) or runs_one or job.type not in (None, "f32")

    @cached_property
    def gguf_digest(self) -> str | None:
        return cache.file_digest(self.gguf) if self.uses_gguf else None

    @cached_property
    def encoder_types(self) -> set[str]:
        tensors = GgufFile(self.gguf).tensors
        return {record.type for name, record in tensors.items() if encoder_reads(self.job.arch, name)}

    @cached_property
    def verification(self) -> Verification | None:
        return verify(self.job.arch, self.checkpoint, self.gguf) if self.uses_gguf else None

    def problems(self) -> list[Problem]:
        """What the converted files hold that the checkpoint does not."""
        found = list(self.verification.problems) if self.verification else []
        if self.job.engine_name == "onnxruntime" and (table := self.onnx.with_name(TABLE_NAME)).exists():
            found += verify_table(self.checkpoint, table)
        return [Problem(problem.name, problem.message) for problem in found]

    def vocabulary(self) -> int:
        return next(
            self.checkpoint.shape(name)[0] for name in self.checkpoint.names if "embed_tokens" in name
        )

    @cached_property
    def reference(self) -> HookedModel:
        """Upstream, with the checkpoint's weights rounded as the file stores them."""
        return self._reference(self.verification.stored if self.verification else self.checkpoint)

    @cached_property
    def unrounded(self) -> HookedModel | None:
        """Upstream with the checkpoint's own weights, if the file's differ from them."""
        return self._reference(self.checkpoint) if self.verification and self.verification.lossy else None

    def _reference(self, weights: Checkpoint) -> HookedModel:
        log(f"loading the {self.job.arch} reference")
        from dumps.reference import HookedModel

        return HookedModel(self.job.architecture, weights)

    def facts(self) -> dict[str, str]:
        facts = {"model": f"{self.job.arch}, {self.checkpoint.label}"}
        if self.verification:
            types = " and ".join(sorted(self.encoder_types - {"f32"})) or "f32"
            wrong = len(self.verification.problems)
            outcome = f"{wrong} {'mismatch' if wrong == 1 else 'mismatches'} with" if wrong else "all match"
            origin = f"{self.job.gguf}, " if self.job.gguf else ""
            facts["weights"] = (
                f"{origin}{types}; {self.verification.checked} tensors, {outcome} the checkpoint"
            )
        return facts

    def notes(self) -> list[str]:
        notes = [SEEDED] * self.checkpoint.seeded + self.checkpoint.notes
        if self.job.gguf and self.verification and self.verification.problems:
            origin = GgufFile(self.job.gguf).metadata
            if origin.get("ggml_parity.source_sha256") not in (None, self.checkpoint.digest()):
                source = origin.get("ggml_parity.source")
                notes.append(
                    f"{self.job.gguf} was converted from another checkpoint, {source}; name it with --model"
                )
        return notes

    def provenance(self) -> dict[str, str]:
        hashes = {"checkpoint sha256": self.checkpoint.digest(), "gguf sha256": self.gguf_digest}
        return {name: digest for name, digest in hashes.items() if digest} | cache.library_versions()
