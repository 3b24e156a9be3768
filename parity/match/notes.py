"""What a report says of the matches."""

import numpy as np

from parity.capture.candidates import row_count
from parity.match.matching import Match, Matcher
from parity.verdict.align import some


def source_of(match: Match) -> str:
    view = match.view
    ways = ["transposed"] if view.transposed else []
    ways += [f"{row_count(view.shape) + view.extra} rows"] if view.extra else []
    return ", ".join([view.candidate.name, *ways])


def sources_of(matcher: Matcher) -> dict[str, str]:
    """Each tap that was sought, and the tensor that it was found in."""
    sought = (tap for tap in matcher.taps if tap not in matcher.named)
    return {tap: source_of(matcher.found[tap]) if tap in matcher.found else "nothing" for tap in sought}


def matching_notes(matcher: Matcher) -> list[str]:
    notes = [
        f"{tap} is in doubt between {' and '.join(source_of(each) for each in rivals[:3])}, so it has no match"
        for tap, rivals in matcher.doubts.items()
        if tap not in matcher.found
    ]
    missing = [tap for tap in matcher.taps if tap not in matcher.found and tap not in matcher.named]
    if on_the_way := [tap for tap in missing if tap != matcher.output]:
        notes.append(f"missing, as no tensor matches, and judged with the next tap found: {some(on_the_way)}")
    if matcher.output in missing:
        notes.append(f"no tensor matches the output, {matcher.output}")
        broken = (each for each in matcher.candidates if not np.isfinite(each.value).all())
        if first := next(broken, None):
            notes.append(f"the first tensor with NaN or Inf is {first.name}")
    return notes
