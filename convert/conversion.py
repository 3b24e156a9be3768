"""One conversion, from a source to a finished file."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from convert.calibration import Calibrated, calibrated
from convert.checkpoint import Checkpoint
from convert.errors import ConvertError
from convert.formats import registry, weight_types
from convert.formats.recipe import Keep, Recipe, keep_rules
from convert.planning import recognise
from convert.sources import Source, open_source
from convert.spec import Plan
from convert.system.files import refuse_overwrite


@dataclass(frozen=True)
class Conversion:
    arch: str
    files: tuple[Path, ...]  # the model first
    types: dict[str, str]  # tensor name -> stored type
    notes: tuple[str, ...]  # what was derived, borrowed or stored in another type than asked


def convert(
    arch: str,
    source: Source | Checkpoint | None,
    out: str | os.PathLike[str],
    *,
    type: str | None = None,
    keep: Keep = (),
    base: Source | None = None,
    recipe: Recipe | str | os.PathLike[str] | None = None,
    format: str | None = None,
    calibrate: Sequence[str | os.PathLike[str]] | Calibrated = (),
) -> Conversion:
    """Write `source` to `out`. `type` and `keep` override `recipe`.

    With no `format`, that is ONNX if `out` ends in .onnx, and else GGUF. `calibrate` has recordings, or text files for a
    text encoder, or folders of them.
    """
    out, rules = Path(out), keep_rules(keep)
    type = None if type is None else weight_types.known_type(type)
    inputs = []
    if recipe is not None and not isinstance(recipe, Recipe):
        inputs.append(Path(recipe))
        recipe = Recipe.read(recipe)
    if not isinstance(source, Checkpoint):
        source = open_source(arch, source, base=base)
    elif base is not None:
        raise ConvertError(f"{source.label} is already open. Give the base to open_source instead.")
    arch = recognise(arch, source)[0]
    chosen = registry.for_output(arch, out, format)
    planned = chosen.plan(arch, source)
    if recipe is not None:
        if recipe.arch != planned.arch:
            raise ConvertError(
                f"the recipe is for {recipe.arch}, but {source.label} is {planned.arch}. Use its own."
            )
        if recipe.calibrated and not calibrate:
            raise ConvertError(
                "the recipe was searched with calibrated rounding, and loses more without it. "
                "Add --calibrate, with the audio of that search."
            )
        type, rules = type or recipe.type, [*keep_rules(recipe.keep), *rules]

    if unfit := {type, *(kept for _, kept in rules)} - {None, *chosen.writes}:
        raise ConvertError(
            f"the {chosen.name} format is not written in {unfit.pop()}. Choose one of {', '.join(chosen.writes)}."
        )
    types, files = chosen.types(planned, type, rules), chosen.outputs(planned, out)
    refuse_overwrite(files, [*source.files, *inputs])
    said = []
    if calibrate:
        paths = [calibrate] if isinstance(calibrate, str | os.PathLike) else calibrate
        found = paths if isinstance(paths, Calibrated) else calibrated(planned, types, paths, files)
        planned, said = found.applied_to(planned), [found.note]
    chosen.save(planned, types, files)
    notes = (*source.notes, *_fallback_notes(planned, type, rules, types), *said)
    if format is None and arch == "whisper" and out.suffix.lower() == ".bin":
        notes += (
            f"{out} is a GGUF, which whisper.cpp refuses. For its own format, add --format whisper-cpp",
        )
    return Conversion(planned.arch, tuple(files), types, notes)


def _fallback_notes(
    plan: Plan, type: str | None, keep: Sequence[tuple[str, str]], types: dict[str, str]
) -> list[str]:
    """Where a matrix, or a tensor that `keep` names, is stored in another type than was asked for it."""
    counts = Counter[tuple[str, str]]()
    for tensor in plan.tensors:
        kept = [each for pattern, each in keep if fnmatch(tensor.name, pattern)]
        wanted, got = kept[-1] if kept else type, types[tensor.name]
        if wanted in (None, got):
            continue
        if tensor.kind == "matrix" and tensor.shape[-1] % (block := weight_types.block_size(wanted)):
            counts[f"stored as {got}, since {wanted} needs rows that divide by {block}", "matrices"] += 1
        elif kept:
            counts[f"stored as {got}, since {wanted} is for matrices alone", "tensors that --keep names"] += 1
    return [f"{why}: {count} of the {what}" for (why, what), count in sorted(counts.items())]
