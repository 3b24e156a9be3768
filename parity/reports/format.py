"""How numbers, tables and users' text are spelled in plain text."""

import math
from collections.abc import Iterable, Mapping, Sequence


def number(value: float | None) -> str:
    if value is None:
        return "-"
    if not value or not math.isfinite(value):
        return f"{value:g}"
    mantissa, exponent = f"{value:.1e}".split("e")
    return f"{mantissa}e{int(exponent)}"


def times(value: float | None) -> str:
    if value is None or not math.isfinite(value):
        return number(value)
    return (f"{value:.2f}" if value < 10 else f"{value:.0f}" if value < 1e5 else number(value)) + "x"


def percent(value: float) -> str:
    """In two digits, rounded up."""
    if not 0 < value < math.inf:
        return f"{100 * value:g}%"
    places = max(1 - math.floor(math.log10(100 * value)), 0)
    return f"{math.ceil(100 * value * 10**places) / 10**places:.{places}f}%"


def at_most(most: int, lines: Iterable[str]) -> list[str]:
    found = list(lines)
    return found if len(found) <= most else [*found[:most], f"and {len(found) - most} more"]


def printable(text: str) -> str:
    """Names and metadata cannot move the cursor, colour the terminal or start a line of their own."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)


def table(rows: Iterable[Sequence[str]], align: str) -> list[str]:
    """Columns, each aligned by its character of `align`: < or >."""
    cells = [[printable(cell) for cell in row] for row in rows]
    if not cells:
        return []
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    template = "  ".join(f"{{:{side}{width}}}" for side, width in zip(align, widths, strict=True))
    return [template.format(*row).rstrip() for row in cells]


def heading(facts: Mapping[str, str], notes: Iterable[str]) -> list[str]:
    return table(facts.items(), "<<") + [f"note: {printable(note)}" for note in notes]
