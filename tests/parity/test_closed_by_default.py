"""Whatever is damaged by more than an honest run says it would catch, no way in gives a pass."""

import functools
import shutil
from dataclasses import replace

import numpy as np
import pytest
from command_line import edited, reported, with_setting
from command_line import parity as command
from hypothesis import given, settings
from hypothesis import strategies as st

import dumps
import parity
from convert.formats.gguf_reader import GgufFile
from parity.engines.ggml import Native
from parity.verdict.account import CLAIMS, Account
from parity.verdict.result import Case, Row

ARCH, SIGNAL = "qwen3-embedding", "tokens:24"
MODEL = ("--arch", ARCH, "--model", "seeded", "--signal", SIGNAL)
TYPES = {"f32": "f32", "f16": "f16", "q8": "q8_0"}
TAPS = ["embed_out", *(f"block_{n}_out" for n in range(4)), "hidden_states"]
SHAPES = ("scale", "noise", "one frame", "one channel", "one value")


def damaged(value, shape, size, seed):
    """With a relative L2 error of `size`."""
    random, error = np.random.default_rng(seed), np.zeros(value.shape)
    frame, channel = (random.integers(each) for each in value.shape)
    where = {"one frame": frame, "one channel": np.s_[:, channel], "one value": (frame, channel)}.get(
        shape, ...
    )
    error[where] = (value * random.choice([-1, 1]) if shape == "scale" else random.normal(size=value.shape))[
        where
    ]
    return np.float32(value + error * size * np.linalg.norm(value) / np.linalg.norm(error))


def result_of(judging):
    try:
        return judging().to_dict()
    except parity.ParityError as error:
        return error.report.to_dict()


@pytest.fixture(scope="module")
def project(tmp_path_factory, gguf_of):
    """For a precision: a folder with a model file, an honest dump, the reference's, and a frozen gate of both."""

    @functools.cache
    def made(precision):
        folder = tmp_path_factory.mktemp(precision)
        file = shutil.copy(gguf_of(ARCH, TYPES[precision]), folder / "model.gguf")
        for engine in ("native", "reference"):
            flags = ("--file", file, "--precision", precision, "--engine", engine, "--out", folder / engine)
            assert command("dump", *MODEL, *flags).status == 0
        (folder / "parity.toml").write_text(
            f'[defaults]\nfile = "model.gguf"\nsignal = "{SIGNAL}"\n[[case]]\nname = "file"\n'
            f'[[case]]\nname = "dump"\ndump = "port.npz"\nprecision = "{precision}"\n'
        )
        assert command("freeze", folder).status == 0
        return folder

    return made


def dump_judged(way, folder, precision, taps):
    np.savez(port := folder / "port.npz", **taps)
    flags = {
        "file": folder / "model.gguf",
        "signal": SIGNAL,
        "precision": precision,
        "cause_budget": 0,
        "deep": False,
    }
    if way == "run":
        return reported(
            "run",
            *MODEL,
            "--file",
            flags["file"],
            "--precision",
            precision,
            "--dump",
            port,
            "--cause-budget=0",
        ).report
    if way == "api":
        return result_of(lambda: parity.run(dump=taps, details=False, **flags))
    if way == "compare":
        return reported("compare", folder / "reference", port, "--precision", precision).report
    return reported("gate", folder, "--case", "dump").report


@pytest.mark.thinned("compare", "gate")
@pytest.mark.parametrize("way", ["run", "api", "compare", "gate"])
@settings(max_examples=20)
@given(
    precision=st.sampled_from(list(TYPES)),
    tap=st.sampled_from(TAPS),
    alone=st.booleans(),
    shape=st.sampled_from(SHAPES),
    over=st.floats(1.02, 30),
    seed=st.integers(0, 99),
)
def test_a_damaged_tap(project, way, precision, tap, alone, shape, over, seed):
    folder = project(precision)
    taps = dumps.load(folder / "native").tensors
    taps = {name: taps[name] for name in ({tap, TAPS[-1]} if alone else TAPS)}
    honest = dump_judged(way, folder, precision, taps)
    assert honest["verdict"] == "pass"
    wrong = damaged(taps[tap], shape, over * honest["smallest_fault"]["tap"], seed)
    assert dump_judged(way, folder, precision, taps | {tap: wrong})["verdict"] != "pass"


class Fusing(Native):
    """It promises no equal bits, as a GPU does not."""

    damage = staticmethod(lambda value: value)

    def open(self):
        return replace(super().open(), exact=False)

    def run(self, sources, *, tapped=True):
        found = super().run(sources, tapped=tapped)
        return found if tapped else [dumps.Dump({TAPS[-1]: self.damage(found[0].tensors[TAPS[-1]])})]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["api", "gate"])
@settings(max_examples=4)
@given(precision=st.sampled_from(list(TYPES)), shape=st.sampled_from(SHAPES), over=st.floats(1.02, 3))
def test_a_damaged_untapped_output(project, way, precision, shape, over):
    def judged(damage):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Fusing, "damage", staticmethod(damage))
            patch.setattr("parity.engines.registry.ENGINES", [Fusing, *parity.engines.registry.ENGINES[1:]])
            if way == "gate":
                return result_of(lambda: parity.gate(folder, case="file"))
            return result_of(
                lambda: parity.run(file=folder / "model.gguf", signal=SIGNAL, deep=False, cause_budget=0)
            )

    folder = project(precision)
    honest = judged(lambda value: value)
    assert (honest["verdict"], honest["cases"][0]["tensors"][-1]["name"]) == (
        "pass",
        "hidden_states (untapped)",
    )
    size = over * honest["smallest_fault"]["tap"]
    found = judged(lambda value: damaged(value, shape, size, 0))
    if found["verdict"] == "pass":  # a graph's output that had the same bits needed no limit, and now has one
        assert honest["cases"][0]["tensors"][-1]["limit"] == 0 < size <= found["smallest_fault"]["tap"]
        found = judged(lambda value: damaged(value, shape, over * found["smallest_fault"]["tap"], 0))
    assert found["verdict"] != "pass"


def file_judged(way, folder):
    if way == "api":
        return result_of(lambda: parity.run(file=folder / "model.gguf", signal=SIGNAL, cause_budget=0))[
            "verdict"
        ]
    words = (
        ("gate", folder, "--case", "file")
        if way == "gate"
        else ("run", *MODEL, "--file", folder / "model.gguf", "--cause-budget=0")
    )
    return ["pass", "fail", "inconclusive"][command(*words).status]


@pytest.mark.thinned("gate")
@pytest.mark.parametrize("way", ["run", "api", "gate"])
@settings(max_examples=10)
@given(data=st.data(), size=st.floats(1e-5, 1))
def test_a_damaged_weight_or_setting(project, tmp_path_factory, way, data, size):
    """Also one that the input never reads."""
    good, folder = (
        project("f32") / "model.gguf",
        shutil.copytree(project("f32"), tmp_path_factory.mktemp("bad") / "copy"),
    )
    file = GgufFile(good)
    numbers = [
        key for key, kind in file.value_types.items() if key.startswith("qwen3.") and kind.endswith("32")
    ]
    name = data.draw(st.sampled_from(numbers) | st.sampled_from(list(file.tensors)))
    if name in numbers:
        value = file.metadata[name]
        with_setting(
            good, folder / "model.gguf", name, value * (1 + size) if isinstance(value, float) else value + 1
        )
    else:
        at = np.arange(file.values(name).size).reshape(file.tensors[name].shape)
        at = at == data.draw(st.integers(0, at.size - 1))
        edited(good, folder / "model.gguf", name, lambda values: values + at * size)
    try:
        assert file_judged(way, folder) != "pass"
    except AttributeError:  # no report: the engine refuses the file
        assert way == "api" and name in numbers


@pytest.mark.parametrize("forgotten", CLAIMS)
def test_a_case_with_a_claim_that_nothing_showed_is_inconclusive(forgotten):
    case = Case("", [Row("output", "pass")], account=Account(dict.fromkeys(CLAIMS, "shown")))
    assert case.passed
    del case.account.shown[forgotten]
    assert (case.verdict, case.doubt) == ("inconclusive", f"nothing shows that {CLAIMS[forgotten]}.")
