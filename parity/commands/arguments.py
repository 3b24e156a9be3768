"""Flags on the command line. argparse only collects them; `parity.flags` checks them."""

import argparse
import contextlib
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from parity.flags import FILE_SPELLINGS, Flag, as_flag
from parity.settings.job import Job
from parity.settings.run_flags import run_flags


def _typed(flag: Flag, text: str) -> Any:
    with contextlib.suppress(ValueError):
        return flag.kind(text) if flag.kind in (int, float) else text
    return text


def add_flags(parser: argparse.ArgumentParser, flags: Iterable[Flag], **helps: str) -> None:
    """`helps` replaces the help of some."""
    for flag in flags:
        options: dict[str, Any] = {"action": argparse.BooleanOptionalAction}
        if flag.kind is not bool:
            metavar = "{" + ",".join(map(str, flag.choices)) + "}" if flag.choices else flag.metavar
            action = "append" if flag.many else "store"
            options = {"action": action, "metavar": metavar, "type": partial(_typed, flag)}
        options |= {"action": "extend", "nargs": "+"} if flag.listed else {}
        names = map(as_flag, (flag.name, *(FILE_SPELLINGS if flag.name == "file" else ())))
        parser.add_argument(*names, default=None, help=helps.get(flag.name, flag.help), **options)


def add_job_flags(
    parser: argparse.ArgumentParser,
    only: Iterable[str] | None = None,
    without: Iterable[str] = (),
    **helps: str,
) -> None:
    flags = run_flags()
    wanted = set(flags if only is None else only) - set(without)
    add_flags(parser, (flag for name, flag in flags.items() if name in wanted), **helps)


def given(arguments: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    return {name: value for name in names if (value := getattr(arguments, name, None)) is not None}


def job_from(arguments: argparse.Namespace, defaults: Mapping[str, Any] | None = None) -> Job:
    others = dict(defaults or {})
    arch = others.pop("arch", None)  # a file's own comes first
    return Job.of(others | given(arguments, run_flags()), arch=arch)


def value_of(arguments: argparse.Namespace, flag: Flag) -> Any:
    value = getattr(arguments, flag.name)
    return flag.default if value is None else flag.checked(value)
