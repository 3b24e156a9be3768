"""The NumPy port, with no mistake in it, passes: whatever it rounds, and however it sums."""

import ast
from pathlib import Path

import numpy as np
import port
import pytest
from command_line import ARCHITECTURES

import parity
from parity.inputs import signals


@pytest.fixture(scope="module")
def judged(gguf_of, speech):
    def judge(arch, type="f32", precision=None, options=None, **how):
        path, options = gguf_of(arch, type), options or {}
        if arch == "qwen3-embedding":
            rows = len(port.model.Model(path).weight("token_embd.weight"))
            source, given = signals.make("tokens:40", lambda: rows), {"signal": "tokens:40"}
        else:
            source = np.array(speech[: 150_000 if options.get("attention") else 37_000])
            given = {"audio": source}
        taps = port.Port(path).taps(source, **how, **options)
        flags = {"file": path, "precision": precision, "details": False, "cause_budget": 0}
        return parity.run(arch=arch, model="seeded", dump=taps, **flags, **given, **options)

    return judge


def test_the_port_imports_nothing_of_the_product():
    nodes = [
        n for path in Path(port.__file__).parent.rglob("*.py") for n in ast.walk(ast.parse(path.read_text()))
    ]
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    assert {name.split(".")[0] for name in names} == {
        "dataclasses",
        "functools",
        "gguf",
        "math",
        "numpy",
        "re",
        "scipy",
    }


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_it_passes_with_every_tap(judged, arch):
    report = judged(arch)
    assert {row["status"] for row in report.to_dict()["cases"][0]["tensors"]} == {"pass"}, str(report)
    assert report


@pytest.mark.parametrize("arch", ["qwen3-asr", "sensevoice", "qwen3-embedding"])
def test_it_passes_with_every_variation(judged, arch):
    assert judged(arch, variations=port.VARIATIONS)


@pytest.mark.parametrize(
    ("arch", "options"),
    [("qwen3-asr", {"attention": "windowed"}), ("sensevoice", {"language": "ko", "itn": True})],
)
def test_it_passes_with_options(judged, arch, options):
    assert judged(arch, options=options)


@pytest.mark.thinned("q8")
@pytest.mark.parametrize(
    ("rounding", "type"), [("f16", "f16"), ("bf16", "bf16"), ("q8", "q8_0"), ("int8", "f32")]
)
def test_a_rounding_passes_at_its_precision_and_not_at_f32(judged, rounding, type):
    assert judged("qwen3-asr", type, rounding, rounding=rounding, stored=True)
    assert not judged("qwen3-asr", type, rounding=rounding)


def test_a_skipped_block_fails(judged):
    assert judged("sensevoice", skip="tp_encoders_1_out").first_bad == "tp_encoders_1_out"
