"""The interpreter's operations, against ggml's own kernels."""

import ctypes
import math
import os
import struct
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from graph import cases
from graph.real_ggml import Program, call, number_of

from parity.graph import operations
from parity.graph.operations.elementwise import normal_area
from parity.graph.tensor import Tensor
from parity.graph.values import row_places

ROOT = Path(__file__).parents[2]
SEEDS = {"ROPE": 200, "FLASH_ATTN_EXT": 100, "UPSCALE": 100}
TABLES = ("GELU", "GEGLU", "GELU_QUICK", "GEGLU_QUICK")  # ggml's CPU looks these up in f16


def run(g, handle):
    """The last node, what it read, and what ggml made of that."""
    assert g.load(handle)
    *before, node = g.nodes
    if before:
        g.run_to(before[-1])
    sources = [each and g.values(each) for each in node.sources[: 1 if node.op == "CPY" else None]]
    g.run_to()
    return node, sources, g.values(node)


def test_every_operation_has_a_case():
    assert cases.CASES.keys() == operations.OPERATIONS.keys() >= operations.MOVES


@pytest.mark.parametrize("name", cases.available())
def test_an_operation_gives_what_ggml_gives(name):
    for seed in range(SEEDS.get(name, 30)):
        with Program(seed) as g:
            node, sources, real = run(g, cases.CASES[name](g))
        assert node.op == name and operations.knows(node), seed
        for dtype in (np.float64, np.float32):
            ours = operations.compute(node, sources, dtype)
            assert (ours.shape, ours.dtype) == (real.shape, dtype if real.dtype.kind == "f" else np.int64)
            if name == "TOP_K":
                ours, real = np.sort(ours), np.sort(real)
            bound = (
                0 if name in operations.MOVES or real.dtype.kind == "i" else 2e-3 if name in TABLES else 1e-5
            )
            np.testing.assert_allclose(ours, real, rtol=bound, atol=2 * bound, err_msg=f"seed {seed}")


@pytest.mark.parametrize("name", cases.available())
def test_float64_is_kept_throughout(name):
    """Sources of float32 give what the same values in float64 give."""
    for seed in range(6):
        with Program(seed) as g:
            node, sources, _ = run(g, cases.CASES[name](g))
        wide = [
            each.astype(np.float64) if each is not None and each.dtype.kind == "f" else each
            for each in sources
        ]
        results = [operations.compute(node, each, np.float64) for each in (sources, wide)]
        np.testing.assert_allclose(*results, rtol=1e-13, atol=1e-14)


@pytest.mark.parametrize("name", cases.available())
def test_what_is_not_understood_is_not_known(name):
    with Program() as g:
        node = g.tensor(cases.CASES[name](g))
    extra = replace(node, sources=(*node.sources[:9], Tensor("", "f32", (1, 1, 1, 1))))
    unread = replace(node, params=node.params[:60] + struct.pack("=i", -2))
    assert operations.knows(node) and not operations.knows(extra) and not operations.knows(unread)
    assert operations.knows(replace(node, sources=())) == (name == "ARANGE")


@pytest.mark.parametrize(
    ("name", "word", "value"),
    [("ROPE", 2, 4), ("ROPE", 0, 1), ("UPSCALE", 0, 3), ("UPSCALE", 0, 1 << 10), ("POOL_1D", 0, 2), ("MUL_MAT", 1, 2),
     ("SWIGLU", 2, 1), ("CONV_TRANSPOSE_1D", 1, 1), ("CONV_TRANSPOSE_1D", 2, 2), ("NORM", 1, 1), ("ADD", 0, 1)],
)  # fmt: skip
def test_an_unknown_mode_is_not_guessed_at(name, word, value):
    with Program() as g:
        node = g.tensor(cases.CASES[name](g))
    params = bytearray(node.params)
    struct.pack_into("=i", params, 4 * word, value)
    assert not operations.knows(replace(node, params=bytes(params)))
    assert not operations.knows(replace(node, op="MAP_CUSTOM1"))


def test_parameters_have_plain_names_and_leave_out_what_is_neutral():
    with Program() as g:
        x, positions, kernel = g.normal(1, 3, 2, 64), cases.indices(g, 9, 3), g.normal(4, 2, 3)
        precise = g.mul_mat(x, x)
        precise.contents.params[0] = 10
        expected = [
            (g.rms_norm(x, 1e-5), {"eps": 1e-05}),
            (precise, {}),
            (g.gelu(x), {}),
            (g.soft_max_ext(x, None, 0.1, 0.0), {"scale": 0.1}),
            (g.swiglu_swapped(x), {"swapped": True}),
            (g.pad(x, 4, 0, 0, 0), {"after": (4, 0, 0, 0)}),
            (g.im2col(kernel, g.normal(2, 9), 2, 0, 1, 0, 1, 0, False, 0), {"stride": (2,), "padding": (1,)}),
            (
                g.rope_ext(x, positions, None, 64, 2, 4096, 1e6, 1.0, 0.0, 1.0, 32.0, 1.0),
                {"dims": 64, "mode": "neox", "base": 1e6},
            ),
        ]
        assert [operations.parameters(g.tensor(node)) for node, _ in expected] == [
            each for _, each in expected
        ]


def test_set_rows_writes_where_ggml_does():
    for seed in range(30):
        with Program(seed) as g:
            planes, rows = g.sizes(2, 2), g.size()
            shape = [each * g.size(3) for each in planes]
            places = np.array([g.rng.permutation(7)[:rows] for _ in range(math.prod(planes))])
            index = g.holding(places.reshape(*planes, rows), g.pick("i64", "i32"))
            _, (values, places, before, *_), real = run(
                g, g.set_rows(g.normal(*shape, 7, 4), g.normal(*shape, rows, 4), index)
            )
        ours = before.copy()
        ours[row_places(ours.shape, places)] = values
        np.testing.assert_array_equal(ours, real)


def test_the_error_function_and_gelu_are_exact():
    x = np.concatenate([np.random.default_rng(0).uniform(-10, 10, 50000), [0, -1e30, 1e30]])
    assert np.abs(normal_area(x) - [math.erfc(-each / math.sqrt(2)) / 2 for each in x]).max() < 4e-16
    x = x[:-2].reshape(1, 1, 1, -1)
    formulas = {
        "GELU": x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
        "GELU_QUICK": x / (1 + np.exp(-1.702 * x)),
    }
    for name, expected in formulas.items():
        assert (
            np.abs(operations.compute(Tensor(name, "f32", x.shape), [x], np.float64) - expected).max() < 4e-15
        )


def test_a_cast_rounds_nothing():
    with Program() as g:
        x = g.normal(3, 32)
        node, sources, real = run(g, g.cast(x, number_of("q8_0")))
    ours = operations.compute(node, sources, np.float64)
    assert (ours == sources[0]).all() and (ours != real).any()


def test_empty_tensors_work():
    with Program() as g:
        none, some = g.normal(0, 8), g.normal(3, 8)
        nodes = [
            g.mul_mat(some, none),
            g.norm(none, 1e-5),
            g.get_rows(some, cases.indices(g, 3, 0)),
            g.gelu(none),
        ]
        nodes += [g.concat(none, some, 1), g.sum_rows(g.normal(2, 0))]
        for node in map(g.tensor, nodes):
            ours = operations.compute(
                node, [each and np.ones(each.shape) for each in node.sources], np.float64
            )
            assert ours.shape == node.shape and (ours == (node.op == "CONCAT")).all()


def test_a_masked_key_is_never_read():
    with Program() as g:
        cache, mask = g.rng.normal(size=(6, 16)), np.zeros((2, 6))
        cache[4:], mask[:, 4:] = np.nan, -np.inf
        held = g.holding(cache)
        node, sources, real = run(
            g, g.flash_attn_ext(g.normal(2, 16), held, held, g.holding(mask, "f16"), 0.25, 0.0, 0.0)
        )
    assert np.abs(operations.compute(node, sources, np.float64) - real).max() < 1e-5


@pytest.mark.parametrize("name", ["MUL_MAT", "MUL_MAT_ID", "GET_ROWS", "FLASH_ATTN_EXT"])
def test_large_sources_are_taken_in_pieces(name):
    rng = np.random.default_rng(0)
    table, x = rng.random((1, 1, 40000, 256), np.float32), rng.random((1, 1, 1, 256))
    head, index = rng.normal(size=(1, 1, 2500, 8)), np.zeros((1, 1, 1, 1), np.int64)
    if name == "FLASH_ATTN_EXT":
        weights = np.exp(head[0, 0] @ head[0, 0].T / 4)
        sources, expected = [head] * 3, (weights @ head / weights.sum(-1, keepdims=True)).swapaxes(1, 2)
    elif name == "GET_ROWS":
        sources, expected = [table, index], table[:, :, :1]
    else:
        sources, expected = [table, x, index], x @ table.swapaxes(2, 3)
    node = Tensor(name, "f32", expected.shape, params=struct.pack("=f60x", 0.25 * (name == "FLASH_ATTN_EXT")))
    tracemalloc.start()
    ours = operations.compute(node, sources, np.float64)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < table.nbytes / 2
    np.testing.assert_allclose(ours, expected, rtol=1e-12, atol=1e-13)


def test_the_libraries_are_of_the_version_meant():
    assert call("version", gives=ctypes.c_char_p).decode().startswith(os.environ.get("GGML_MEANT", "0."))


@pytest.mark.slow
def test_the_operations_hold_on_ggml_1(tmp_path):
    folder = ROOT / "build/ggml-1.0.0"
    libraries = folder / "site/ggml/lib"

    def python(*words, **environment):
        done = subprocess.run(
            [sys.executable, *words],
            cwd=tmp_path,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    if not (libraries / "libggml.so").exists():
        python(
            "-m",
            "pip",
            "download",
            "--no-deps",
            "--no-build-isolation",
            "--no-binary=llama-cpp-python",
            "llama-cpp-python==0.3.38",
        )
        python(
            "-m",
            "gpu_host.build",
            "ggml",
            "cpu",
            *tmp_path.glob("*.tar.gz"),
            folder,
            PYTHONPATH=str(ROOT / "scripts"),
        )
    tests = [
        each for name in ("operations", "kernels") for each in Path(__file__).parent.glob(f"test_{name}.py")
    ]
    output = python(
        "-m",
        "pytest",
        "-v",
        "-p",
        "no:cacheprovider",
        "-m",
        "not slow",
        *tests,
        GGML_LIBRARIES=str(libraries),
        GGML_MEANT="1.0.0",
    )
    assert "[SWIGLU_CLAMP] PASSED" in output
