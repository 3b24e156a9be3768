import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

from convert import TYPES
from convert.formats.recipe import Recipe
from dumps.architectures import ARCHITECTURES
from dumps.format import Array
from parity import inputs
from parity.cache import Cache
from parity.commands import output
from parity.errors import ParityError
from parity.jobs import job
from parity.models.model import Model
from parity.progress import log
from parity.quant import report
from parity.quant.search import search
from parity.quant.trials import Trials

_FLAGS = (
    "arch",
    "model",
    "base",
    "type",
    "audio",
    "device",
    "threads",
    "kernels",
    "attention",
    "language",
    "itn",
)
_PLOTS = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    speech = {"choices": [name for name, architecture in ARCHITECTURES.items() if not architecture.tokenize]}
    job.add_flags(
        parser, _FLAGS, arch=speech, type={"help": "the recipe's type for the decoder (default: q8_0)"}
    )
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES, metavar="T", help="default: all")
    parser.add_argument(
        "--max-error", type=job.relative_error, metavar="E", help="search for the smallest recipe under E"
    )
    parser.add_argument(
        "--check-audio",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="audio that the search may not use (default: the last --audio, or the second half of the only one)",
    )
    parser.add_argument(
        "--recipe", type=Path, metavar="F", help="where the search writes it (default: recipe.json)"
    )
    parser.add_argument(
        "--plot", type=Path, metavar="F", help=f"also draw error against size: {', '.join(_PLOTS)}"
    )
    parser.add_argument("--json", type=Path, metavar="F", help="also write the result as JSON")


def _split(model: Model, arguments: argparse.Namespace) -> tuple[list[Array], list[Array], str]:
    """Inputs for the search, inputs for its check, and how they were told apart."""
    clips = inputs.clips(model.job, model)
    sources, names = [clip.source for clip in clips], ", ".join(clip.name for clip in clips)
    if arguments.check_audio:
        unseen = inputs.clips(replace(model.job, audio=tuple(arguments.check_audio)), model)
    elif arguments.max_error is None:
        return sources, [], names
    elif len(clips) == 1:
        half = len(sources[0]) // 2
        return [sources[0][:half]], [sources[0][half:]], f"{names}; its second half is unseen"
    else:
        unseen = [clips.pop()]
    if {clip.digest for clip in clips} & {clip.digest for clip in unseen}:
        raise ParityError("the audio for the check is also among the search's.\nPass a different recording.")
    told = f"{', '.join(clip.name for clip in clips)}; unseen: {', '.join(clip.name for clip in unseen)}"
    return [clip.source for clip in clips], [clip.source for clip in unseen], told


def run(arguments: argparse.Namespace) -> int:
    asked, searching = job.from_arguments(arguments), arguments.max_error is not None
    if arguments.recipe and not searching:
        raise ParityError("--recipe is written by a search.\nAdd --max-error.")
    if arguments.plot and arguments.plot.suffix.lower() not in _PLOTS:
        raise ParityError(f"cannot draw {arguments.plot}.\nEnd its name in one of {', '.join(_PLOTS)}.")
    recipe_path = (arguments.recipe or Path("recipe.json")) if searching else None
    output.check_writable(
        [arguments.json, arguments.plot, recipe_path], [*asked.input_files(), *arguments.check_audio]
    )

    with Cache() as store, tempfile.TemporaryDirectory(prefix="parity-") as folder:
        model = Model(asked, store)
        seen, unseen, told = _split(model, arguments)
        trials = Trials(model, Path(folder), seen, unseen)
        uniform = []
        for name in arguments.types:
            log(f"measuring {name}")
            uniform.append(trials.measure(name, Recipe(asked.arch, name), timed=True))
        damage = trials.damage()
        found = search(trials, damage, arguments.max_error, asked.type or "q8_0") if searching else None
        facts = {
            "model": f"{asked.arch}, {model.checkpoint.label}",
            "input": told,
            "error": f"relative L2 of {asked.architecture.taps.output} on our engine, against its f32 run",
        }
        study = report.Study(facts, model.notes(), uniform, damage, arguments.max_error, found)

    if arguments.json:
        output.save(arguments.json, report.as_json(study))
    if arguments.plot:
        output.save(arguments.plot, report.as_plot(study, arguments.plot.suffix))
    print(report.as_text(study), end="")
    if recipe_path and found and found.recipe and study.holds:
        found.recipe.write(recipe_path)
        print(f"wrote {recipe_path}, for convert --recipe")
    return 1 if searching and not study.holds else 0
