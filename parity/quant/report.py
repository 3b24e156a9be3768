"""A quantization study as text, as JSON and as a plot."""

import io
import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from convert.formats.weight_types import FLOATS
from parity.quant.search import Found
from parity.quant.trials import PROBE, Point
from parity.reports.format import heading, number, table

VERSION = 1
_RANKED = 12
_BAR_PER_DECADE = 6


@dataclass(frozen=True)
class Study:
    facts: dict[str, str]
    notes: list[str]
    uniform: list[Point]
    damage: Mapping[str, float]
    max_error: float | None
    found: Found | None

    @property
    def holds(self) -> bool:
        """A recipe was found, and stays under the error on the input that the search did not use."""
        point = self.found.point if self.found else None
        return bool(
            point and self.max_error and point.check_error is not None and point.check_error <= self.max_error
        )


def _cells(point: Point) -> tuple[str, ...]:
    decades = math.log10(min(max(point.error, 1e-5), 10)) + 5
    return (
        point.name,
        f"{point.file_bytes / 1e6:.1f}",
        f"{point.encoder_bytes / 1e6:.1f}",
        f"{point.seconds * 1e3:.0f}",
        "-" if point.agreement is None else f"{point.agreement:.1%}",
        number(point.check_error),
        number(point.error),
        "#" * round(_BAR_PER_DECADE * decades),
    )


def as_text(study: Study) -> str:
    found = study.found
    points = [*study.uniform, *([found.point] if found and found.point else [])]
    header = (
        "type",
        "file MB",
        "encoder MB",
        "ms",
        "CTC agreement",
        "unseen error",
        "error",
        "log scale, from 1e-5",
    )
    rows = [header, *map(_cells, points)]
    used = [column for column in range(len(header)) if any(row[column] != "-" for row in rows[1:])]
    ranked = [(name, number(error)) for name, error in list(study.damage.items())[:_RANKED]]
    lines = [
        *heading(study.facts, study.notes),
        "",
        *table(
            [[row[column] for column in used] for row in rows], "".join("<>>>>>><"[column] for column in used)
        ),
        "",
        *table(
            [(f"the most damaging of {len(study.damage)} tensors", f"error if it alone is {PROBE}"), *ranked],
            "<>",
        ),
    ]
    if found and found.recipe and found.point:
        mix = ", ".join(
            f"{count} {name}" for name, count in Counter(found.recipe.keep.values()).most_common()
        )
        outcome = (
            "holds" if study.holds else "does NOT hold; give the search more audio, or ask for less error"
        )
        lines += [
            "",
            f"{found.point.name}: {mix}",
            f"on unseen input its error is {found.point.check_error:.3g}, so {study.max_error:g} {outcome}",
        ]
    elif found:
        lines += ["", f"no recipe stays under {study.max_error:g}"]
    return "\n".join(lines) + "\n"


def as_json(study: Study) -> str:
    def record(point: Point) -> dict[str, object]:
        return {key: None if value == math.inf else value for key, value in asdict(point).items()}

    found = study.found
    document = {
        "version": VERSION,
        "facts": study.facts,
        "notes": study.notes,
        "types": [record(point) for point in study.uniform],
        "damage": {name: error if math.isfinite(error) else None for name, error in study.damage.items()},
        "search": found
        and {
            "max_error": study.max_error,
            "holds": study.holds,
            "chosen": found.point and record(found.point),
            "tried": [record(point) for point in found.tried],
        },
    }
    return json.dumps(document, indent=1) + "\n"


def as_plot(study: Study, suffix: str) -> bytes:
    """Error against size; on the unseen input, where there is one."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    def places(points: list[Point]) -> list[tuple[Point, float, float]]:
        errors = [(p, p.error if p.check_error is None else p.check_error) for p in points]
        return sorted(
            ((p, p.encoder_bytes / 1e6, e) for p, e in errors if 0 < e < math.inf), key=lambda item: item[1]
        )

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    # The float types lie far out, and would squeeze the others into a corner.
    uniform = places([point for point in study.uniform if point.name not in FLOATS] or study.uniform)
    axes.scatter(
        [x for _, x, _ in uniform], [y for _, _, y in uniform], marker="s", label="one type throughout"
    )
    for point, x, y in uniform:
        axes.annotate(point.name, (x, y), xytext=(5, 2), textcoords="offset points", fontsize=8)
    if study.found and study.max_error:
        mixed = places(study.found.tried)
        axes.plot(
            [x for _, x, _ in mixed],
            [y for _, _, y in mixed],
            "o-",
            color="C1",
            markersize=4,
            label="mixed recipes",
        )
        axes.axhline(study.max_error, color="grey", linestyle=":", label="--max-error")
    axes.set(
        yscale="log",
        xlabel="encoder size (MB)",
        ylabel="output error" + (" on unseen input" if study.found else ""),
    )
    axes.set_title("\n".join([study.facts["model"], *study.notes[:1]]), fontsize=9, parse_math=False)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.margins(0.08)
    axes.grid(alpha=0.3)
    axes.legend()
    image = io.BytesIO()
    figure.savefig(image, format=suffix.lstrip(".").lower(), dpi=110)
    return image.getvalue()
