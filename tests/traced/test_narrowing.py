"""From a failing step to its first wrong operation, by tensors whose names mean nothing to us."""

from dataclasses import replace

import pytest
from zoo import made, ported

import parity
from dumps.reference.ops import Activation, Context, Linear
from parity.faults.allowances import id_of
from parity.faults.catalogue import ALLOWED
from parity.faults.fault import Hypothesis

INSIDE = [f"layers.1.{name}" for name in ("norm1", "self_attn", "norm2", "linear1", "dropout", "linear2")]


def narrowed(weight, shown):
    module, inputs = made("pre-norm")
    blocks = ["layers.0", "layers.1", "layers.2"]
    taps = ported(module, inputs, blocks + shown, change=lambda port: port.get_parameter(weight).mul_(1.01))
    actual = {f"node {shown.index(name)}" if name in shown else name: value for name, value in taps.items()}
    report = parity.judge(module, inputs, actual, details=False)
    assert report.first_bad == "layers.1"
    said = report.to_dict()["cases"][0]["narrowed"]
    assert said is None or f"inside it: {said}" in str(report)
    return said


@pytest.mark.parametrize(
    ("weight", "shown", "said"),
    [
        ("linear1.weight", INSIDE, "the first wrong operation is linear1 (node 3 is 0.0"),
        ("norm1.weight", INSIDE, "the first wrong operation is norm1 (node 0 is 0.01 off)"),
        # The engine shows nothing of attention's inside, and that is right, as norm2 is.
        ("linear2.weight", INSIDE[2:], "the first wrong operation is linear2 (node 3 is"),
        ("self_attn.out_proj.weight", INSIDE[::2], "lies between self_attn.in_proj_weight and"),
    ],
)
def test_the_first_wrong_operation_is_named_as_far_as_the_tensors_tell(weight, shown, said):
    assert said in narrowed(f"layers.1.{weight}", shown)


def test_an_operation_with_no_module_is_named_by_the_one_before_it_and_keeps_its_id():
    op = Activation(
        "gelu", Context(None, earlier=(Linear("layers.1.fc1", Context(None), None, None, None),)), None
    )
    skipped = ALLOWED["activation-skipped"]
    (anywhere, *_), one = (
        skipped.places({("layers.1", Activation, 0): op}),
        Hypothesis(skipped, op, role="activation 1"),
    )
    assert (str(anywhere), str(one)) == ("GELU is missing", "GELU after fc1 is missing")
    assert id_of(one) == "activation-skipped@activation-1"
    assert str(replace(anywhere, op=replace(op, name="soft_cap"))) == "the soft cap is missing"


def test_nothing_is_said_with_no_finer_tensors():
    assert narrowed("layers.1.linear1.weight", []) is None
