"""No result of a model goes unjudged in a pass, by any way in."""

import json
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from command_line import parity as command
from torch import nn

import parity

MODEL = """
import torch
from torch import nn

class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.cls, self.boxes = nn.Linear(24, 32), nn.Linear(32, 10), nn.Linear(32, 4)

    def forward(self, x):
        h = self.body(x).tanh()
        logits = self.cls(h)
        return {
            "logits": logits,
            "boxes": self.boxes(h).sigmoid(),
            "ids": logits.argmax(-1) + 2**25,
            "spectrum": torch.fft.rfft(h),
            "links": (h @ h.T).masked_fill(torch.eye(len(h)).bool(), -torch.inf),
        }

def build():
    torch.manual_seed(0)
    return Everything(), torch.randn(40, 24)
"""
DAMAGES = {
    "boxes": lambda value: np.random.default_rng(0).random(value.shape, np.float32),
    "ids": lambda value: value + (np.arange(len(value)) == 7),
    "spectrum": np.conj,
    "links": lambda value: np.where(np.isfinite(value), 0, value),
}


@pytest.fixture(scope="module")
def ways(tmp_path_factory):
    """The honest results, and each way to judge some."""
    folder, scope = tmp_path_factory.mktemp("results"), {}
    (folder / "model.py").write_text(MODEL)
    exec(MODEL, scope)
    model, x = scope["build"]()
    arch, port, reference = f"{folder}/model.py:build", folder / "port.npz", folder / "reference"
    case = '[[case]]\nname = "a"\narch = "model.py:build"\ndump = "port.npz"\n'
    (folder / "parity.toml").write_text(case)
    assert command("freeze", folder).status == command("dump", "--arch", arch, "--out", reference).status == 0

    def gate(dump, leave_out=None):
        np.savez(port, **dump)
        (folder / "parity.toml").write_text(
            case + (f"leave_out = {json.dumps(leave_out)}" if leave_out else "")
        )
        return parity.gate(folder)

    return {name: value.detach().numpy() for name, value in model(x).items()}, {
        "judge": lambda dump, **flags: parity.judge(model, x, dump, cause_budget=0, **flags),
        "compare": lambda dump, **flags: parity.compare(reference, dump, **flags),
        "gate": gate,
    }


@pytest.mark.parametrize("way", ["judge", "compare", "gate"])
def test_every_result_is_judged_under_its_own_key(way, ways):
    right, judging = ways[0], ways[1][way]
    assert judging(right)
    for key, damage in DAMAGES.items():
        absent = {name: value for name, value in right.items() if name != key}
        assert judging(right | {key: damage(right[key])}).first_bad == f"output.{key}"
        assert f"--leave-out {key}" in str(judging(absent)).splitlines()[-1] and not judging(absent)
        assert str(judging(absent, leave_out=[key])).endswith(f"PASS: parity holds; left out: {key}")


@pytest.mark.parametrize("way", ["judge", "compare", "gate"])
def test_mask_values_agree_in_place_whatever_their_size(way, ways):
    right, judging = ways[0], ways[1][way]
    links = right["links"]
    assert judging(right | {"links": np.maximum(links, -65504)})
    assert "not masked" in str(judging(right | {"links": np.nan_to_num(links, neginf=0)}))
    assert not judging(right | {"links": np.where(np.eye(40, k=1), -np.inf, links)})


def test_what_is_left_out_must_be_a_result_and_not_all_of_them(ways):
    right, judging = ways[0], ways[1]["judge"]
    with pytest.raises(parity.ParityError, match="--leave-out box names no result"):
        judging(right, leave_out="box")
    with pytest.raises(parity.ParityError, match="leaves no result"):
        judging(right, leave_out=["logits", "boxes", "spectrum", "links"])
    assert judging({"boxes": right["boxes"]}, leave_out=["logits", "ids", "spectrum", "links"])


class Returning(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.linear, self.pack = nn.Linear(8, 6), pack

    def forward(self, x):
        return self.pack(self.linear(x))


PACKS = {
    "output.1": lambda y: (y, y.sum(-1)),
    "count": lambda y: {"count": int((y > 0).sum()), "y": y},
    "mean": lambda y: namedtuple("Pair", "y mean")(y, float(y.mean())),
    "array": lambda y: {"y": y, "array": y.detach().numpy() * 2},
    "normal.scale": lambda y: {"y": y, "normal": torch.distributions.Normal(y, y.exp(), validate_args=False)},
    "none": lambda y: {"y": y, "none": y[y[:, 0] > 100]},
}


@pytest.mark.parametrize("key", PACKS)
def test_a_result_of_any_form_is_required(key):
    torch.manual_seed(0)
    model, x = Returning(PACKS[key]), torch.randn(20, 8)
    rows = parity.judge(model, x, {"output": model.linear(x)}, cause_budget=0).to_dict()["cases"][0][
        "tensors"
    ]
    assert f"output.{key.removeprefix('output.')}" in [row["name"] for row in rows if row["status"] == "fail"]


def test_an_integer_may_differ_only_at_a_near_tie():
    model, x = Returning(lambda y: {"y": y, "best": y.argmax(-1)}), torch.eye(8)[:3]
    model.linear.bias.data.zero_()
    model.linear.weight.data = torch.linspace(0.1, 0.3, 48).reshape(6, 8)
    model.linear.weight.data[:2, 0] = torch.tensor([0.7, 0.7 + 1e-7])
    model.linear.weight.data[:2, 1] = torch.tensor([0.7, 0.71])
    right = model(x)
    assert right["best"].tolist() == [1, 1, 5]
    for best, passes in (([0, 1, 5], True), ([1, 0, 5], False), ([2, 1, 5], False)):
        assert parity.judge(model, x, right | {"best": torch.tensor(best)}, cause_budget=0).passed == passes


def test_rounded_codes_that_are_off_by_one_are_no_ties():
    torch.manual_seed(0)
    model, x = Returning(lambda y: {"y": y, "codes": (9 * y).round().long()}), torch.randn(20, 8)
    right = model(x)
    assert parity.judge(model, x, right) and not parity.judge(model, x, right | {"codes": right["codes"] - 1})


@pytest.mark.parametrize("mask", [-1e4, -65504.0, -1e9, torch.finfo(torch.float32).min])
def test_a_mask_that_is_added_hides_no_fault(mask):
    torch.manual_seed(0)
    model, x = Returning(lambda y: y @ y.T + mask * torch.eye(len(y))), torch.randn(20, 8)
    assert parity.judge(model, x, {"output": model(x)}, "f16")
    assert not parity.judge(
        model, x, {"output": model(x) * (1 + 0.05 * (1 - torch.eye(20)))}, "f16", cause_budget=0
    )


def test_one_huge_value_is_no_mask():
    torch.manual_seed(0)
    model, x = Returning(lambda y: y - 2.3e4 * torch.eye(20, 6)), torch.randn(20, 8)
    assert not parity.judge(model, x, {"output": model(x) - 1e3 * torch.eye(20, 6)}, cause_budget=0)


def test_rows_that_are_all_padding_widen_no_limit():
    def attend(y):
        hidden = (torch.arange(len(y)) >= 15).float()
        return (y @ y.T + -1e9 * torch.maximum(hidden[:, None], hidden)).softmax(-1) @ y

    torch.manual_seed(0)
    model, x = Returning(attend), torch.randn(20, 8)
    report = parity.judge(model, x, {"output": model(x)})
    assert report and report.to_dict()["smallest_fault"]["tap"] < 1e-5


def test_a_branch_on_the_type_goes_the_way_of_float32():
    torch.manual_seed(0)
    model, x = Returning(lambda y: y + (0.0 if y.dtype == torch.float32 else 0.1)), torch.randn(20, 8)
    assert parity.judge(model, x, {"output": model(x)})
    assert not parity.judge(model, x, {"output": model(x) * 1.001}, cause_budget=0)


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_a_floor_that_no_rounding_explains_gives_no_pass(precision):
    torch.manual_seed(0)
    model, x = Returning(lambda y: y + (0.0 if y.element_size() == 4 else 0.01)), torch.randn(20, 8)
    with pytest.raises(parity.ParityError, match="INCONCLUSIVE: at output, upstream in plain float32 is"):
        parity.judge(model, x, {"output": model(x) * 1.01}, precision)


def test_an_empty_input_is_refused():
    with pytest.raises(parity.ParityError, match="returns an empty tensor"):
        parity.judge(nn.Linear(8, 4), torch.zeros(0, 8), {"output": torch.zeros(0, 4)})


def test_judging_in_two_threads_leaves_torch_as_it_was():
    models, x, finfo = (
        [nn.Sequential(nn.Linear(8, 8), nn.GELU()) for _ in range(8)],
        torch.randn(9, 8),
        torch.finfo,
    )
    dumps = [{"output": model(x).detach()} for model in models]
    with ThreadPoolExecutor(2) as pool:
        assert all(pool.map(lambda model, dump: parity.judge(model, x, dump), models, dumps))
    assert (torch.finfo, torch.get_default_dtype()) == (finfo, torch.float32)
