"""`parity.judge` on modules that the project has never seen."""

import copy
import threading

import numpy as np
import pytest
import torch
import zoo
from torch import nn
from zoo import Stack, faint, made, ported

import parity

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def rows(report):
    return {row["name"]: row for row in report.to_dict()["cases"][0]["tensors"]}


def failing(report):
    return [name for name, row in rows(report).items() if row["status"] == "fail"]


def judged(module, inputs, actual, precision="f32", **flags):
    return parity.judge(module, inputs, actual, precision, **{"details": False, "cause_budget": 0} | flags)


def nudge(path, factor=1.001):
    return lambda port: port.get_parameter(path).mul_(factor)


@pytest.mark.thinned(every=2)
@pytest.mark.parametrize("name", zoo.MODELS)
def test_a_half_precision_engine_passes_at_f16_and_no_finer(name):
    module, inputs = made(name)
    assert judged(module, inputs, ported(module, inputs))
    half = ported(module, inputs, dtype=torch.half)
    assert judged(module, inputs, half, "f16")
    assert not judged(module, inputs, half)


@pytest.mark.parametrize("name", ["spelled", "functional", "attending", "unet"])
def test_floors_come_from_the_products_however_they_are_spelled(name):
    """Taps are left unrounded here, so a product that was not recognised would keep float32's floor."""
    module, inputs = made(name)
    assert rows(judged(module, inputs, ported(module, inputs), precision="f16"))["layers.1"]["floor"] > 3e-5


def setting(path, **values):
    return lambda port: vars(port.get_submodule(path)).update(values)


def zeroed(path):
    return lambda port: port.get_parameter(path).zero_()


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("spelled", setting("layers.1", eps=1e-4), "LayerNorm epsilon is 0.0001, not 1e-5"),
        ("spelled", setting("layers.1", scale=1.0), "the attention scale is missing"),
        ("spelled", zeroed("layers.1.up_bias"), "the bias of up is dropped"),
        ("spelled", lambda port: port.layers[1].out.copy_(port.layers[1].out.T.clone()), "out is transposed"),
        ("functional", setting("layers.1.norm", eps=1e-5), "RMSNorm epsilon is 1e-5"),
        ("functional", zeroed("layers.1.conv.bias"), "the bias of conv is dropped"),
        ("post-norm", setting("layers.1", activation=nn.functional.gelu), "the activation is GELU, not ReLU"),
        ("unet", setting("layers.1.batch", eps=1e-4), "BatchNorm epsilon is 0.0001, not 1e-5"),
        ("unet", setting("layers.1.group", eps=1e-6), "GroupNorm epsilon is 1e-6, not 1e-5"),
        ("translator", nudge("layers.1.multihead_attn.out_proj.weight"), "out_proj is scaled by 1.001"),
    ],
)
def test_a_fault_is_located_and_named(name, change, cause):
    module, inputs = made(name)
    report = judged(module, inputs, ported(module, inputs, change=change), cause_budget=60)
    assert failing(report) == ["layers.1"]
    assert cause in report.cause


def test_a_value_that_passes_around_a_step_is_the_engines_too():
    """A fault in the encoder reaches each decoder block by cross-attention, and is blamed on none of them."""
    module, inputs = made("translator")
    actual = ported(module, inputs, change=nudge("encoder.1.linear2.weight", 1.1))
    assert failing(judged(module, inputs, actual)) == ["encoder.1"]
    module, inputs = made("unet")
    actual = ported(module, inputs, ["stem", "down", "up"], change=nudge("stem.weight", 1.1))
    assert failing(judged(module, inputs, actual)) == ["stem"]


def test_any_module_that_the_dump_names_is_a_tap():
    module, inputs = made("post-norm")
    every = [name for name, _ in module.named_modules() if name]
    assert judged(module, inputs, ported(module, inputs, every))
    report = judged(
        module, inputs, ported(module, inputs, every, change=zeroed("layers.2.linear1.bias")), cause_budget=60
    )
    assert failing(report) == ["layers.2.linear1"]
    assert "the bias of linear1 is dropped" in report.cause


def test_a_module_that_is_called_twice_is_judged_by_number_or_by_the_nearer_call():
    module, inputs = made("translator")
    actual = ported(module, inputs, ["embed"])
    assert rows(judged(module, inputs, actual))["embed#2"]["status"] == "pass"
    scaled = actual | {"embed": actual["embed"] * 1.5}
    assert failing(judged(module, inputs, scaled)) == ["embed#2", "output.summary", "output"]
    results = {name: value for name, value in actual.items() if name != "embed"}
    assert judged(module, inputs, {"embed#1": module.embed(inputs[0]), **results})


def test_every_part_of_the_result_is_judged():
    module, inputs = made("translator")
    with torch.no_grad():
        result = module(*inputs)
    keywords = dict(zip(("source", "target", "causal"), inputs, strict=True))
    assert rows(judged(module, keywords, {"output": result}))["output.summary"]["status"] == "pass"
    result.summary += 1e-3
    assert failing(judged(module, keywords, {"output": result})) == ["output.summary"]


def test_the_output_is_needed_under_its_own_name_or_its_modules():
    module, inputs = made("attending")
    actual = ported(module, inputs, ["layers.2", "norm"])
    assert failing(judged(module, inputs, actual | {"output": actual["output"] * 1.001})) == ["output"]
    del actual["output"]
    assert judged(module, inputs, actual)
    del actual["norm"]
    assert failing(judged(module, inputs, actual)) == ["output"]


def test_tensors_under_other_names_are_matched_by_value():
    module, inputs = made("pre-norm")
    actual = ported(module, inputs, change=nudge("layers.1.linear2.weight", 1.01))
    renamed = {f"t{number}": value for number, value in enumerate(reversed(actual.values()))}
    assert failing(judged(module, inputs, renamed)) == ["layers.1"]


@pytest.mark.parametrize("name", ["layers.3", "layers"])
def test_a_name_that_can_be_no_tap_is_refused(name):
    module, inputs = made("attending")
    actual = ported(module, inputs)
    with pytest.raises(parity.ParityError, match=f"holds {name}, "):
        judged(module, inputs, actual | {name: actual["layers.2"]})


@pytest.mark.parametrize("name", ["attending", "outside"])
@pytest.mark.parametrize("taps", [None, [], ["layers.0", "layers.2"], ["embed", "norm"]])
@pytest.mark.parametrize("precision", ["f16", "bf16", "q8"])
def test_a_skipped_block_is_never_green(name, taps, precision):
    module, inputs, skip = faint(name)
    try:
        assert not judged(module, inputs, ported(module, inputs, taps, change=skip), precision)
    except parity.ParityError as error:
        assert "could not have seen a skipped block" in str(error)


class Restless(nn.Module):
    """It keeps state in every way that a module can."""

    def __init__(self):
        super().__init__()
        with pytest.warns(FutureWarning):
            self.linear = nn.utils.weight_norm(nn.Linear(12, 40))
        self.norm, self.drop = nn.BatchNorm1d(24), nn.Dropout(0.5)
        self.register_buffer("calls", torch.zeros(()))
        self.table, self.history, self.lock = None, [], threading.Lock()

    def forward(self, x):
        self.calls += 1
        self.history.append(len(x))
        if self.table is None:
            self.table = torch.arange(40).to(x.dtype).sin()
        x.mul_(2)
        return self.drop(self.norm(self.linear(x))) * self.calls + self.table + 0 * torch.rand(())


def test_the_callers_module_inputs_and_random_state_are_left_as_they_were():
    torch.manual_seed(0)
    module, x = Restless(), torch.randn(2, 24, 12)
    torch.manual_seed(0)
    actual = Restless().eval()(x.clone())

    def state():
        parts = [(dict(vars(each)), len(each._forward_hooks)) for each in module.modules()]
        return [{name: id(value) for name, value in own.items()} for own, _ in parts], [n for _, n in parts]

    before, values, given, random = (
        state(),
        copy.deepcopy(module.state_dict()),
        x.clone(),
        torch.get_rng_state(),
    )
    assert parity.judge(module, x, {"output": actual})
    assert not parity.judge(module, x, {"output": actual + 1})
    assert state() == before and module.training and module.history == []
    assert all(torch.equal(value, values[name]) for name, value in module.state_dict().items())
    assert all(each.requires_grad and each.dtype is torch.float32 for each in module.parameters())
    assert torch.equal(x, given) and torch.equal(torch.get_rng_state(), random)
    assert torch.get_default_dtype() is torch.float32 and torch.finfo(torch.float64).eps < 1e-15


def with_block(forward, **parts):
    def block():
        odd = type("Odd", (nn.Module,), {"forward": forward})()
        for name, part in ({"linear": lambda: nn.Linear(32, 32)} | parts).items():
            setattr(odd, name, part())
        return odd

    torch.manual_seed(0)
    return Stack(block, 2).eval(), zoo.frames()


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: x + self.linear(x.float()).to(torch.float32),
        lambda self, x: x + self.linear(x.type(torch.FloatTensor)).softmax(-1, dtype=torch.float32),
        lambda self, x: x + self.linear(x) @ torch.eye(32) @ torch.from_numpy(np.eye(32, dtype=np.float32)),
        lambda self, x: x + self.linear(x) / (1e-6 + torch.finfo(x.dtype).eps) * 1e-6,
        lambda self, x: x + self.linear(torch.from_numpy(np.tanh(x.detach().numpy()))),
    ],
)
def test_float32_inside_is_mended_and_loosens_no_limit(forward):
    module, inputs = with_block(forward)
    report = judged(module, inputs, ported(module, inputs))
    assert report and 6e-7 < rows(report)["layers.1"]["limit"] * 1.01 < 5e-6


def test_dropout_that_stays_on_is_switched_off_and_said_so():
    module, inputs = with_block(
        lambda self, x: x + nn.functional.dropout(self.linear(x), self.p), p=lambda: 0.5
    )
    actual = ported(module, inputs, change=lambda port: [vars(each).update(p=0.0) for each in port.layers])
    assert "dropout is switched off, though it stays on in eval mode, in the module layers.0" in str(
        report := judged(module, inputs, actual)
    )
    assert report


def only_float32(self, x):
    assert x.element_size() == 4, "float32 only"
    return x


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (lambda self, x: x + 1e-6 * torch.randn_like(x), "is not deterministic"),
        (lambda self, x: x * np.random.default_rng().uniform(), "is not deterministic"),
        (lambda self, x: x + self.linear(x).half(), "casts down to float16"),
        (only_float32, "fails on this input in float64: AssertionError: float32 only"),
    ],
)
def test_what_cannot_be_mended_is_refused_with_the_modules_name(forward, words):
    module, inputs = with_block(forward)
    with pytest.raises(parity.ParityError, match=rf"the module layers.0 \(Odd\) {words}"):
        judged(module, inputs, ported(module, inputs))


def test_a_cast_to_half_is_judged_at_f16():
    module, inputs = with_block(lambda self, x: x + self.linear(x).half())
    assert judged(module, inputs, ported(module, inputs), "f16")


@pytest.mark.parametrize(
    ("forward", "part", "words"),
    [
        (lambda self, x: x + self.part(x)[0], lambda: nn.LSTM(32, 32), "part.weight_ih_l0 .* in lstm"),
        (
            lambda self, x: x + (x[..., None] * self.part).sum(-2),
            lambda: zoo.matrix(32, 32),
            "part .* in mul",
        ),
    ],
)
def test_a_matrix_in_an_unknown_operation_is_judged_at_f32_alone(forward, part, words):
    module, inputs = with_block(forward, part=part)
    report = parity.judge(module, inputs, actual := ported(module, inputs))
    assert report and "weights in use take part in no recognised operation" in str(report)
    with pytest.raises(parity.ParityError, match=f"for f16: the matrix layers.0.{words}"):
        judged(module, inputs, actual, "f16")


@pytest.mark.parametrize(
    ("module", "inputs", "actual", "words"),
    [
        ("bert", torch.ones(3), {"output": np.ones(3)}, "Pass a torch.nn.Module"),
        (nn.Linear(3, 3), None, {"output": np.ones(3)}, "hold no tensor"),
        (nn.Linear(3, 3), torch.ones(4), {"output": np.ones(3)}, "shapes cannot be multiplied"),
        (nn.Linear(3, 3), torch.ones(3), {}, "holds no named tensors"),
        (nn.Linear(3, 3), torch.ones(3), np.ones(3), "actual is"),
        (nn.Linear(3, 3, device="meta"), torch.ones(3), {"output": np.ones(3)}, "on the device meta"),
        (nn.Identity(), torch.ones(3).long(), {"output": np.ones(3)}, "returns no tensor of floats"),
    ],
)
def test_bad_arguments_get_one_clear_message(module, inputs, actual, words):
    with pytest.raises(parity.ParityError, match=words):
        parity.judge(module, inputs, actual)
