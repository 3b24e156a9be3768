"""From checked settings to a judgement. The commands and the Python API both end here."""

import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from parity import flags
from parity.cache import Cache
from parity.engines.base import MAP
from parity.engines.stored import DUMP, read_dump
from parity.flags import Flag, Spelling, as_flag, by_name
from parity.jobs.job import Job
from parity.jobs.settings import ALLOW, PRECISION, allowed_ids, arch_flag
from parity.runs import live, stored
from parity.runs.replay_judge import Scrutiny
from parity.verdict.result import Judgement

LIMIT = Flag("limit", "relative L2 error allowed, in place of the limits in EXPECTED", float)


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
            job["precision"], job["sweep"], scrutiny, job["cause_budget"], on_verdict, job.command_line
        )
        judgement = live.run(reference, file, engine, job.clips(reference), wishes, store)
    judgement.command = job.command_line()
    return judgement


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
