"""Size against error, as SVG."""

import math

from parity.reports.markup import Markup, tag
from parity.transcripts.decision import Decision

_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _PAD = 900, 260, 56, 40, 18


def _ticks(low: float, high: float) -> list[float]:
    """Round numbers that span both."""
    rough = (high - low) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    step = next(power * each for each in (1, 2, 5, 10) if power * each >= rough)
    return [step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def _shape(name: str, *children: str, **attributes: float | str) -> Markup:
    spelled = {key: each if isinstance(each, str) else f"{each:.1f}" for key, each in attributes.items()}
    return tag(name, *children, **spelled)


def chart(decision: Decision) -> Markup:
    losses, margin = decision.losses, 100 * decision.margin
    sizes = [(each.file.size or 0) / 1e6 for each in losses]
    across = _ticks(0, 1.15 * max(sizes))
    up = _ticks(
        min(0, *(100 * each.low for each in losses)), max(margin, *(100 * each.high for each in losses))
    )
    right, floor = _WIDTH - _PAD, _HEIGHT - _BOTTOM

    def x(megabytes: float) -> float:
        return _LEFT + megabytes / across[-1] * (right - _LEFT)

    def y(points: float) -> float:
        return floor - (points - up[0]) / (up[-1] - up[0]) * (floor - _PAD)

    parts = [
        _shape("rect", x=_LEFT, y=y(margin), width=right - _LEFT, height=floor - y(margin), class_="allowed")
    ]
    for tick in up:
        parts.append(_shape("line", x1=_LEFT, x2=right, y1=y(tick), y2=y(tick), class_="grid"))
        parts.append(_shape("text", f"{tick:g}", x=_LEFT - 8, y=y(tick) + 4, text_anchor="end"))
    parts += [_shape("text", f"{tick:g}", x=x(tick), y=floor + 16, text_anchor="middle") for tick in across]
    parts.append(_shape("text", "size in MB", x=(_LEFT + right) / 2, y=_HEIGHT - 4, text_anchor="middle"))
    parts.append(_shape("text", "points of WER from upstream", x=_LEFT, y=8))
    taken: list[tuple[float, float]] = []
    for loss, size in zip(losses, sizes, strict=True):
        at, height = x(size), y(100 * loss.value)
        parts.append(
            _shape("line", x1=at, x2=at, y1=y(100 * loss.low), y2=y(100 * loss.high), class_="error")
        )
        kind = "ship" if loss is decision.ship else "dot" if loss in decision.usable else "broken"
        parts.append(_shape("circle", tag("title", loss.file.name), cx=at, cy=height, r=5, class_=kind))
        label, line = loss.file.name[-24:], height - 8
        while any(at < end and abs(line - other) < 12 for end, other in taken):
            line -= 12
        taken.append((at + 7 * len(label), line))
        parts.append(_shape("text", label, x=at + 8, y=line))
    caption = f"Each bar is a 95% interval. The band is within {margin:.1f} points of upstream."
    picture = tag(
        "svg", *parts, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label="size against error"
    )
    return tag("figure", picture, tag("figcaption", caption))
