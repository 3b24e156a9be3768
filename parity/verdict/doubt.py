"""A check that could not have seen a skipped block is no pass."""

from dumps import Dump
from parity.verdict.align import some
from parity.verdict.result import Case


def excuse_for(dump: Dump) -> str | None:
    """What passed under an earlier release keeps passing."""
    return "its dump is of version 1" if dump.manifest.get("version") == 1 else None


def settle(case: Case, replayed: bool, excuse: str | None = None) -> None:
    """Make a case that has not failed inconclusive, if it proves too little.

    With an `excuse`, which says why it is let through, it gets a warning in place of that.
    """
    if case.first_bad:
        return
    for row in case.rows if excuse else ():
        if row.status == "inconclusive" and row.error and row.limit and row.error.tensor <= row.limit.tensor:
            row.status = "pass"
    noisy = [row.name for row in case.rows if row.status == "inconclusive"]
    blind = sorted(
        (row for row in case.rows if row.sees is not None and row.sees >= 1), key=lambda row: -(row.sees or 0)
    )
    remedies = ["dump more taps"] * any(row.status == "skipped" for row in case.rows)
    remedies += ["use a finer --precision", *["replay it with parity run"] * (not replayed)]
    remedy = ", or ".join(remedies).capitalize()
    if noisy:
        case.doubt = (
            f"at {some(noisy)}, even honest runs land too far from the truth to tell a fault. {remedy}."
        )
    elif blind:
        doubt = f"this check could not have seen a skipped block, such as that of {blind[0].name}. {remedy}."
        if excuse:
            case.notes.append(f"warning: {doubt} It passes only because {excuse}.")
        else:
            case.doubt = doubt
