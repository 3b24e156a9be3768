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


@dataclass(frozen=True)
class Work:
    reference: Reference
    file: ModelFile
    settings: Mapping[str, Any]  # of our engine; peers take its device and its threads
    clip: Clip
    start: Array  # features, or token ids
    batch: int

    @classmethod
    def of(
        cls, reference: Reference, file: ModelFile, settings: Mapping[str, Any], clip: Clip, batch: int
    ) -> "Work":
        clip, model = clip.windows(reference.architecture)[0], reference.hooked(file)
        start = model.features(clip.source) if model.upstream.front_end else clip.source
        settings = {**settings, "threads": settings["threads"] or all_cores()}
        encoder = ModelFile(file.format, file.format.encoder_file(file.path))
        return cls(replace(reference), encoder, settings, clip, start, batch)

    @property
    def threads(self) -> int:
        return int(self.settings["threads"])

    @property
    def on_cpu(self) -> bool:
        return bool(self.settings["device"] == "cpu")

    @property
    def of_tokens(self) -> bool:
        return self.start.dtype.kind == "i"

    @property
    def batched(self) -> Array:
        return np.stack([self.start] * self.batch)

    def upstream(self) -> Upstream:
        """Upstream's own model, unhooked, with the weights that the file holds."""
        upstream = self.reference.architecture.load(self.reference.weights(self.file))
        read_all(upstream.model)
        return upstream
