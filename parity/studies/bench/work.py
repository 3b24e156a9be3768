"""What every runtime is timed on. It is small enough to send to each one's process."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dumps.format import Array
from dumps.upstream import Upstream
from dumps.weights import read_all
from parity.engines.base import all_cores
from parity.inputs.clip import Clip
from parity.subjects.file import ModelFile
from parity.subjects.reference import Reference
from parity.verdict.precision import precision_for


@dataclass(frozen=True)
class Work:
    reference: Reference
    file: ModelFile
    settings: Mapping[str, Any]  # of our engine; peers take its device and its threads
    clip: Clip
    start: Array  # features, or token ids
    batch: int
    timeout: float | None = None  # for each thing that a runtime's process is asked to do
    setting: str = "f32"  # the arithmetic that a peer is asked for

    @classmethod
    def of(
        cls,
        reference: Reference,
        file: ModelFile,
        settings: Mapping[str, Any],
        clip: Clip,
        batch: int,
        timeout: float | None = None,
    ) -> "Work":
        clip, model = clip.windows(reference.architecture)[0], reference.hooked()
        start = model.features(clip.source) if model.upstream.front_end else clip.source
        settings = {**settings, "threads": settings["threads"] or all_cores()}
        encoder = ModelFile(file.format, file.format.encoder_file(file.path))
        return cls(replace(reference), encoder, settings, clip, start, batch, timeout)

    @property
    def threads(self) -> int:
        return int(self.settings["threads"])

    @property
    def on_cpu(self) -> bool:
        return bool(self.settings["device"] == "cpu")

    @property
    def precision(self) -> str:
        """What the file's weights call for."""
        return precision_for(self.file.encoder_types)

    @property
    def type(self) -> str:
        """Of the file's matrices; float types count only if there is no other."""
        types = set(self.file.encoder_types)
        return "+".join(sorted(types - {"f32", "f16"} or types - {"f32"} or types))

    @property
    def of_tokens(self) -> bool:
        return self.start.dtype.kind == "i"

    @property
    def batched(self) -> Array:
        return np.stack([self.start] * self.batch)

    def upstream(self) -> Upstream:
        """Upstream's own model, unhooked. Each peer rounds the checkpoint's weights in its own way."""
        upstream = self.reference.architecture.load(self.reference.weights())
        read_all(upstream.model)
        return upstream
