"""The kernel check: ggml's own kernels pass it, and their results fail it once they are spoilt."""

import itertools
import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
from graph import cases
from graph.products import INPUTS, TYPES, attention, hard, product
from graph.real_ggml import Program, has, number_of

from parity.graph.flow import Flow
from parity.graph.kernels import Kernels
from parity.graph.rounding import as_a_kernel
from parity.graph.store import Store
from parity.graph.values import evaluate
from parity.graph.watching import watch

DEVICE = os.environ.get("GGML_DEVICE", "CPU")  # another, such as BLAS or Vulkan0, needs $GGML_LIBRARIES
on_cpu = pytest.mark.skipif(DEVICE != "CPU", reason="the limits that it holds are the CPU's")


def checked(build, spoil=None, seed=0, device=DEVICE, claims=None, prepare=None, **settings):
    """`spoil` changes the rows of the last node's result in place. `claims` is the device that is reported."""
    kernels = Kernels(**{"machine": "x86_64"} | settings)
    with Program(seed, device) as g, tempfile.TemporaryDirectory() as folder:
        if not g.load(build(g)):
            assert device != "CPU"
            return kernels
        for node in g.nodes:
            node.device = device if claims is None else claims
        if prepare:
            prepare(g)

        def listener(node, real, actual):
            if spoil and node.tensor is g.nodes[-1]:
                actual = actual.copy()
                spoil(actual.reshape(-1, actual.shape[-1]))
            kernels(node, real, actual)

        flow = Flow(Store(Path(folder)))
        watch(flow, flow.add(g), g, (), listener)
    assert kernels.count or kernels.unchecked
    return kernels


def said(*arguments, **settings):
    findings = checked(*arguments, **settings).findings
    assert all(each.error > each.limit for each in findings)
    return "\n".join(each.description for each in findings)


def scaled(factor, where=np.s_[:]):
    return lambda rows: np.multiply(rows[where], factor, out=rows[where])


def set_to(value, where):
    return lambda rows: rows.__setitem__(where, value)


@pytest.mark.parametrize("name", cases.available())
def test_each_operation_passes_and_fails_with_one_wrong_value(name):
    def spoil(rows):
        place = np.unravel_index(np.where(np.isfinite(rows), np.abs(rows), -1).argmax(), rows.shape)
        rows[place] += 1 + rows[place] // 8 if rows.dtype.kind == "i" else 0.05 * rows[place] or 1

    for seed in range(4):
        assert not said(cases.CASES[name], seed=seed)
        assert DEVICE != "CPU" or name == "ARGMAX" or said(cases.CASES[name], spoil, seed)


@pytest.mark.parametrize("type", TYPES)
def test_honest_products_pass_on_hard_inputs(type):
    forms = itertools.product(INPUTS, [(1, "normal"), (40, "normal"), (40, "positive"), (3, "alike")])
    for seed, (kind, (rows, weights)) in enumerate(forms):
        assert not said(lambda g: product(g, type, kind, rows, 1024, 40, weights), seed=seed)  # noqa: B023


@on_cpu
@pytest.mark.parametrize("type", ["q4_0", "q4_k", "iq4_nl"])
@pytest.mark.parametrize("kind", INPUTS)
def test_repacked_products_pass(type, kind):
    assert not said(lambda g: product(g, type, kind, repacked=True))


@pytest.mark.parametrize("type", ["f32", "f16", "q8_0"])
@pytest.mark.parametrize("kind", INPUTS)
def test_honest_attention_passes_on_hard_inputs(type, kind):
    assert not said(lambda g: attention(g, type, kind, queries=1, keys=512))
    assert not said(lambda g: attention(g, type, kind, masked=True, sinks=True))
    assert not said(lambda g: attention(g, type, kind, queries=70, scale=0.5))


CHEAP = {
    "norm": lambda g, x: g.norm(x, 1e-5),
    "rms_norm": lambda g, x: g.rms_norm(x, 1e-6),
    "group_norm": lambda g, x: g.group_norm(x, 2, 1e-5),
    "rope": lambda g, x: g.rope_ext(
        g.reshape_3d(x, 128, 3, 60),
        cases.indices(g, 50000, 60),
        None,
        128,
        2,
        0,
        1e6,
        1.0,
        0.0,
        1.0,
        0.0,
        0.0,
    ),
    **{
        name: lambda g, x, name=name: getattr(g, name)(x)
        for name in ("soft_max", "gelu", "gelu_erf", "geglu", "swiglu", "tanh", "exp", "sum_rows", "cumsum")
    },
    **{
        type: lambda g, x, type=type: g.cast(x, number_of(type))
        for type in ("f16", "bf16", "q8_0", "q4_0", "iq4_nl")
    },
}


def cheap(name, kind="normal"):
    return lambda g: CHEAP[name](g, g.holding(hard(g, kind, 2, 30, 384)))


@pytest.mark.parametrize("name", CHEAP)
def test_honest_cheap_operations_pass_on_hard_inputs(name):
    assert not any(said(cheap(name, kind)) for kind in INPUTS)


@pytest.mark.parametrize("type", ["f16", "bf16", "q8_0", "q4_0"])
def test_rows_written_to_a_cache_are_judged_by_its_type(type):
    def build(g):
        return g.set_rows(
            g.normal(50, 128, type=type), g.normal(40, 128), g.holding(g.rng.permutation(50)[:40], "i64")
        )

    assert not said(build)
    assert said(build, set_to(0, 7)) == "values are zero in row 7 of 40"


def ignoring_outliers(g):
    """They coarsen every block of q8, and add nothing to the result, which is honestly 20% off."""
    weight, x = g.rng.normal(size=(96, 512)), g.rng.normal(size=(70, 512))
    weight[:, ::32], x[:, ::32] = 0, 90
    return g.mul_mat(g.holding(weight, "q8_0"), g.holding(x))


def large(type, kind="normal"):
    return lambda g: product(g, type, kind, rows=300, outputs=384)


@on_cpu
@pytest.mark.parametrize(
    ("build", "factor"),
    [
        (large("f32"), 1.0001),
        (lambda g: product(g, "f32", width=8192, rows=1), 1.0001),
        (large("f16"), 1.001),
        (large("bf16"), 1.005),
        (large("q8_0"), 1.012),
        (large("q4_0"), 1.012),
        (large("q8_0", "outliers"), 1.05),
        (large("q4_k", "outliers"), 1.05),
        (ignoring_outliers, 1.02),
        (cheap("norm"), 1.0001),
        (cheap("rms_norm", "outliers"), 1.0001),
        (cheap("soft_max"), 1.0001),
        (cheap("gelu"), 1.001),
        (lambda g: attention(g, "f32"), 1.0001),
        (lambda g: attention(g, "f16", keys=1536), 1.02),
    ],
)
def test_a_small_gain_fails_and_is_measured(build, factor):
    assert not said(build)
    description = said(build, scaled(factor))
    assert description.startswith("every value is ") and description.endswith(" times what it should be")
    assert float(description.split()[3]) - 1 == pytest.approx(factor - 1, rel=0.2)


SPOILT = {
    "values are zero in the last 48 of 384 channels": set_to(0, np.s_[:, -48:]),
    "values are zero in channel 200 of 384": set_to(0, np.s_[:, 200]),
    "values are zero in the last 4 of 300 rows": set_to(0, np.s_[-4:]),
    "values are zero in rows 64 to 79 of 300, and channels 128 to 143 of 384": set_to(
        0, np.s_[64:80, 128:144]
    ),
    "values are wrong in row 131 of 300": lambda rows: rows.__setitem__(131, rows[130]),
    "values are 1.2 times what they should be in row 77 of 300": scaled(1.2, np.s_[77]),
    "values are zero in one row in every 4, from 1 to 297 of 300": set_to(0, np.s_[1::4]),
    "the first NaN: values are NaN that should not be, in row 9 of 300, and channel 5 of 384": set_to(
        np.nan, (9, 5)
    ),
    "every value is zero": set_to(0, np.s_[:]),
}


@pytest.mark.parametrize("expected", SPOILT)
@pytest.mark.parametrize("name", ["f32", "f16", "q4_0", "norm"])
def test_a_fault_is_found_and_described(name, expected):
    build = large(name) if name != "norm" else lambda g: g.norm(g.normal(300, 384), 1e-5)
    assert said(build, SPOILT[expected]) == expected


@pytest.mark.parametrize("seed", range(6))
def test_one_wrong_value_is_found_wherever_it_is(seed):
    def convolution(g):
        return g.conv_2d_direct(
            g.normal(40, 8, 3, 3, type="f16", scale=0.1), g.normal(8, 20, 30), 1, 1, 1, 1, 1, 1
        )

    def experts(g):
        ids = g.holding(np.array([g.rng.permutation(8)[:2] for _ in range(90)]), "i32")
        return g.mul_mat_id(g.normal(8, 48, 64, type="q8_0", scale=0.1), g.normal(90, 1, 64), ids)

    def spoil(rows):
        rows[tuple(np.random.default_rng(seed).integers(0, rows.shape))] = 7

    for build in (
        large("q8_0"),
        cheap("gelu"),
        cheap("rope"),
        cheap("f16"),
        convolution,
        experts,
        lambda g: attention(g, "f16", queries=90),
    ):
        assert not said(build, seed=seed)
        assert said(build, spoil, seed).startswith("one value is 7 and should be")


def test_only_the_first_findings_are_described_from_every_row(tmp_path):
    kernels = Kernels()
    for _ in range(5):
        with Program() as g:
            assert g.load(g.rms_norm(g.normal(300, 64), 1e-5))
            flow = Flow(Store(tmp_path))
            watch(
                flow,
                flow.add(g),
                g,
                (),
                lambda node, real, actual: kernels(node, real, actual * (np.arange(300) != 41)[:, None]),
            )
    assert ["rows were judged" in each.description for each in kernels.findings] == [False] * 3 + [True] * 2
    assert all(each.description.startswith("values are zero in row 41 of 300") for each in kernels.findings)


def test_a_wrong_head_is_named():
    description = said(lambda g: attention(g, "f16"), scaled(-1, np.s_[2::4]))
    assert description.endswith("one row in every 4, from 2 to 158 of 160, at index 2 of dimension 1")


@on_cpu
def test_attention_may_keep_its_sums_in_f16_and_that_is_named():
    def build(g):
        return attention(g, "f16", "positive", keys=1536)

    kernels = checked(build)
    found = kernels.summary["FLASH_ATTN_EXT"]
    assert not kernels.findings
    if has("flash_attn_ext_rows"):  # ggml 1.0 sums in f32
        assert found.error < 1e-4 and kernels.precision == "f32"
    else:
        assert 0.01 < found.error < found.limit
        assert (found.rounding, kernels.precision) == ("sums kept in f16", "f32+sums")


@on_cpu
def test_the_pinned_ggml_has_a_real_fault_in_capped_attention():
    """Without a mask, it attends to the padding of its last tile of keys."""
    description = said(
        lambda g: g.flash_attn_ext(g.normal(70, 64), g.normal(9, 64), g.normal(9, 64), None, 0.125, 0.0, 2.0)
    )
    assert bool(description) != has("flash_attn_ext_rows")


@on_cpu
def test_limits_follow_the_device_the_processor_and_the_precision():
    def noisy(size):
        return lambda rows: np.add(
            rows, np.random.default_rng(0).normal(0, size * rows.std(), rows.shape), out=rows
        )

    def precise(g):
        node = large("f16")(g)
        node.contents.params[0] = 10
        return node

    assert said(large("f32"), noisy(3e-4)) and said(large("q8_0"), claims="BLAS")
    for allowed in (
        {"claims": "CUDA0"},
        {"claims": ""},
        {"least": "f16"},
        {"least": "q8"},
        {"least": "int8"},
    ):
        assert not said(large("f32"), noisy(3e-4), **allowed)
        assert said(large("f32"), scaled(1.05), **allowed)
    assert said(large("f16"), noisy(1.5e-3)) and not said(large("f16"), noisy(1.5e-3), machine="arm64")
    assert said(precise, noisy(4e-3), claims="Vulkan0") and not said(
        large("f16"), noisy(4e-3), claims="Vulkan0"
    )


@on_cpu
def test_an_overflow_is_told_from_a_wrong_kernel_and_reported_once():
    def build(g):
        x = g.rng.normal(size=(40, 64))
        x[3, 5] = 9e4
        y = g.mul_mat(g.normal(64, 64, type="f16"), g.cast(g.holding(x), number_of("f16")))
        return g.mul_mat(g.normal(64, 64, type="q8_0"), g.norm(g.gelu(y), 1e-5))

    kernels = checked(build)
    (finding,) = kernels.findings
    assert (finding.node.tensor.op, finding.is_overflow, kernels.count) == ("CPY", True, 5)
    assert finding.description.startswith("an overflow of f16, not a wrong kernel: the result reaches 9e+04")
    assert finding.description.endswith("row 3 of 40, and channel 5 of 64")


def test_a_mask_may_overflow_and_a_function_may_give_nan():
    mask = np.where(np.tri(40, 64, -1), 0, -1e30)
    assert not said(lambda g: g.cast(g.holding(mask), number_of("f16")))
    assert not said(lambda g: g.log(g.holding(np.zeros((40, 64)))))
    kernels = checked(lambda g: g.relu(g.sqrt(g.normal(40, 64))))
    assert not kernels.findings and kernels.first_nan.tensor.op == "SQRT"


def test_a_value_that_should_be_masked_fails():
    def build(g):
        return g.add(g.normal(200, 64), g.holding(np.where(np.tri(200, 64), 0, -np.inf)))

    assert not said(build)
    assert said(build, set_to(0, (30, 50))).endswith("in row 30 of 200, and channel 50 of 64")


@pytest.mark.parametrize("name", ["argsort", "top_k", "argmax"])
def test_ties_may_fall_either_way_but_a_choice_must_be_right(name):
    x = np.array([[3.0, 9, 9, 1, 9, 5]])

    def build(g):
        return getattr(g, name)(g.holding(x), *{"argsort": [1], "top_k": [2], "argmax": []}[name])

    def choosing(*places):
        return lambda rows: rows.__setitem__(0, places[: rows.shape[1]])

    assert not said(build, choosing(1, 2, 4, 5, 0, 3)) and not said(build, choosing(4, 1, 2, 5, 0, 3))
    assert said(build, choosing(5, 1, 2, 4, 0, 3)).startswith("it chose wrongly")
    assert said(build, choosing(6, 1, 2, 5, 0, 3))
    assert name == "argmax" or said(build, choosing(1, 1, 2, 5, 0, 3))


def linear(g, type):
    y = g.add(product(g, type, "outliers", rows=300, outputs=384), g.normal(384))
    return g.add(g.relu(g.gelu_erf(y)), g.normal(300, 384))


def heads(g, type):
    q, k, v = (g.normal(300, 384) for _ in range(3))

    def segment(first, rows):
        q_, k_, v_ = (g.view_3d(each, 64, rows, 6, 1536, 256, first * 1536) for each in (q, k, v))
        k_, v_ = (g.cast(each, number_of(type)) if type == "f16" else each for each in (k_, v_))
        return g.reshape_2d(g.flash_attn_ext(q_, k_, v_, None, 0.125, 0.0, 0.0), 384, rows)

    return g.concat(segment(0, 250), segment(250, 50), 1)


def two_products(g, type):
    """The first one's rows are the second one's channels, so a sample of it would not do."""
    keys = g.norm(product(g, type, rows=384, outputs=64), 1e-5)
    x = g.scale(g.mul_mat(keys, g.normal(300, 64)), 0.1)
    return g.sub(x, g.log(g.sum_rows(g.exp(x))))


def as_one_custom_node(g):
    """Its stock nodes are run beforehand, and the last then stands for a kernel that does it all."""
    g.run_to()
    copy = g.nodes[-1]
    copy.op, copy.name, copy.params = "CUSTOM", "tuned", b"\1" * 64
    copy.same_as, copy.sources, g.nodes = copy.sources[0], (), [copy]


@on_cpu
@pytest.mark.parametrize("type", ["f32", "f16", "q8_0"])
@pytest.mark.parametrize("parts", [linear, heads, two_products])
def test_a_custom_node_is_held_against_what_it_says_it_computes(parts, type):
    def build(g):
        return g.dup(parts(g, type))

    kernels = checked(build, prepare=as_one_custom_node)
    assert (kernels.findings, kernels.count, list(kernels.summary)) == ([], 1, ["tuned"])
    gain = {"f32": 1.0001, "f16": 1.01, "q8_0": 1.05}[type]
    assert said(build, scaled(gain), prepare=as_one_custom_node).startswith("every value is 1.0")
    assert said(build, set_to(0, 131), prepare=as_one_custom_node) == "values are zero in row 131 of 300"
    assert said(build, set_to(0, np.s_[:, -48:]), prepare=as_one_custom_node).endswith(
        "the last 48 of 384 channels"
    )


def test_what_is_not_understood_is_listed_and_not_counted():
    def unknown(g):
        g.nodes[0].op = "MAP_CUSTOM1"

    def described_by_an_unknown(g):
        unknown(g)
        as_one_custom_node(g)

    kernels = checked(lambda g: g.dup(g.tanh(g.normal(4, 8))), prepare=unknown)
    assert ([each.tensor.op for each in kernels.unchecked], kernels.count) == (["MAP_CUSTOM1"], 1)
    assert kernels.devices == {DEVICE: 2}
    kernels = checked(lambda g: g.dup(g.tanh(g.normal(4, 8))), prepare=described_by_an_unknown)
    assert ([each.tensor.op for each in kernels.unchecked], kernels.count) == (["CUSTOM"], 0)


EMULATED = {
    **{
        f"{type} product": lambda g, type=type: product(g, type, "outliers")
        for type in ("bf16", "q8_0", "q4_0", "q6_k")
    },
    **{name: cheap(name) for name in ("gelu", "geglu", "f16", "q8_0", "q4_0")},
    "attention": lambda g: attention(g, "f16", "positive", keys=1536, masked=True, sinks=True),
    "quantized attention": lambda g: attention(g, "q8_0"),
}


@on_cpu
@pytest.mark.parametrize("name", EMULATED)
def test_an_emulated_kernel_makes_the_errors_of_the_real_one(name, tmp_path):
    least = "f32+sums" if name == "attention" and not has("flash_attn_ext_rows") else "f32"
    with Program() as g:
        assert g.load(EMULATED[name](g))
        (result,) = Flow(Store(tmp_path)).add(g).results
        g.run_to()
        real = g.values(g.nodes[-1])
        exact = dict(evaluate([result], {}))[result]
        emulated = dict(evaluate([result], {}, lambda value, sources: as_a_kernel(value, sources, least)))[
            result
        ]
    assert emulated.dtype == np.float32
    if name == "attention" and least == "f32":
        assert np.linalg.norm(emulated - real) < 1e-5 * np.linalg.norm(real)
    else:
        assert np.linalg.norm(emulated - real) < 0.1 * np.linalg.norm(exact - real)


@on_cpu
def test_a_relu_written_with_a_step_may_open_where_rounding_crosses_zero():
    def build(g):
        x = g.mul_mat(g.normal(256, 128, type="q5_0"), g.normal(20, 128))
        x = g.add(x, g.holding(np.full(256, -22.0)))  # so that few values of a channel are above zero
        return g.dup(g.mul(x, g.step(x)))

    for seed in range(12):
        assert not said(build, seed=seed, prepare=as_one_custom_node)
    assert said(build, scaled(1.2), prepare=as_one_custom_node)
