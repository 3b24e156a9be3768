"""From checked settings to a judgement. The commands and the Python API both end here."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from parity import flags
from parity.cache import Cache
from parity.engines.base import MAP
from parity.engines.stored import DUMP, StoredDump, read_dump
from parity.flags import Flag, Spelling, as_flag, by_name
from parity.jobs.job import Job
from parity.jobs.settings import ALLOW, PRECISION, allowed_ids, arch_flag, run_flags
from parity.models.traced import OwnReference, traced_architecture
from parity.runs import live, stored
from parity.runs.replay_judge import Scrutiny
from parity.verdict.result import Judgement

LIMIT = Flag("limit", "relative L2 error allowed, in place of the limits in EXPECTED", float)
_OF_JUDGE = ("precision", "map", "allow", "deep", "cause_budget", "details")


def compare_flags() -> dict[str, Flag]:
    return by_name([LIMIT, PRECISION, arch_flag(), MAP, ALLOW])


def run(
    job: Job, keep_tensors: bool = False, on_verdict: Callable[[Judgement], None] = lambda found: None
) -> Judgement:
    with Cache() as store:
        reference, engine = job.reference(), job.engine()
        file = job.file(reference, store, engine.needs_file)
        scrutiny = Scrutiny(job.allow, job["deep"], job["details"], keep_tensors)
        wishes = live.Wishes(
            job["precision"],
            job["sweep"],
            scrutiny,
            job["cause_budget"],
            on_verdict,
            job.command_line,
            job["decoder"],
        )
        judgement = live.run(reference, file, engine, job.clips(reference), wishes, store)
    judgement.command = job.command_line()
    return judgement


def judge(module: Any, inputs: Any, actual: Any, given: Mapping[str, Any], keep_tensors: bool) -> Judgement:
    """A module in memory as the reference, and a dump of what an engine made of `inputs`."""
    from dumps.traced import nested
    from dumps.traced.own_module import Own

    every = run_flags()
    settings = flags.checked({name: every[name] for name in _OF_JUDGE}, given, str)
    own = Own.of(module, () if inputs is None else inputs, "the module")
    if isinstance(actual, Mapping) and all(isinstance(name, str) for name in actual):
        actual = dict(nested.named_arrays(actual))
    engine = StoredDump(dump=DUMP.checked(actual, lambda _: "actual"), map=settings.get("map", ()))
    reference = OwnReference(traced_architecture("the module"), build=lambda: own)
    scrutiny = Scrutiny(
        allowed_ids(settings.get("allow", ())), "deep" in settings, settings.get("details"), keep_tensors
    )
    wishes = live.Wishes(
        settings.get("precision"), False, scrutiny, settings.get("cause_budget", live.CAUSE_BUDGET)
    )
    clips = [replace(clip, name="the inputs") for clip in reference.inputs.clips()]
    return live.run(reference, None, engine, clips, wishes)


def compare(expected: Any, actual: Any, given: Mapping[str, Any], spell: Spelling = as_flag) -> Judgement:
    """Each dump is a path, or arrays in memory."""
    settings = flags.checked(compare_flags(), given, spell)
    sides = {"expected": expected, "actual": actual}
    sides = {side: DUMP.checked(value, lambda _, side=side: side) for side, value in sides.items()}  # type: ignore[misc]
    started = time.monotonic()
    judgement = stored.compare(
        *(stored.Side(*read_dump(value, f"the {side} arrays")) for side, value in sides.items()),
        limit=settings.get("limit"),
        precision=settings.get("precision"),
        arch=settings.get("arch"),
        renames=settings.get("map", ()),
        allow=allowed_ids(settings.get("allow", ())),
    )
    judgement.cases[0].seconds = time.monotonic() - started
    paths = [str(value) if isinstance(value, Path) else "<in memory>" for value in sides.values()]
    judgement.command = flags.command_line(["compare", *paths], compare_flags(), settings)
    return judgement
