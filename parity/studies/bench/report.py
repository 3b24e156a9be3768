"""A benchmark as text and as JSON."""

import statistics
from dataclasses import asdict

from parity.reports import json
from parity.reports.format import heading, number, table, times
from parity.studies.bench.timing import LIKE, Benchmark

VERSION = 2


def _speed(result: Benchmark) -> tuple[float, float | None]:
    """Our GFLOP/s, and its share of the measured peak."""
    gflops = result.flops / result.timings[0].best / 1e9
    return gflops, gflops / result.fma_peak if result.fma_peak else None


def as_text(result: Benchmark, profile: bool) -> str:
    ours = result.timings[0].best
    rows = [
        (
            f"{timing.name} {timing.version}",
            timing.setting,
            f"{timing.best * 1e3:.1f}",
            f"{statistics.median(timing.seconds) * 1e3:.1f}",
            times(ours / timing.best),
            "-" if timing.peak_bytes is None else f"{timing.peak_bytes / 1e6:.0f}",
            number(timing.error),
        )
        for timing in result.timings
    ]
    gflops, share = _speed(result)
    peak = (
        f", {share:.0%} of the measured peak of {result.fma_peak:.0f} for our products' instruction"
        if share
        else ""
    )
    lines = [
        *heading(result.facts, result.notes),
        "",
        *table(
            [("runtime", "setting", "best ms", "median ms", "ours / theirs", "peak MB", "error"), *rows],
            "<<>>>>>",
        ),
        "",
        f"{result.flops / 1e9:.1f} GFLOP at {gflops:.0f} GFLOP/s{peak}",
    ]
    if rival := result.rival:
        lines.append(
            f"the fastest peer within {LIKE} times our error is {rival.name} at {rival.setting}; "
            f"ours takes {times(ours / rival.best)} its time"
        )
    if profile:
        total = sum(seconds for _, seconds, _ in result.profile)
        parts = [
            (
                name,
                f"{seconds * 1e3:.1f}",
                f"{seconds / total:.1%}",
                f"{flops / seconds / 1e9:.0f}" if flops and seconds else "-",
            )
            for name, seconds, flops in result.profile
        ]
        lines += ["", *table([("operation", "ms", "share", "GFLOP/s"), *parts], "<>>>")]
    return "\n".join(lines) + "\n"


def as_json(result: Benchmark) -> str:
    ours = result.timings[0].best
    gflops, share = _speed(result)
    document = {
        "version": VERSION,
        "facts": result.facts,
        "notes": result.notes,
        "runtimes": [
            asdict(timing) | {"best": timing.best, "ratio": ours / timing.best} for timing in result.timings
        ],
        "flops": result.flops,
        "gflops": gflops,
        "fma_peak_gflops": result.fma_peak,
        "share_of_peak": share,
        "profile": [dict(zip(("operation", "seconds", "flops"), row, strict=True)) for row in result.profile],
    }
    return json.as_json(document)
