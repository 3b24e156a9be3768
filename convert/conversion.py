"""One conversion, from a source to a finished file."""

import os
from dataclasses import dataclass
from pathlib import Path

from convert.checkpoint import Checkpoint
from convert.errors import ConvertError
from convert.formats import onnx_writer, weight_types
from convert.formats.gguf_writer import write_gguf
from convert.formats.recipe import Keep, Recipe, keep_rules
from convert.planning import plan, plan_model
from convert.sources import Source, open_source
from convert.spec import Plan
from convert.system.atomic import atomic_output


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
) -> Conversion:
    """Write `source` to `out`: ONNX if that ends in .onnx, else GGUF. `type` and `keep` override `recipe`."""
    out, rules = Path(out), keep_rules(keep)
    type = None if type is None else weight_types.known_type(type)
    as_onnx, inputs = out.suffix.lower() == ".onnx", []
    if recipe is not None and not isinstance(recipe, Recipe):
        inputs.append(Path(recipe))
        recipe = Recipe.read(recipe)
    if not isinstance(source, Checkpoint):
        source = open_source(arch, source, base=base)
    elif base is not None:
        raise ConvertError(f"{source.label} is already open. Give the base to open_source instead.")
    planned = plan_model(arch, source) if as_onnx else plan(arch, source)  # ONNX holds no tokenizer
    if recipe is not None:
        if recipe.arch != planned.arch:
            raise ConvertError(
                f"the recipe is for {recipe.arch}, but {source.label} is {planned.arch}. Use its own."
            )
        type, rules = type or recipe.type, [*keep_rules(recipe.keep), *rules]

    if as_onnx and planned.arch != "qwen3-embedding":
        raise ConvertError(f"{out}: only qwen3-embedding is written as ONNX. Name the output NAME.gguf.")
    if as_onnx and (rules or type not in (None, "f32")):
        raise ConvertError(f"{out}: ONNX is written as f32 alone. Leave the types out, or write a GGUF.")
    files = onnx_writer.outputs(planned, out) if as_onnx else [out]
    for path in files:
        _refuse_overwrite(path, [*source.files, *inputs])
    types = weight_types.choose_types(planned, "f32" if as_onnx else type, rules)
    if as_onnx:
        onnx_writer.write_onnx(planned, files)
    else:
        with atomic_output(out) as temporary:
            write_gguf(planned, types, temporary)
    notes = (*source.notes, *_fallback_notes(planned, type, types))
    return Conversion(planned.arch, tuple(files), types, notes)


def _refuse_overwrite(out: Path, inputs: list[Path]) -> None:
    if os.path.exists(out) and any(out.samefile(path) for path in inputs):  # noqa: PTH110
        raise ConvertError(f"{out} is one of the inputs. Choose another name for the output.")


def _fallback_notes(planned: Plan, wanted: str | None, types: dict[str, str]) -> list[str]:
    if wanted is None:
        return []
    block = weight_types.block_size(wanted)
    others = [types[t.name] for t in planned.tensors if t.kind == "matrix" and t.shape[-1] % block]
    return [
        f"stored as {other}, since {wanted} needs rows that divide by {block}: {others.count(other)} of the matrices"
        for other in sorted(set(others))
    ]
