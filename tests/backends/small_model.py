"""program.c, built against the pinned ggml, and the faults that faulty_kernels.c plants in that ggml."""

import shlex
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
HEADER = HERE.parents[1] / "native/include"
SITE = next(Path(each) for each in sys.path if Path(each, "include/ggml.h").exists())
STRICT = ["-g", "-Wall", "-Wextra", "-Werror", f"-I{HEADER}"]
TYPES = ("f16", "q4_0")

# A fault, the name of the node that has it, and the kind of the finding.
FAULTS = [
    ("lost-tail", "qkv", "wrong"),
    ("lost-tail", "bias", "wrong"),
    ("lost-last-row", "out", "wrong"),
    ("last-block-of-sum-lost", "up", "wrong"),
    ("last-keys-lost", "flash", "wrong"),
    ("one-wrong-row", "gate", "wrong"),
    ("stride-of-first-source", "turn", "wrong"),
    ("stride-of-first-source", "rope", "wrong"),
    ("stride-of-second-source", "scores", "wrong"),
    ("view-offset-ignored", "store", "wrong"),
    ("one-key-head-for-all", "mix", "wrong"),
    ("wrong-block-scale", "gate", "wrong"),
    ("wrong-block-scale", "lookup", "wrong"),
    ("nibbles-swapped", "out", "wrong"),
    ("gain", "norm", "wrong"),
    ("variance-of-a-sample", "norm", "wrong"),
    ("epsilon-dropped", "rms", "wrong"),
    ("scale-dropped", "flash", "wrong"),
    ("mask-ignored", "softmax", "wrong"),
    ("mask-row-repeated", "flash", "wrong"),
    ("rope-pairs", "rope", "wrong"),
    ("gate-swapped", "glu", "wrong"),
    ("padding-lost", "im2col", "wrong"),
    ("row-index-off", "lookup", "wrong"),
    ("cast-truncates", "store", "wrong"),
    ("nan-when-large", "gelu", "wrong"),
    ("f16-overflow", "loud", "wrong"),
    ("race", "up", "varies"),
    ("lost-tail", "gained", "fused"),
    ("gain", "gained", "fused"),
    ("stale-when-queued", "mix", "fused"),
]


class SmallModel:
    def __init__(self, folder):
        self.folder = folder
        ggml = [
            f"-I{SITE}/include",
            f"-L{SITE}/lib",
            "-lggml-base",
            "-lggml-cpu",
            f"-Wl,-rpath,{SITE}/lib",
            "-lm",
        ]
        self.build = ["gcc", *STRICT, HERE / "program.c", *ggml]
        subprocess.run([*self.build, "-o", folder / "program"], check=True)
        library = ["-shared", "-fPIC", "-D_GNU_SOURCE", HERE / "faulty_kernels.c", "-o", folder / "faulty.so"]
        subprocess.run(["gcc", *STRICT, *library, *ggml], check=True)
        for type in TYPES:
            subprocess.run(shlex.split(self.command(type)), check=True)

    def weights(self, type):
        return self.folder / f"{type}.bin"

    def command(self, type="f16", *more):
        return shlex.join(map(str, [self.folder / "program", self.weights(type), type, *more]))

    def faulty(self, fault, node, type="f16", command=None):
        """The command, on a ggml with this fault."""
        script = f'LD_PRELOAD="$LD_PRELOAD {self.folder}/faulty.so" FAULT={fault} FAULT_AT={node} exec "$@"'
        return f"sh -c {shlex.quote(script)} sh {command or self.command(type)}"
