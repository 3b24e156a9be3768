import pytest
from command_line import reported, seeded

import parity
from convert.formats import registry
from dumps.architectures import ARCHITECTURES
from parity.cache import Cache
from parity.engines.ggml import Native
from parity.runs.against_replay import AgainstReplay
from parity.runs.invariance import invariance_cases
from parity.runs.run import Session, task_of
from parity.studies.selftest.planting import Selftest
from parity.subjects.reference import Reference
from parity.verdict import blocks, limits
from parity.verdict.precision import Precision


@pytest.mark.thinned("1-qwen3-embedding")
@pytest.mark.parametrize("arch", ["whisper", "qwen3-asr", "sensevoice", "funasr-nano", "qwen3-embedding"])
@pytest.mark.parametrize("layers", [1, 3])
def test_selftest_catches_locates_and_names_the_faults(arch, layers):
    short = ["--signal", "speech:38100"] * (layers == 1 and arch != "qwen3-embedding")
    outcome = reported("selftest", "--arch", arch, "--model", "seeded", "--layers", layers, *short)
    counts = outcome.report["counts"]
    assert outcome.status == 0, outcome.out
    assert counts["faults"] == counts["caught"] == counts["located"] >= 30
    assert counts["named"] >= 0.9 * counts["faults"] and counts["wrong_causes"] == 0
    assert counts["cosine"] < counts["faults"]
    if arch == "qwen3-embedding":
        named = {planting["fault"] for planting in outcome.report["plantings"] if planting["right_cause"]}
        assert named >= {"RoPE base", "causal mask", "f16 norm"}


@pytest.mark.slow
def test_selftest_says_what_a_coarse_precision_cannot_see():
    outcome = reported(
        "selftest",
        "--arch",
        "qwen3-asr",
        "--model",
        "seeded",
        "--type",
        "bf16",
        "--layers",
        1,
        "--signal",
        "speech:22100",
    )
    assert outcome.status == 0, outcome.out
    assert "tanh GELU" in outcome.report["unseen"] and "q and k swapped" not in outcome.report["unseen"]
    assert "precision bf16 cannot see: " in outcome.out


@pytest.mark.slow
def test_selftest_fails_when_the_limits_are_loose(monkeypatch):
    for name in ("TENSOR_FACTOR", "SLICE_FACTOR"):
        monkeypatch.setattr(limits, name, 1e5)
    monkeypatch.setattr(blocks, "TENSOR_FACTOR", 1e5)
    outcome = reported("selftest", "--arch", "qwen3-embedding", "--model", "seeded", "--layers", 1)
    assert outcome.status == 1 and "caught in no layer" in outcome.out


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["whisper", "qwen3-asr", "sensevoice", "funasr-nano", "qwen3-embedding"])
def test_our_engine_passes_the_sweep(arch):
    outcome = seeded(arch, "--sweep")
    names = " ".join(case["name"] for case in outcome.report["cases"])
    assert outcome.status == 0, outcome.out
    inputs = (
        ["tokens:1 ", "tokens:2048"]
        if arch == "qwen3-embedding"
        else ["silence", "clipping", "quiet", "dc-offset", "noise"]
    )
    assert all(words in names for words in (*inputs, "previous call", "batch", "thread count"))


@pytest.mark.thinned("previous")
@pytest.mark.parametrize("factor", ["the thread count", "the batch's other members", "the previous call"])
def test_the_sweep_names_what_a_result_depends_on(factor):
    class Unsteady(Native):
        longest = 0

        def open(self):
            self.longest = 0
            return super().open()

        def run(self, sources, *, tapped=True):
            found = super().run(sources, tapped=tapped)
            in_play = {
                "the thread count": self.settings["threads"] == 1,
                "the batch's other members": len(sources) > 1,
                "the previous call": len(sources) == 1 and len(sources[0]) < self.longest,
            }
            self.longest = max(self.longest, len(sources[0]))
            found[-1].tensors["hidden_states"][0] *= 1.01 if in_play[factor] else 1
            return found

    reference = Reference(ARCHITECTURES["qwen3-embedding"], "seeded")
    with Cache() as store:
        file = reference.convert(registry.named("llama-cpp"), "f32", store)
        with Unsteady(threads=2).started(task_of(reference, file)) as engine:
            session = Session(engine, AgainstReplay(reference, file, Precision(), store))
            cases = list(invariance_cases(session, *map(reference.inputs.signal, reference.inputs.pair)))
    assert [problem.message for case in cases for problem in case.problems] == [
        f"the result depends on {factor}"
    ]


def test_the_selftest_judges_at_the_limits_of_a_run_at_the_same_precision():
    reference = Reference(ARCHITECTURES["qwen3-embedding"], "seeded")
    with Cache() as store:
        file = reference.convert(registry.named("llama-cpp"), "f32", store)
        test = Selftest(reference, file, reference.inputs.signal("tokens:9"), "bf16")
        limits = [row.limit.tensor for row in test.replay(test.honest).rows]
    report = parity.run(
        arch="qwen3-embedding", model="seeded", signal="tokens:9", dump=test.honest, precision="bf16"
    )
    assert [row["limit"] for row in report.to_dict()["cases"][0]["tensors"]] == limits


def test_a_variant_that_loses_a_tap_is_not_identical():
    class Forgetful(Native):
        def run(self, sources, *, tapped=True):
            found = super().run(sources, tapped=tapped)
            if len(sources) > 1:
                del found[-1].tensors["block_1_out"]
            return found

    report = parity.run(
        arch="qwen3-embedding", model="seeded", signal=["tokens:3", "tokens:4"], engine=Forgetful()
    )
    assert (report.first_bad, report.to_dict()["cases"][-1]["verdict"]) == ("block_1_out", "fail")
