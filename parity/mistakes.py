"""Refusals of a mistyped command line, each with the command that was probably meant."""

import argparse
import difflib
import shlex
from collections.abc import Collection, Sequence
from itertools import dropwhile
from pathlib import Path

from parity.errors import DoesNotApply, ParityError
from parity.flags import FILE_SPELLINGS, as_flag


def no_such_command(argv: Sequence[str], commands: Collection[str]) -> ParityError:
    if near := difflib.get_close_matches(argv[0], commands, n=1):
        fix = _try([*near, *argv[1:]])
    elif argv[0].startswith("--") or Path(argv[0]).suffix:
        fix = _try(["run", *([] if argv[0].startswith("--") else ["--file"]), *argv])
    else:
        fix = "parity --help lists the commands."
    return ParityError(f"{argv[0]} is no command.\n{fix}")


def unrecognized(argv: Sequence[str], strays: Sequence[str], parser: argparse.ArgumentParser) -> ParityError:
    flags, words, at = _flags(parser), list(argv), argv.index(strays[0], 1) if strays[0] in argv[1:] else 0
    name, equals, value = strays[0].partition("=")
    fix = f"{parser.prog} --help lists its arguments."
    if at and name == "--file":  # this command takes its file bare
        takes_one = any(each.dest == "file" for each in parser._actions)
        fix = _try([*words[:at], *filter(None, [value]), *words[at + 1 :]]) if takes_one else fix
    elif at and name.startswith("-"):
        near = difflib.get_close_matches(name, flags, n=1, cutoff=0.75)
        fix = _try([*words[:at], near[0] + equals + value, *words[at + 1 :]]) if near else fix
    elif at and Path(name).suffix and "--file" in flags and "--file" not in argv:
        fix = _try([*words[:at], "--file", *words[at:]])
    return ParityError(f"unrecognized arguments: {shlex.join(strays)}\n{fix}")


def does_not_apply(argv: Sequence[str], error: DoesNotApply, parser: argparse.ArgumentParser) -> ParityError:
    """With the same command, less that flag."""
    flags, kept, rest = _flags(parser), list[str](), list(argv)
    names = [error.setting, *(FILE_SPELLINGS if error.setting == "file" else ())]
    spellings = {as_flag(each) for name in names for each in (name, f"no_{name}")} & flags.keys()
    while rest:
        name, equals, _ = (word := rest.pop(0)).partition("=")
        if name not in spellings:
            kept.append(word)
        elif flags[name].nargs == "+" and not equals:
            rest = list(dropwhile(lambda each: not each.startswith("-"), rest))
        elif flags[name].nargs is None and not equals:
            del rest[:1]
    return error if kept == list(argv) else ParityError(f"{error} {_try(kept)}")


def _flags(parser: argparse.ArgumentParser) -> dict[str, argparse.Action]:
    return {name: action for action in parser._actions for name in action.option_strings}


def _try(words: Sequence[str]) -> str:
    return f"Try: {shlex.join(['parity', *words])}"
