"""How many of the selftest's planted faults goldens alone catch, at f32: gate_faults.py [ARCH]..."""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

from dumps import Dump
from parity.cache import Cache
from parity.gates import golden
from parity.gates.against_golden import AgainstGolden
from parity.gates.config import Entry
from parity.gates.freeze import freeze
from parity.match.outputs import Matched
from parity.settings.job import Job
from parity.studies.selftest.planting import Selftest
from parity.verdict.align import TapNames
from parity.verdict.judge import Untapped

SPEECH_ENCODERS = ["whisper", "qwen3-asr", "sensevoice", "funasr-nano"]


def measure(job: Job, layers: int) -> None:
    with Cache() as store, tempfile.TemporaryDirectory() as folder:
        reference = job.reference()
        job = job.or_signal(reference.inputs.typical)
        selftest = Selftest(reference, job.prepare_file(reference, store), job.clips(reference)[0])
        entry = Entry(Path(folder, "parity.toml"), "case", job, None)
        freeze([entry])
        (window,) = golden.read(entry.golden).inputs[0].windows
        against = AgainstGolden({selftest.clip.digest: (job.architecture.taps, window)}, selftest.precision)
        total, located, missed = 0, 0, defaultdict(list)
        for planted in selftest.planted(layers):
            case = against.judge(
                selftest.clip, Matched(Dump(planted.taps)), TapNames(complete=True), Untapped()
            )
            total += 1
            if case.first_bad:
                located += case.first_bad.name == planted.layer
            else:
                share = max(row.share or 0 for row in case.rows)
                replay = "catches" if selftest.replay(planted.taps).failed else "misses"
                missed[planted.hypothesis.fault.name].append(
                    f"{planted.layer} ({share:.2f}x its limit; replay {replay} it)"
                )
    caught = total - sum(map(len, missed.values()))
    print(
        f"{job['arch']}, {job['model']}: {caught} of {total} caught ({caught / total:.1%}), {located} at their tap"
    )
    for fault, places in missed.items():
        print(f"  missed: {fault} in {', '.join(places)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("arch", nargs="*", default=SPEECH_ENCODERS)
    parser.add_argument("--model", default="seeded")
    parser.add_argument("--layers", type=int, default=3, help="how many layers each fault is planted in")
    arguments = parser.parse_args()
    for arch in arguments.arch:
        measure(Job.of({"arch": arch, "model": arguments.model}), arguments.layers)
