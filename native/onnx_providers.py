"""Chooses ONNX Runtime's execution provider, and says why each earlier one was passed over."""

import contextlib
import io
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from native.errors import EngineError

TENSORRT, CUDA, CPU = "TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"
ORDER = {"tensorrt": TENSORRT, "cuda": CUDA, "cpu": CPU}
# TensorRT builds an engine for a range of lengths, which takes minutes. The range starts as 1 to this.
FIRST_LONGEST = 2048
_USUAL_LENGTH = 128

Providers = list[tuple[str, dict[str, str]]]


def runtime() -> Any:
    try:
        import onnxruntime
    except ImportError:
        raise EngineError("this engine needs onnxruntime. Run: pip install onnxruntime") from None
    return onnxruntime


def reason(error: Exception) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__


def candidates(provider: str | None) -> list[str]:
    if provider is None:
        return list(ORDER.values())
    for short, full in ORDER.items():
        if provider.lower() in (short, full.lower()):
            return [full]
    raise EngineError(f"there is no provider {provider!r}. Choose one of {', '.join(ORDER)}.")


def load_gpu_libraries() -> None:
    """CUDA and cuDNN from pip's packages, which the system's loader does not find."""
    with contextlib.redirect_stdout(io.StringIO()):  # it prints what is missing; the provider then says so
        runtime().preload_dlls()


def tensorrt_options(
    model: Path, shapes: Mapping[str, Sequence[int]], longest: int, tapped: bool
) -> dict[str, str]:
    """`shapes` is each input's, with 0 for a free axis."""

    def profile(length: int) -> str:
        dynamic = ((name, shape) for name, shape in shapes.items() if not all(shape))
        return ",".join(f"{name}:{shape[0] or 1}x{shape[-1] or length}" for name, shape in dynamic)

    return {
        "trt_fp16_enable": "False",  # the norms overflow in f16
        "trt_engine_cache_enable": "True",
        # A cached engine holds the weights, and ONNX Runtime would reuse it after the model is rewritten.
        "trt_engine_cache_path": f"{model}.trt-{model.stat().st_mtime_ns:x}-{longest}{'-taps' * tapped}",
        "trt_max_workspace_size": str(2 << 30),
        "trt_profile_min_shapes": profile(1),
        "trt_profile_opt_shapes": profile(_USUAL_LENGTH),
        "trt_profile_max_shapes": profile(longest),
    }


def options(provider: str, device_id: int, tensorrt: dict[str, str]) -> Providers:
    """The provider with its options, then those that take the nodes which it cannot run."""
    device = {"device_id": str(device_id)}
    chain = [(TENSORRT, device | tensorrt), (CUDA, device | {"use_tf32": "0"}), (CPU, {})]
    available = runtime().get_available_providers()
    return [entry for entry in chain[list(ORDER.values()).index(provider) :] if entry[0] in available]


def first_working(names: list[str], start: Callable[[str], Any]) -> tuple[str | None, Any, dict[str, str]]:
    """The first provider for which `start` gives a session that really uses it, and why the others did not."""
    skipped = {}
    for name in names:
        if name not in runtime().get_available_providers():
            skipped[name] = "it is not in this build of onnxruntime (onnxruntime-gpu has it)"
            continue
        try:
            session = start(name)
        except Exception as error:  # ONNX Runtime's errors share no other base
            skipped[name] = reason(error)
            continue
        if session.get_providers()[0] == name:
            return name, session, skipped
        skipped[name] = "onnxruntime could not load it; its libraries or its device may be missing"
    return None, None, skipped
