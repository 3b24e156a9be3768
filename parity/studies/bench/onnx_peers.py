"""The peers that read an ONNX file, each quantized by its own tool."""

import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from dumps.format import Array
from parity.cache import Cache
from parity.studies.bench.export import exported, made_once, require
from parity.studies.bench.peer import Peer, first_of
from parity.studies.bench.work import Work

_INT8 = "int8"


def _for_onnxruntime(work: Work, out: Path, exact: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(exact, out, ["MatMul"], per_channel=True, use_external_data_format=True)


def _openvino() -> Any:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # a benchmark phones nobody
    import openvino

    return openvino


def _for_openvino(work: Work, out: Path, exact: Path) -> None:
    """It is calibrated on the very input that it is timed on, which flatters its error."""
    require("nncf")
    openvino = _openvino()
    import nncf

    model, inputs = openvino.Core().read_model(exact), nncf.Dataset([work.batched])
    quantized = nncf.quantize(model, inputs, model_type=nncf.ModelType.TRANSFORMER, subset_size=1)
    openvino.save_model(quantized, out, compress_to_fp16=False)


class _OnnxPeer(Peer):
    _quantizer: tuple[Callable[[Work, Path, Path], None], str]  # and the name of what it writes

    @classmethod
    def prepare(cls, work: Work, store: Cache) -> tuple[Any, ...]:
        arguments, exact = super().prepare(work, store), exported(work, store)
        return *arguments, made_once(*cls._quantizer, work, store, exact) if work.setting == _INT8 else exact


class OnnxRuntime(_OnnxPeer):
    name = package = "onnxruntime"
    _quantizer = _for_onnxruntime, "int8.onnx"

    @classmethod
    def settings(cls, work: Work) -> Sequence[str]:
        return ["f32", _INT8] if work.precision == "q8" else ["f32"]

    def __init__(self, work: Work, path: Path) -> None:
        import onnxruntime

        self.count_memory_from_here()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = work.threads
        self._session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
        self._feed, self._batch = {self._session.get_inputs()[0].name: work.batched}, work.batch

    def output(self) -> Array:
        return first_of(self._session.run(None, self._feed)[0], self._batch)


class OpenVino(_OnnxPeer):
    """Its default is bf16 on a processor that has it."""

    name = package = "openvino"
    _quantizer = _for_openvino, "int8.xml"

    @classmethod
    def settings(cls, work: Work) -> Sequence[str]:
        return {"bf16": ["default"], "q8": ["default", _INT8]}.get(work.precision, ["f32"])

    def __init__(self, work: Work, path: Path) -> None:
        openvino, hint = _openvino(), "INFERENCE_PRECISION_HINT"
        self.count_memory_from_here()
        settings = {"INFERENCE_NUM_THREADS": work.threads, "PERFORMANCE_HINT": "LATENCY"}
        held = {hint: "f32"} if work.setting == "f32" else {}
        model = openvino.Core().compile_model(str(path), "CPU", settings | held)
        self._setting = None if work.setting == _INT8 else model.get_property(hint).get_type_name()
        self._request, self._input, self._batch = model.create_infer_request(), work.batched, work.batch

    def output(self) -> Array:
        return first_of(self._request.infer([self._input])[0], self._batch)
