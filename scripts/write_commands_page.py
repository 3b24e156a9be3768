"""Write docs/reference/commands.md from the declarations of the commands and their flags."""

import argparse
import re
from collections.abc import Iterator
from pathlib import Path

from parity.cli import TASKS, parser_of

PAGE = Path(__file__).parents[1] / "docs/reference/commands.md"
OPENING = """\
# Commands

`python scripts/write_commands_page.py` writes this page from the flags' declarations, so it says what `--help` says. A switch of
`parity run` also has a form with `--no-`, such as `--no-flash`. `convert` is `parity convert`.

A check exits 0 if parity holds. It exits 1 if it does not, or if the engine crashed. It exits 2 if nothing could be judged, if
memory ran out, or if the check was [inconclusive](limits.md#what-a-pass-must-show)."""


def name_of(action: argparse.Action) -> str:
    names = [each for each in action.option_strings if not each.startswith("--no-")]
    return ", ".join(names) or str(action.metavar or action.dest).upper()


def row_of(action: argparse.Action) -> str:
    spelled, said = name_of(action), str(action.help)
    value = str(action.metavar or action.dest.upper())
    choices = value.strip("{}").split(",") if value.startswith("{") else [*map(str, action.choices or ())]
    if action.option_strings and action.nargs != 0:
        spelled += f" {action.dest.upper() if value.startswith('{') else value}"
        spelled += "..." if action.nargs in ("+", "*") else ""
    if not all(each in said for each in choices):
        said += f"; one of {', '.join(choices)}"
    # What would be read as markup: flags, placeholders, patterns and quoted examples.
    said = re.sub(r"`[^`]*`|--[\w-]+|\{\w+\}|'\S+'", lambda found: f"`{found[0].strip('`')}`", said)
    return f"| `{spelled}` | {said} |"


def rows_of(command: str) -> dict[str, str]:
    return {name_of(each): row_of(each) for each in parser_of(command)._actions if each.dest != "help"}


def paragraphs() -> Iterator[str]:
    yield OPENING
    of_a_run = rows_of("run")
    for task, commands in TASKS.items():
        yield f"## To {task}"
        for command, summary in commands.items():
            yield from (f"### `parity {command}`", f"{summary[0].upper()}{summary[1:]}.")
            rows = rows_of(command)
            shared = [name for name, row in rows.items() if command != "run" and of_a_run.get(name) == row]
            if own := [row for name, row in rows.items() if name not in shared]:
                yield "\n".join(["| argument | meaning |", "| --- | --- |", *own])
            if shared:
                names = ", ".join(f"`{name.partition(',')[0]}`" for name in shared)
                yield f"It takes these as [`parity run`](#parity-run) does: {names}."


def page() -> str:
    return "\n\n".join(paragraphs()) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
