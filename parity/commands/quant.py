import argparse
import tempfile
from pathlib import Path

from convert import TYPES
from convert.formats.recipe import Recipe
from dumps.format import Array
from parity.commands.arguments import add_flags, add_job_flags, job_from, value_of
from parity.errors import ParityError
from parity.flags import Flag
from parity.inputs.kinds import Recordings
from parity.inputs.registry import kind_of
from parity.jobs.job import Job
from parity.jobs.settings import option_flags
from parity.models.facts import model_facts, model_notes
from parity.models.reference import Reference
from parity.progress import log
from parity.quant import report
from parity.quant.search import search
from parity.quant.trials import Trials
from parity.reports.files import check_writable, save

_FLAGS = ("arch", "model", "base", "type", "audio", "device", "threads", "kernels")
_PLOTS = (".png", ".svg", ".pdf")
MAX_ERROR = Flag("max_error", "search for the smallest recipe under E", float, metavar="E")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = [*_FLAGS, *(flag.name for flag in option_flags())]
    add_job_flags(
        parser, names, arch="a speech model", type="the recipe's type for the decoder (default: q8_0)"
    )
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES, metavar="T", help="default: all")
    add_flags(parser, [MAX_ERROR])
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


def _split(
    job: Job, reference: Reference, arguments: argparse.Namespace
) -> tuple[list[Array], list[Array], str]:
    """Inputs for the search, inputs for its check, and how they were told apart."""
    clips = job.clips(reference)
    sources, names = [clip.source for clip in clips], ", ".join(clip.name for clip in clips)
    if arguments.check_audio:
        unseen = reference.inputs.clips(arguments.check_audio)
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
    job, searching = job_from(arguments), value_of(arguments, MAX_ERROR) is not None
    if kind_of(job.architecture) is not Recordings:
        raise ParityError(
            f"parity quant measures on audio, which {job['arch']} does not take.\nName a speech model."
        )
    if arguments.recipe and not searching:
        raise ParityError("--recipe is written by a search.\nAdd --max-error.")
    if arguments.plot and arguments.plot.suffix.lower() not in _PLOTS:
        raise ParityError(f"cannot draw {arguments.plot}.\nEnd its name in one of {', '.join(_PLOTS)}.")
    recipe_path = (arguments.recipe or Path("recipe.json")) if searching else None
    check_writable(
        [arguments.json, arguments.plot, recipe_path], [*job.input_files(), *arguments.check_audio]
    )

    with tempfile.TemporaryDirectory(prefix="parity-") as folder:
        reference = job.reference()
        seen, unseen, told = _split(job, reference, arguments)
        trials = Trials(reference, job.engine(), Path(folder), seen, unseen)
        uniform = []
        for name in arguments.types:
            log(f"measuring {name}")
            uniform.append(trials.measure(name, Recipe(job["arch"], name), timed=True))
        damage = trials.damage()
        found = search(trials, damage, arguments.max_error, job["type"] or "q8_0") if searching else None
        facts = model_facts(reference) | {
            "input": told,
            "error": f"relative L2 of {job.architecture.taps.output} on our engine, against its f32 run",
        }
        study = report.Study(facts, model_notes(reference), uniform, damage, arguments.max_error, found)

    if arguments.json:
        save(arguments.json, report.as_json(study))
    if arguments.plot:
        save(arguments.plot, report.as_plot(study, arguments.plot.suffix))
    print(report.as_text(study), end="")
    if recipe_path and found and found.recipe and study.holds:
        found.recipe.write(recipe_path)
        print(f"wrote {recipe_path}, for convert --recipe")
    return 1 if searching and not study.holds else 0
