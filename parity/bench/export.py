"""The model as an ONNX file, for the peers that read one."""

import importlib.util
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

from convert.formats.onnx_format import Onnx
from parity import cache
from parity.bench.work import Work
from parity.engines.child import Child
from parity.errors import ParityError
from parity.models.file import ConvertedFile

_NAME = "encoder.onnx"


def require(package: str) -> None:
    if importlib.util.find_spec(package.replace("-", "_")) is None:
        raise ParityError("it is not installed")


def exported(work: Work, store: cache.Cache) -> Path:
    """Our own conversion where there is one, and else an export of upstream's model at this input's shape."""
    if (format := Onnx()).holds(work.reference.architecture.name):
        return ConvertedFile(format, replace(work.reference), "f32", store).path
    key = cache.key(
        ("dumps", "parity"), work.file.digest, work.start.shape, work.batch, work.reference.options
    )

    def fill(folder: Path) -> None:
        Child(_Export, work, folder / _NAME).close()

    return store.folder(key, fill, lambda folder: (folder / _NAME).is_file()) / _NAME


class _Export:
    """Runs in a child process, so that the exporter's memory and its failures stay there."""

    def __init__(self, work: Work, out: Path) -> None:
        require("onnx")
        import torch

        upstream = work.upstream()

        class Encoder(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = upstream.model

            def forward(self, features: torch.Tensor) -> Any:
                return upstream.forward(self.model, features, work.reference.options)

        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                Encoder().eval(), (torch.from_numpy(work.batched),), str(out), dynamo=False, opset_version=20
            )
