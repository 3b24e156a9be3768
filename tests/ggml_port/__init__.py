"""Four encoders as ggml graphs in C++, which share no code with the product, and the verdict on them.

    with Cache() as store:
        bench = Bench("qwen3-asr", "q4_0", store)
        bench.judged()                    # the honest port's report
        bench.judged(fault="tanh-gelu")   # a known fault, made at PLACE_OF["tanh-gelu"]
        bench.gated(fault="tanh-gelu")    # the gate's report, on goldens frozen with the honest port
        bench.judged(edit=7)              # one node edited at random, as bench.program.truth(7) says

`rounding=False` takes the port's own f16 out of the graph, and `stop_at=TAP` ends the graph there.
`input_of=FAULT` gives the honest port the input that a fault gets. The front end is that of the NumPy port.
"""

import contextlib
import json
import sys
import tempfile
from pathlib import Path

from .faults import EXCLUDED, PLACE_OF
from .program import ARCHITECTURES, EDITED, Edit, Program, arch_of_edit, audio_for, built

__all__ = [
    "ARCHITECTURES",
    "EDITED",
    "EXCLUDED",
    "PLACE_OF",
    "TYPES",
    "Bench",
    "Edit",
    "Program",
    "arch_of_edit",
    "audio_for",
    "built",
]

TYPES = ("f32", "f16", "q8_0", "q4_0")
TOKENS = "tokens:40"


class Bench:
    """What `parity.run` does with `--capture`, but the reference is loaded once."""

    def __init__(self, arch, type, store, folder=None):
        from parity.settings.job import Job

        self.job = job = Job.of({"arch": arch, "model": "seeded", "type": type})
        self.reference = job.reference()
        self.file = job.prepare_file(self.reference, store)
        self.program = Program(self.file.path, lambda fault: self.clip(fault).source, folder)
        self._goldens = tempfile.TemporaryDirectory(prefix="ggml-port-")

    def clip(self, fault=None):
        inputs = self.reference.inputs
        return inputs.clips([audio_for(fault)])[0] if inputs.flag.name == "audio" else inputs.signal(TOKENS)

    def settings(self, fault=None, edit=None, **how):
        """The flags of a run, for `parity.run` too."""
        clip = self.clip(how.get("input_of") or fault)
        return {**self.job.settings, **clip.settings, "capture": self.program.template(fault, edit, **how)}

    def gated(self, fault=None, edit=None, input_of=None, cause_budget=None, **how):
        import soundfile

        import parity
        from parity.cli import main

        clip, folder = self.clip(input_of or fault), Path(self._goldens.name)
        toml, case = folder / f"{clip.digest}.toml", {"name": "port", **self.job.settings}
        del case["type"]
        if self.reference.inputs.flag.name == "audio":
            soundfile.write(toml.with_suffix(".wav"), clip.source, 16_000, "FLOAT")
            case["audio"] = [toml.with_suffix(".wav").name]
        else:
            case["signal"] = [TOKENS]

        def write(template):
            keys = case | {"file": str(self.file.path), "capture": template}
            toml.write_text(
                "\n".join(["[[case]]", *(f"{key} = {json.dumps(each)}" for key, each in keys.items())])
            )

        if not toml.exists():
            write(self.program.template(input_of=input_of or fault))
            with contextlib.redirect_stdout(sys.stderr):
                assert main(["freeze", str(toml)]) == 0
        write(self.program.template(fault, edit, input_of, **how))
        return parity.gate(toml)

    def judged(self, fault=None, edit=None, **flags):
        from parity.api import Report
        from parity.runs.run import run
        from parity.settings.job import Job

        how = {name: flags.pop(name) for name in ("rounding", "stop_at", "input_of") if name in flags}
        return Report(run(Job.of(self.settings(fault, edit, **how) | flags), self.reference))
