"""ggml's CUDA backend as gpu-report builds it, over a stand-in for the card that checks launches and computes nothing."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from tiny_models import card_sized

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("nvcc") and any(importlib.metadata.distributions(name="nvidia-cublas"))),
        reason="needs CUDA 13's nvcc, and: pip install nvidia-cublas",
    ),
]
LOAD = "import sys, numpy, native; from tiny_models import *; encoder = native.load(sys.argv[1], 'cuda', flash={})\n"


@pytest.fixture(scope="module")
def on_cuda(tmp_path_factory):
    """Runs Python, and gives its outcome. The build is kept, and takes a quarter of an hour of one core."""
    temporary, folder = tmp_path_factory.mktemp("cuda"), ROOT / "build/gpu-report/cuda"
    pinned = f"ggml-python=={importlib.metadata.version('ggml-python')}"
    download = ("download", "--quiet", "--no-deps", "--no-build-isolation", "--no-binary=ggml-python", pinned)
    subprocess.run([sys.executable, "-m", "pip", *download], cwd=temporary, check=True)
    subprocess.run(
        [sys.executable, "-m", "gpu_host.build", "ggml", "cuda", *temporary.glob("*.tar.gz"), folder],
        cwd=ROOT / "scripts",
        env=os.environ | {"CMAKE_ARGS": "-DCMAKE_CUDA_ARCHITECTURES=90-real"},
        check=True,
    )
    stand_in = temporary / "stand_in.so"
    flags = ("-shared", "-Xcompiler=-fPIC", "-cudart=none", "-std=c++17")
    subprocess.run(["nvcc", *flags, "-o", stand_in, HERE / "cuda_stand_in.cpp"], check=True)
    environment = os.environ | {
        "LD_PRELOAD": str(stand_in),
        "LD_LIBRARY_PATH": str(folder / "site/ggml/lib"),
        "PYTHONPATH": str(HERE.parent),
        "GGML_PARITY_FORCE_FLASH": "1",  # the probes get no answer here
    }
    return lambda *words, **more: subprocess.run(
        [sys.executable, *words], env=environment | more, capture_output=True, text=True
    )


@pytest.fixture
def launches(on_cuda, tmp_path):
    """What some statements launch, once `encoder` is loaded."""

    def launched(model, statements, flash=True, type="f16"):
        marked = "import ctypes; ctypes.CDLL(None).puts(b'loaded')\n"
        done = on_cuda("-c", LOAD.format(flash) + marked + statements, model.write(tmp_path / "m.gguf", type))
        assert done.returncode == 0, done.stderr
        return done.stdout.partition("loaded\n")[2].splitlines()

    return launched


def test_the_sources_that_are_compiled_hold_every_kernel_that_is_reached_and_none_is_the_softmax_that_races(
    on_cuda,
):
    done = on_cuda(HERE / "gpu_shapes.py", "cuda")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("flash=True") == 15
    for kernel in (
        "flash_attn_ext_f16",
        "mul_mat_q",
        "mul_mat_vec_q",
        "mul_mat_f",
        "cublasSgemm",
        "conv2d_dw",
    ):
        assert kernel in done.stdout
    assert "soft_max" not in done.stdout


@pytest.mark.parametrize("flash", [True, False])
@pytest.mark.parametrize(
    ("arch", "inputs"),
    [
        ("qwen3-asr", "features=[numpy.zeros((360_000 - 7, 28), 'f')], attention='windowed'"),  # an hour
        ("qwen3-asr", "features=[numpy.zeros((70_001, 28), 'f')]"),
        ("qwen3-embedding", "tokens=[[1] * 512] * 130"),
        ("qwen3-embedding", "tokens=[[1], [1, 2]] * 40_000"),
        ("sensevoice", "features=[numpy.zeros((500 + n, 140), 'f') for n in range(140)]"),
        ("funasr-nano", "features=[numpy.zeros((500 + n, 140), 'f') for n in range(140)]"),
        ("whisper", "features=[numpy.zeros((300, 20), 'f')] * 500"),
    ],
)
def test_inputs_of_over_65535_rows_stay_within_the_grid(arch, inputs, flash, launches):
    assert launches(card_sized(arch), f"encoder.run_batch({inputs})", flash)


def test_a_tensor_that_an_int_cannot_index_is_refused(on_cuda, tmp_path):
    path = card_sized("sensevoice", classes=25055).write(tmp_path / "m.gguf")
    done = on_cuda(
        "-c", LOAD.format(True) + "encoder.run_batch(features=[numpy.zeros((500, 140), 'f')] * 180)", path
    )
    assert "EngineError: this input needs a tensor of" in done.stderr


@pytest.mark.parametrize("arch", ["sensevoice", "qwen3-embedding"])
def test_a_block_takes_as_many_launches_for_16_lengths_as_for_2(arch, launches):
    counts = [
        len(launches(card_sized(arch), f"encoder.run_batch(**batch_of({arch!r}, numpy.linspace(3, 6, {n})))"))
        for n in (2, 16)
    ]
    assert counts[1] < 1.2 * counts[0]


def test_a_repeated_input_runs_as_one_cuda_graph(launches):
    statement = "for _ in range({}): encoder.run(**input_of('whisper', 1))"
    three, six = (launches(card_sized("whisper"), statement.format(n)) for n in (3, 6))
    assert six[len(three) :] == ["launch cudaGraphLaunch"] * 3


def test_an_abort_ends_with_cudas_own_reason(on_cuda, tmp_path):
    path = card_sized("whisper").write(tmp_path / "m.gguf")
    done = on_cuda(
        "-c", LOAD.format(True) + "encoder.run(**input_of('whisper', 1))", path, CUDA_STAND_IN_GRID="1"
    )
    assert done.returncode < 0
    assert "invalid configuration argument" in done.stderr.splitlines()[-1]
