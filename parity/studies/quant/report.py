"""A quantization study as text, as JSON and as a plot."""

import io
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from convert.formats.weight_types import FLOATS
from parity.reports import json
from parity.reports.format import heading, number, printable, table
from parity.studies.quant.search import PROBE
from parity.studies.quant.study import Study
from parity.studies.quant.trials import Point
from parity.transcripts.report import rates_of, spelled

VERSION = 2
_RANKED = 12
_NAMES = {"kl": "KL", "error": "error"}


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


_COLUMNS: dict[str, Callable[[Point], str]] = {
    "type": lambda point: point.name,
    "file MB": lambda point: f"{point.file_bytes / 1e6:.1f}",
    "encoder MB": lambda point: f"{point.encoder_bytes / 1e6:.1f}",
    "ms": lambda point: f"{point.seconds * 1e3:.0f}",
    "CTC agreement": lambda point: _share(point.agreement),
    "error": lambda point: number(point.error),
    "KL": lambda point: number(point.kl),
    "same top token": lambda point: _share(point.unchanged),
}
_UNSEEN: dict[str, Callable[[Point], str]] = {
    "unseen audio": lambda point: point.name,
    "error": lambda point: number(point.check_error),
    "KL": lambda point: number(point.check_kl),
    "same top token": lambda point: _share(point.check_unchanged),
    "WER vs upstream": lambda point: spelled(point.spoken.wer() if point.spoken else None),
    "CER vs upstream": lambda point: spelled(point.spoken.cer() if point.spoken else None),
    "WER vs true text": lambda point: spelled(point.spoken.wer("reference") if point.spoken else None),
}


def _table(columns: dict[str, Callable[[Point], str]], points: list[Point]) -> list[str]:
    used = {name: cell for name, cell in columns.items() if any(cell(point) != "-" for point in points)}
    rows = [list(used), *([cell(point) for cell in used.values()] for point in points)]
    return table(rows, "<".ljust(len(used), ">")) if len(used) > 1 else []


def _of_transcripts(study: Study, points: list[Point]) -> Iterator[str]:
    if study.upstream and (own := study.upstream.wer("reference")):
        yield f"upstream's own WER against the true text is {spelled(own)}"
    for point in points:
        troubled = [each for each in point.spoken.transcripts if each.troubles] if point.spoken else []
        more = f", and {len(troubled) - 1} more clips have trouble" if troubled[1:] else ""
        yield from (
            f"warning: {point.name}, {each.clip.name}: {each.troubles[0]}{more}" for each in troubled[:1]
        )
        if point.spoken and point.spoken.refusal:
            yield f"warning: {point.name} was not transcribed: {point.spoken.refusal}"


def _outcome(study: Study) -> Iterator[str]:
    found, measure, other = study.found, study.request.measure, study.yardstick
    if not (found and measure):
        return
    limit = f"{other.name}'s {study.limit():.3g}" if other else f"{study.limit():g}"
    if not (found.recipe and (point := found.point)):
        yield f"no recipe stays under {limit}"
        return
    mix = ", ".join(f"{count} {name}" for name, count in Counter(found.recipe.keep.values()).most_common())
    mix = (mix or f"{found.recipe.type} throughout") + ", calibrated" * found.recipe.calibrated
    yield f"{point.name}: {mix}" + (
        f"; {point.file_bytes / other.file_bytes:.1%} of {other.name}'s size" if other else ""
    )
    outcome = "holds" if study.holds else f"does NOT hold; {study.objection}"
    own = f"on unseen input its {_NAMES[measure]} is {point.on(measure, unseen=True):.3g}"
    yield f"{own}, against a limit of {limit}, and the recipe {outcome}"
    if smaller := study.smaller_type:
        yield f"{smaller.name} throughout meets that limit too, and is no larger"


def as_text(study: Study) -> str:
    points = [*study.uniform, *([study.found.point] if study.found and study.found.point else [])]
    blocks = [_table(_COLUMNS, points), [*_table(_UNSEEN, points), *_of_transcripts(study, points)]]
    header = f"the most damaging of {len(study.damage)} tensors", f"predicted KL if it alone is {PROBE}"
    ranked = [(name, number(each)) for name, each in list(study.damage.items())[:_RANKED]]
    blocks.append(table([header, *ranked], "<>") if ranked else [])
    blocks = [
        heading(study.facts, study.notes),
        *(list(map(printable, each)) for each in [*blocks, _outcome(study)]),
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"


def as_json(study: Study) -> str:
    def record(point: Point) -> dict[str, Any]:
        own = {key: value for key, value in vars(point).items() if key not in ("spoken", "pieces")}
        return own | (
            rates_of(point.spoken, "upstream") | rates_of(point.spoken, "reference") if point.spoken else {}
        )

    found, measure = study.found, study.request.measure
    document = {
        "version": VERSION,
        "facts": study.facts,
        "notes": study.notes,
        "types": [record(point) for point in study.uniform],
        "upstream": study.upstream and rates_of(study.upstream, "reference"),
        "kl_damage": study.damage,
        "search": found
        and {
            **{f"max_{each}": study.limit() if each == measure else None for each in _NAMES},
            "holds": study.holds,
            "chosen": found.point and record(found.point),
            "tried": [record(point) for point in found.tried],
        },
    }
    return json.as_json(document)


def as_plot(study: Study, suffix: str) -> bytes:
    """A search by KL draws that against the file's size. Otherwise it is the encoder's error against its size."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    measure, tried = study.request.measure or "error", study.found.tried if study.found else []
    unseen = all(point.check_error is not None for point in (*study.uniform, *tried))

    def places(points: list[Point]) -> list[tuple[Point, float, float]]:
        found = (
            (p, (p.file_bytes if measure == "kl" else p.encoder_bytes) / 1e6, p.on(measure, unseen))
            for p in points
        )
        return sorted((each for each in found if 0 < each[2] < math.inf), key=lambda item: item[1])

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    # The float types lie far out, and would squeeze the others into a corner.
    uniform = places([point for point in study.uniform if point.name not in FLOATS] or study.uniform)
    axes.scatter(
        [x for _, x, _ in uniform], [y for _, _, y in uniform], marker="s", label="one type throughout"
    )
    for point, x, y in uniform:
        axes.annotate(point.name, (x, y), xytext=(5, 2), textcoords="offset points", fontsize=8)
    if study.found:
        mixed = places(study.found.tried)
        sizes, losses = [x for _, x, _ in mixed], [y for _, _, y in mixed]
        axes.plot(sizes, losses, "o-", color="C1", markersize=4, label="mixed recipes")
        axes.axhline(study.limit(unseen), color="grey", linestyle=":", label=f"--max-{measure}")
    axes.set(
        yscale="log",
        xlabel=f"{'file' if measure == 'kl' else 'encoder'} size (MB)",
        ylabel=("KL for each token" if measure == "kl" else "output error") + " on unseen input" * unseen,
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
