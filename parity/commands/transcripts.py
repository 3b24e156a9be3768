import argparse
from pathlib import Path

from convert import ConvertError
from parity import flags
from parity.cache import Cache
from parity.commands.arguments import add_flags, add_job_flags, given
from parity.errors import ParityError
from parity.flags import Flag, by_name
from parity.progress import counted, log, waiting
from parity.reports.files import REPORT_FLAGS, check_writable, save
from parity.settings.job import Job
from parity.settings.run_flags import run_flags
from parity.subjects.facts import model_facts, model_notes
from parity.subjects.file import ModelFile
from parity.subjects.reference import Reference
from parity.transcripts import page, references, report
from parity.transcripts.flags import ASKING, MAX_WER, NORMALIZER, PIECES, REFERENCES, asked_in
from parity.transcripts.result import Outcome
from parity.transcripts.study import TranscriptStudy, one_line, runtime_for, runtimes_for
from parity.transcripts.upstream import UpstreamTexts
from parity.verdict.align import some

_OF_THE_MODEL = ("arch", "model", "base", "audio", "attention")
_OF_THE_RUNTIME = ("threads", "flash", "timeout")
_OWN = by_name(
    [
        Flag("file", "a model file; repeatable", Path, metavar="FILE", many=True, listed=True),
        REFERENCES,
        Flag(
            "engine",
            f"{', '.join(each.name for each in runtimes_for())} (default: the one that loads the file)",
            metavar="E",
        ),
        *ASKING.values(),
        MAX_WER,
        NORMALIZER,
        PIECES,
        REPORT_FLAGS["json"],
        REPORT_FLAGS["html"],
    ]
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, _OWN.values())
    add_job_flags(parser, [*_OF_THE_MODEL, *_OF_THE_RUNTIME])


def run(arguments: argparse.Namespace) -> int:
    settings = flags.checked(_OWN, given(arguments, _OWN))
    if "file" not in settings:
        raise ParityError(
            "there is no --file.\nFor example: parity transcripts --file f16.gguf --file q4.gguf --audio clips/"
        )
    if "engine" in settings:
        run_flags()["engine"].checked(settings["engine"])
    jobs = [
        Job.of(given(arguments, _OF_THE_MODEL) | {"file": path}) for path in dict.fromkeys(settings["file"])
    ]
    files = [file for job in jobs if (file := job.given_file)]
    if other := next((job for job in jobs if job["arch"] != jobs[0]["arch"]), None):
        raise ParityError(
            f"{jobs[0].path} is {jobs[0]['arch']}, and {other.path} is {other['arch']}.\nPass files of one model."
        )
    running = flags.checked(run_flags(), given(arguments, _OF_THE_RUNTIME))
    engines = [runtime_for(file, settings.get("engine"))(**running) for file in files]
    # Not every format records its source, so the first file that does names it for all.
    job = next(
        (job for job, file in zip(jobs, files, strict=True) if file.format.origin(file.path).source), jobs[0]
    )
    reference, table = job.reference(), settings.get("references")
    named = reference.inputs.named(*job.inputs)
    clips = {each.name: each.file for each in named if each.file}
    inputs = [path for each in jobs for path in each.input_files()]
    inputs += filter(None, [*clips.values(), table])
    check_writable([settings.get("json"), settings.get("html")], inputs)
    true = references.matched(table, clips) if table else {}

    notes = model_notes(reference) + [note for file in files for note in _of_another_model(reference, file)]
    if table and (lacking := [name for name in clips if name not in true]):
        notes.append(f"{table} has no text for {len(lacking)} of the clips, such as {lacking[0]}")
    unreadable, shortest = {}, reference.architecture.input.shortest
    with Cache() as store:
        upstream = UpstreamTexts(reference, asked_in(settings), store)
        study = TranscriptStudy(reference, upstream.asked, settings.get(NORMALIZER.name, NORMALIZER.default))
        log("transcribing with upstream")
        for each in counted("upstream", list({each.name: each for each in named}.values())):
            try:
                (clip,) = reference.inputs.clips(each.settings.get("audio", ()))
            except ParityError as error:
                unreadable[each.name] = error
                continue
            parts = (
                references.parts_of(clip, true[each.name], table, shortest)
                if table and each.name in true
                else [(clip, None)]
            )
            for part, text in parts:
                study.add(
                    part, upstream.pieces(part) if PIECES.name in settings else [upstream.whole(part)], text
                )
        if not study.upstream.transcripts:
            raise next(iter(unreadable.values()))
        upstream.forget()
        found = [
            study.run(file, engine, store, upstream) for file, engine in zip(files, engines, strict=True)
        ]
    if all(each.refusal for each in found):
        raise ParityError(found[0].refusal)
    facts = model_facts(reference) | study.facts
    left_out = {name: one_line(why) for name, why in unreadable.items()}
    outcome = Outcome(facts, notes + study.notes, study.upstream, found, left_out, settings.get("max_wer"))

    print(report.as_text(outcome), end="")
    if "json" in settings:
        save(settings["json"], report.as_json(outcome))
    if "html" in settings:
        save(settings["html"], page.render(outcome, study.samples_of))
    return {"pass": 0, "fail": 1, "inconclusive": 2}[outcome.verdict]


def _of_another_model(reference: Reference, file: ModelFile) -> list[str]:
    """Only a user who names the model may hold a file to one of another size."""
    arch, checkpoint = reference.architecture.name, reference.checkpoint
    try:
        with waiting(f"checking {file.label} against the checkpoint"):
            problems = file.format.verify(arch, checkpoint, file.path).problems
    except ConvertError as error:
        if reference.source is None:
            raise
        return [str(error).splitlines()[0]]
    if not problems:
        return []
    names = some([problem.name for problem in problems], 1)
    return [f"{file.label} differs from {checkpoint.label} in {names}; parity verify says how"]
