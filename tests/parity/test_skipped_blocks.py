"""A check that could not have seen a skipped block is no pass."""

import json

import numpy as np
import pytest
import safetensors.numpy
from command_line import ARCHITECTURES, parity, reported
from deep_models import deepened
from junitparser import JUnitXml
from port import Port

import convert
import dumps
import parity as api
from parity.inputs import signals
from parity.verdict.precision import PRECISIONS

pytestmark = pytest.mark.slow  # tests/traced/test_judge.py has the quick cases
TYPES = {"f32": "f32", "f16": "f16", "bf16": "bf16", "q8": "q8_0", "int8": "f32"}


class Bench:
    """One model at one precision, with a reference dump and a golden made for it."""

    def __init__(self, arch, precision, folder):
        self.folder, self.precision = folder, precision
        model, file = deepened(arch, folder / "model"), folder / "model.gguf"
        convert.convert(arch, model, file, type=TYPES[precision])
        text = arch == "qwen3-embedding"
        signal = "tokens:24" if text else "speech:24000"
        self.source = signals.make(
            signal,
            (lambda: convert.open_source(arch, model).shape("embed_tokens.weight")[0]) if text else None,
        )
        settings = {"arch": arch, "model": model, "file": file, "signal": signal, "precision": precision}
        self.flags, self.port = [f"--{key}={value}" for key, value in settings.items()], Port(file)
        lines = [
            f'{key} = "{value}"' for key, value in (settings | {"name": "a", "dump": "taps.npz"}).items()
        ]
        (folder / "parity.toml").write_text("\n".join(["[[case]]", *lines]))
        assert parity("dump", *self.flags, "--engine", "reference", "--out", folder / "reference").status == 0
        assert parity("freeze", folder).status == 0

    def taps(self, skip=None):
        return self.port.taps(self.source, rounding=self.precision, stored=True, skip=skip)

    def judged(self, taps):
        np.savez(path := self.folder / "taps.npz", **taps)
        return [
            reported("run", *self.flags, "--dump", path, "--cause-budget", 0, "--no-details"),
            reported("compare", self.folder / "reference", path, "--precision", self.precision),
            reported("gate", self.folder),
        ]


def output_alone(taps):
    return dict([list(taps.items())[-1]])


def never_green(bench):
    assert [outcome.status for outcome in bench.judged(bench.taps())] == [0, 0, 0]
    blocks = bench.port.blocks
    for block in (blocks[0], blocks[len(blocks) // 2], blocks[-1]):
        taps = bench.taps(block)
        assert [(each.status, each.case["first_bad"]) for each in bench.judged(taps)] == [(1, block)] * 3
        assert all(
            each.report["verdict"] != "pass" and each.status for each in bench.judged(output_alone(taps))
        )


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench("sensevoice", "q8", tmp_path_factory.mktemp("deep"))


def test_a_skipped_block_of_a_deep_model_is_never_green_at_q8(bench):
    never_green(bench)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_skipped_block_is_never_green_in_any_model_at_any_precision(arch, precision, tmp_path):
    never_green(Bench(arch, precision, tmp_path))


def test_a_pass_says_the_smallest_fault_that_it_would_have_caught_and_does_catch_it(bench):
    taps = bench.taps()
    for index, outcome in enumerate(bench.judged(taps)):
        share = outcome.report["smallest_fault"]["block_work"]
        assert "of any block's own work" in outcome.out and 0 < share < 1
        faulty = taps["encoders_8_out"] + (1 - 1.01 * share) * (
            taps["encoders_9_out"] - taps["encoders_8_out"]
        )
        assert bench.judged(taps | {"encoders_9_out": faulty})[index].case["first_bad"] == "encoders_9_out"


def test_an_honest_output_that_could_hide_a_skipped_block_is_inconclusive_with_the_remedy(bench):
    for outcome in bench.judged(output_alone(bench.taps())):
        assert (outcome.status, outcome.report["verdict"], outcome.report["version"]) == (
            2,
            "inconclusive",
            2,
        )
        assert outcome.out.splitlines()[-1].startswith("INCONCLUSIVE") and "Dump more taps" in outcome.out
    with pytest.raises(api.ParityError, match="skipped block") as raised:
        api.gate(bench.folder, junit=bench.folder / "report.xml")
    assert not raised.value.report.passed
    assert JUnitXml.fromfile(str(bench.folder / "report.xml")).errors == 1


def test_version_1_dumps_and_a_given_limit_get_no_excuse(bench):
    def of_version_1(dump, path):
        kept = {key: value for key, value in dump.manifest.items() if key not in ("work_floors", "skips")}
        manifest = json.dumps(kept | {"version": 1, "order": list(dump.tensors)})
        safetensors.numpy.save_file(dump.tensors, path, {"ggml_parity": manifest})
        return path

    output = of_version_1(dumps.Dump(output_alone(bench.taps())), bench.folder / "old")
    reference = of_version_1(dumps.load(bench.folder / "reference"), bench.folder / "old reference")
    for words in (
        ("run", *bench.flags, "--dump", output, "--no-details"),
        ("compare", reference, output, "--precision", "q8"),
        ("compare", bench.folder / "reference", output, "--limit", 0.2),
    ):
        outcome = parity(*words)
        assert (
            outcome.status == 2
            and "INCONCLUSIVE: this check could not have seen a skipped block" in outcome.out
        )
