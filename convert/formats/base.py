"""What a file format declares. A new one needs its names, `recognises`, `write` and `open`."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from convert import planning
from convert.checkpoint import Checkpoint
from convert.formats import weight_types
from convert.formats.comparison import compare
from convert.formats.identity import refuse_another_model
from convert.formats.stored import Fingerprint, Origin, StoredModel, Verification, short_hash
from convert.models import REGISTRY
from convert.spec import COMPUTED, Plan, encoder_reads
from convert.system.atomic import atomic_output


def relabelled(plan: Plan, rules: Mapping[str, str]) -> Plan:
    """The plan's tensors with each expression replaced in their names, in order; and no metadata."""

    def renamed(name: str) -> str:
        for pattern, replacement in rules.items():
            name = re.sub(pattern, replacement, name)
        return name

    tensors = [replace(tensor, name=renamed(tensor.name)) for tensor in plan.tensors]
    return Plan(plan.arch, plan.checkpoint, plan.naming, tensors)


def under(plan: Plan, prefix: str) -> dict[str, Any]:
    """The plan's metadata that starts so, by the rest of each key."""
    return {key.removeprefix(prefix): value for key, value in plan.metadata.items() if key.startswith(prefix)}


class Format:
    name: str  # as --format spells it
    kind: str  # what people call such a file
    suffix: str
    chosen_by_suffix = False  # an output with this suffix needs no --format
    default_type: str | None = None  # where its runtime cannot be trusted with the usual default
    mixes_types = True
    writes: tuple[str, ...] = weight_types.TYPES  # what --type may be
    computed: tuple[str, ...] = COMPUTED  # its names for the tables that come from a formula

    def holds(self, arch: str) -> bool:
        return REGISTRY[arch].format == self.name

    def recognises(self, path: Path) -> bool:
        """Whether an existing file is of this format."""
        raise NotImplementedError

    # Writing

    def plan(self, arch: str, checkpoint: Checkpoint) -> Plan:
        """The architecture's plan, with the names and shapes that this format has."""
        return planning.plan(arch, checkpoint)

    def types(self, plan: Plan, type: str | None, keep: Sequence[tuple[str, str]]) -> dict[str, str]:
        """Each tensor's stored type. What the format cannot hold is refused."""
        return weight_types.choose_types(plan, type, keep)

    def outputs(self, plan: Plan, out: Path) -> list[Path]:
        """The files that make up the model, `out` first."""
        return [out]

    def save(self, plan: Plan, types: Mapping[str, str], outputs: list[Path]) -> None:
        """Write the outputs, whole or not at all."""
        (out,) = outputs
        with atomic_output(out) as temporary:
            self.write(plan, types, temporary)

    def write(self, plan: Plan, types: Mapping[str, str], path: Path) -> None:
        raise NotImplementedError

    # Reading

    def open(self, path: Path) -> StoredModel:
        raise NotImplementedError

    def parts(self, path: Path) -> dict[str, Path]:
        """If the model is in several files, each under the name of its placeholder in a command."""
        return {}

    def encoder_file(self, path: Path) -> Path:
        """The one of them that holds the encoder."""
        return path

    def describe(self, file: StoredModel) -> str:
        """What the file is, in a few words."""
        return f"a model in the {self.name} format"

    def verify(self, arch: str, checkpoint: Checkpoint, path: Path) -> Verification:
        plan, file = self.plan(arch, checkpoint), self.open(path)
        refuse_another_model(plan, file, self.origin(path).source)
        return compare(plan, file, self.acts_on)

    def architecture(self, path: Path) -> str | None:
        """The architecture that a file holds, if that can be told and is one of ours."""
        held = list(filter(self.holds, REGISTRY))
        return held[0] if len(held) == 1 else None

    def encoder_types(self, path: Path) -> Counter[str]:
        """How many of the values that the encoder reads are of each type."""
        counts = Counter[str]()
        for name, record in self.open(path).tensors.items():
            counts.update({record.type: math.prod(record.shape)} if self.in_encoder(name) else {})
        return counts

    def in_encoder(self, name: str) -> bool:
        return encoder_reads(name)

    def origin(self, path: Path) -> Origin:
        return Origin()

    def acts_on(self, key: str) -> bool:
        """Whether a metadata key can change what a runtime computes."""
        return True

    def fingerprint(self, path: Path) -> Fingerprint:
        file = self.open(path)

        def content(name: str) -> bytes | memoryview:
            if name not in self.computed:
                return file.raw(name)
            values = file.values(name)  # whose last bits depend on the machine that computed them
            with np.errstate(all="ignore"):
                coarse = np.rint(values * 1021 / np.abs(values).max()) + 0  # which leaves no -0
                return bytes(coarse.data) + b"%.3g" % values.max()

        tensors = {
            name: (each.type, short_hash(each.shape, content(name))) for name, each in file.tensors.items()
        }
        keys = filter(self.acts_on, file.metadata)
        metadata = {key: short_hash([file.value_types[key], file.metadata[key]]) for key in keys}
        return Fingerprint(tensors, metadata)
