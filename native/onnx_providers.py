"""Chooses ONNX Runtime's execution provider, and says why each earlier one was passed over."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from native.errors import EngineError

TENSORRT, CUDA, CPU = "TensorrtExecutionProvider", "CUDAExecutionProvider", "CPUExecutionProvider"
ORDER = {"tensorrt": TENSORRT, "cuda": CUDA, "cpu": CPU}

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


def options(provider: str, model: Path, device_id: int) -> Providers:
    """The provider with its options, then those that take the nodes which it cannot run."""
    device = {"device_id": str(device_id)}
    tensorrt = {
        "trt_fp16_enable": "False",  # the norms overflow in f16
        "trt_engine_cache_enable": "True",
        # A cached engine holds the weights, and ONNX Runtime would reuse it after the model is rewritten.
        "trt_engine_cache_path": f"{model}.trt-{model.stat().st_mtime_ns:x}",
        "trt_max_workspace_size": str(2 << 30),
    }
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
