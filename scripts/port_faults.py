"""Print the tables of docs/results/faults.md: every known fault, made in the NumPy port, at each precision.

python scripts/port_faults.py [PRECISION ...]
"""

import functools
import sys
import textwrap
from pathlib import Path

import numpy as np

from dumps.reference import Pass
from parity.cache import Cache
from parity.faults.catalogue import CATALOGUE

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from known_faults import PLACE_OF, TYPES, Bench, mistake

COSINE = 0.999
COLUMNS = ("faults", "caught", "located", "named", "wrongly named", "caught by cosine")


def cosine_passes(taps, truth):
    """Another shape, or a NaN, fails this gate too."""

    def close(a, b):
        return a.shape == b.shape and np.sum(a * b) >= COSINE * np.linalg.norm(a) * np.linalg.norm(b) > 0

    return all(close(np.float64(taps[name]), np.float64(truth[name])) for name in truth)


def failed(outcome):
    return outcome.row["name"] is not None


class Study:
    def __init__(self, precision, store):
        self._bench, self._controls = functools.cache(lambda arch: Bench(arch, precision, store)), {}

    def _control(self, bench, clip, deep):
        """The honest port's taps, and the truth. A catch means nothing unless the honest port passes."""
        if (key := (bench, clip.digest, deep)) not in self._controls:
            honest = bench.judged(clip, deep=deep)
            truth = dict(bench.reference.hooked(bench.file).run(Pass(clip.source, bench.reference.options)))
            if not (honest.report and cosine_passes(honest.taps, truth)):
                sys.exit(f"the port fails with no mistake in it:\n{honest.report}")
            self._controls[key] = honest.taps, truth
        return self._controls[key]

    def facts(self, id, deep=False, whole_recording=False):
        arch, tap = PLACE_OF[id]
        bench = self._bench(arch)
        clip = bench.reference.inputs.clips()[0] if whole_recording else bench.clip(id)
        honest, truth = self._control(bench, clip, deep)
        outcome = bench.judged(clip, mistake(id), deep=deep)
        print(bench.precision, id, outcome.row["name"], *outcome.row["cause_ids"], file=sys.stderr)
        return {
            "faults": True,
            "caught": failed(outcome),
            "located": outcome.row["name"] == tap,
            "named": outcome.named == [id],
            "wrongly named": bool(set(outcome.named) - {id}),
            "caught by cosine": not cosine_passes(outcome.taps, truth),
            "unchanged": all(np.array_equal(outcome.taps[name], honest[name]) for name in honest),
            "cause": outcome.named,
        }


def say(title, items):
    line = f"- {title} ({len(items)}): {', '.join(items) or 'none'}."
    print(textwrap.fill(line, 118, subsequent_indent="  ", break_on_hyphens=False))


def details(found):
    def ids(rule):
        return [f"`{id}`" for id, facts in found.items() if rule(facts)]

    say("Missed", ids(lambda facts: not facts["caught"] and not facts["unchanged"]))
    say("Counted as missed, though they change no bit here", ids(lambda facts: facts["unchanged"]))
    say("Missed, and caught by cosine", ids(lambda facts: facts["caught by cosine"] and not facts["caught"]))
    say("Caught at another tap", ids(lambda facts: facts["caught"] and not facts["located"]))
    say("Caught, with no cause", ids(lambda facts: facts["caught"] and not facts["cause"]))
    wrong = {id: facts["cause"] for id, facts in found.items() if facts["wrongly named"]}
    say("Wrongly named", [f"`{id}` as `{'` and `'.join(cause)}`" for id, cause in wrong.items()])


def deeper(study, found):
    sought = [fault.id for fault in CATALOGUE if fault.deep]
    missed = [id for id in sought if not found[id]["caught"]]
    print(
        f"\n### q8 with `--deep`\n\nIt seeks {len(sought)} faults, of which q8 misses {len(missed)} without it.\n"
    )
    for title, whole in (("the same input", False), ("the whole bundled input", True)):
        still = [id for id in missed if not (whole and study.facts(id, False, whole)["caught"])]
        more = {id: study.facts(id, True, whole) for id in still}
        say(f"Caught only with `--deep`, on {title}", [f"`{id}`" for id in still if more[id]["caught"]])
        say("Of those, wrongly named", [f"`{id}`" for id in still if more[id]["wrongly named"]])
        say("Still missed", [f"`{id}`" for id in still if not more[id]["caught"]])


def main(precisions):
    with Cache() as store:
        studies = {precision: Study(precision, store) for precision in precisions}
        results = {
            name: {fault.id: study.facts(fault.id) for fault in CATALOGUE} for name, study in studies.items()
        }
        print(f"| precision | {' | '.join(COLUMNS)} |\n|{' --- |' * (len(COLUMNS) + 1)}")
        for precision, found in results.items():
            counts = (sum(facts[column] for facts in found.values()) for column in COLUMNS)
            print(f"| {precision} | {' | '.join(map(str, counts))} |")
        for precision, found in results.items():
            print(f"\n### {precision}\n")
            details(found)
        if "q8" in results:
            deeper(studies["q8"], results["q8"])


if __name__ == "__main__":
    main(sys.argv[1:] or list(TYPES))
