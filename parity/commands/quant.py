import argparse
import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from convert import TYPES
from convert.formats import registry
from dumps.decoders import DECODERS
from parity import flags
from parity.cache import Cache
from parity.commands.arguments import add_flags, add_job_flags, given
from parity.engines.ggml import Native
from parity.errors import ParityError
from parity.flags import Flag, by_name
from parity.inputs.clip import Clip
from parity.reports.files import check_writable, save
from parity.settings.job import Job
from parity.subjects.facts import model_facts, model_notes
from parity.subjects.reference import Reference
from parity.transcripts import references
from parity.transcripts.flags import ASKING, MAX_WER, asked_in
from parity.transcripts.upstream import UpstreamTexts
from parity.verdict.align import some

_OF_THE_JOB = ("arch", "model", "base", "type", "audio", "device", "threads", "kernels", "attention")
_PLOTS = (".png", ".svg", ".pdf")
_BESIDE_A_KL_SEARCH = ("q8_0", "q5_0", "q4_k")
_MAX_KL = Flag(
    "max_kl",
    "search the whole file for the smallest recipe under K, a number or a type's own KL",
    metavar="K",
)
_OWN = by_name(
    [
        Flag(
            "types",
            f"those in the table (default: all; with --max-kl, its type or else {' '.join(_BESIDE_A_KL_SEARCH)})",
            choices=TYPES,
            many=True,
            listed=True,
        ),
        _MAX_KL,
        Flag("calibrate", "calibrate each type and recipe on --audio, as convert --calibrate does", bool),
        Flag("format", "whose files (default: the usual GGUF)", choices=("transcribe-cpp", "whisper-cpp")),
        Flag("max_error", "search the encoder for the smallest recipe under E", float, metavar="E"),
        Flag(
            "check_audio",
            "audio that the search may not use (default: the last --audio, or the second half of the only one)",
            Path,
            metavar="PATH",
            many=True,
            listed=True,
        ),
        Flag("references", "the true texts of that audio", Path, metavar="FILE"),
        replace(MAX_WER, help="the recipe holds only if its word error rate on that audio is at most W"),
        *ASKING.values(),
        Flag("recipe", "where the search writes it (default: recipe.json)", Path, metavar="F"),
        Flag("plot", f"also draw loss against size: {', '.join(_PLOTS)}", Path, metavar="F"),
        Flag("json", "also write the result as JSON", Path, metavar="F"),
    ]
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    decoder = "with --max-error, the decoder's type (default: q8_0)"
    add_job_flags(parser, _OF_THE_JOB, arch="a speech model", type=decoder)
    add_flags(parser, _OWN.values())


def _job(arguments: argparse.Namespace, settings: Mapping[str, Any]) -> Job:
    job = Job.of(own := given(arguments, _OF_THE_JOB))
    if job["arch"] not in DECODERS:
        raise ParityError(
            f"parity quant measures on audio, which {job['arch']} does not take.\nName a speech model."
        )
    return Job.of(own | {name: settings[name] for name in job.architecture.defaults.keys() & settings.keys()})


def _check(job: Job, settings: Mapping[str, Any]) -> None:
    searches = [name for name in ("max_kl", "max_error") if name in settings]
    if len(searches) > 1:
        raise ParityError("--max-kl and --max-error each ask for a search.\nPass one of them.")
    if not searches and (stray := next((name for name in ("recipe", "max_wer") if name in settings), None)):
        raise ParityError(f"{flags.as_flag(stray)} belongs to a search.\nAdd --max-kl or --max-error.")
    if "max_kl" in settings and job["type"]:
        raise ParityError(
            "--type does not apply to --max-kl, which chooses the decoder's types too.\nLeave it out."
        )
    if settings.get("format") == "whisper-cpp":
        if job["arch"] != "whisper":
            raise ParityError(f"whisper.cpp's format does not hold {job['arch']}.\nLeave --format out.")
        if job["type"]:
            raise ParityError("whisper.cpp's format has one type for all matrices.\nLeave --type out.")
    if "references" in settings and not (searches or "check_audio" in settings):
        raise ParityError("--references is for the unseen audio, and there is none.\nAdd --check-audio.")
    if (plot := settings.get("plot")) and plot.suffix.lower() not in _PLOTS:
        raise ParityError(f"cannot draw {plot}.\nEnd its name in one of {', '.join(_PLOTS)}.")


def _kl_limit(text: str) -> float | str:
    if text.lower() in TYPES:
        return text.lower()
    with contextlib.suppress(ValueError):
        return float(replace(_MAX_KL, kind=float).checked(float(text)))
    raise ParityError(
        f"--max-kl is {text!r:.80}.\nWrite a number such as 0.002, or one of {', '.join(TYPES)}."
    )


def _split(
    job: Job, reference: Reference, check: list[Path], searching: bool
) -> tuple[list[Clip], list[Clip], str]:
    """Clips for the search, clips for its check, and how they were told apart."""

    def named(clips: list[Clip]) -> str:
        return some([clip.name for clip in clips], 3)

    clips = job.clips(reference)
    if check:
        unseen = reference.inputs.clips(check)
    elif not searching:
        return clips, [], named(clips)
    elif len(clips) == 1:
        (clip,), half = clips, len(clips[0].source) // 2
        if half < job.architecture.input.shortest:
            raise ParityError(
                f"{clip.name} is too short to halve.\nPass a longer recording, or --check-audio."
            )
        first, second = (
            replace(clip, source=part, file=None) for part in (clip.source[:half], clip.source[half:])
        )
        return [first], [second], f"{clip.name}; its second half is unseen"
    else:
        unseen = [clips.pop()]
    if {clip.digest for clip in clips} & {clip.digest for clip in unseen}:
        raise ParityError("the audio for the check is also among the search's.\nPass a different recording.")
    return clips, unseen, f"{named(clips)}; unseen: {named(unseen)}"


def run(arguments: argparse.Namespace) -> int:
    settings = flags.checked(_OWN, given(arguments, _OWN))
    job = _job(arguments, settings)
    _check(job, settings)
    by_kl, searching = "max_kl" in settings, bool({"max_kl", "max_error"} & settings.keys())
    limit = _kl_limit(settings["max_kl"]) if by_kl else settings.get("max_error", 0.0)
    yardstick = [limit] if isinstance(limit, str) else []
    types = [*settings.get("types", (yardstick or _BESIDE_A_KL_SEARCH) if by_kl else TYPES), *yardstick]
    recipe = settings.get("recipe", Path("recipe.json")) if searching else None
    table = settings.get("references")
    format = registry.for_output(job["arch"], Path("model"), settings.get("format"))
    reference = job.reference()
    seen, unseen, told = _split(job, reference, list(settings.get("check_audio", ())), searching)
    inputs = [*job.input_files(), *filter(None, [table, *(clip.file for clip in (*seen, *unseen))])]
    check_writable([settings.get("json"), settings.get("plot"), recipe], inputs)
    if table and not any(clip.file for clip in unseen):
        raise ParityError(
            "--references holds whole clips, and the unseen audio is half of one.\nAdd --check-audio."
        )
    true = references.of_whole_clips(table, unseen) if table else {}

    from parity.studies.quant import report, study
    from parity.studies.quant.trials import Measure

    measure: Measure | None = "kl" if by_kl else "error" if searching else None
    search = (
        measure,
        limit,
        job["type"] or "q8_0",
        settings.get("max_wer"),
        bool(settings.get("calibrate")),
        format,
    )
    request = study.Request(list(dict.fromkeys(types)), seen, unseen, true, *search)
    asked = asked_in(settings)
    with Cache() as store:
        # SenseVoice's "nospeech" is a prefix of its encoder's, and no language.
        upstream = UpstreamTexts(
            reference, replace(asked, language=None) if asked.language == "nospeech" else asked, store
        )
        found = study.run(upstream, Native(**job.engine().settings), request)
    measures = {
        "error": f"relative L2 of {job.architecture.taps.output} on our engine, against its f32 run",
        "KL": "nats for each token, from upstream's distribution along its own transcript",
    }
    found.facts = model_facts(reference) | {"input": told} | found.facts | measures
    found.notes[:0] = model_notes(reference)

    if "json" in settings:
        save(settings["json"], report.as_json(found))
    if "plot" in settings:
        save(settings["plot"], report.as_plot(found, settings["plot"].suffix))
    print(report.as_text(found), end="")
    if recipe and found.found and found.found.recipe and found.holds:
        found.found.recipe.write(recipe)
        more = (
            f" --format {format.name}" * ("format" in settings)
            + " and --calibrate on the same --audio" * request.calibrate
        )
        print(f"wrote {recipe}, for convert --recipe{more}")
    return 1 if searching and not found.holds else 0
