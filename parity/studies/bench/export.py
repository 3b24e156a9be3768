"""The model in the files that peers read."""

import importlib.util
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from convert.formats.onnx_format import Onnx
from parity import cache
from parity.engines.child import Child
from parity.errors import ParityError
from parity.studies.bench.work import Work


def require(package: str) -> None:
    if importlib.util.find_spec(package.replace("-", "_")) is None:
        raise ParityError("it is not installed")


def exported(work: Work, store: cache.Cache) -> Path:
    """Our own conversion where there is one, and else an export of upstream's model at this input's shape."""
    if (format := Onnx()).holds(work.reference.architecture.name):
        return replace(work.reference).convert(format, "f32", store).path
    return made_once(_Export, "encoder.onnx", work, store)


def made_once(maker: Callable[..., object], name: str, work: Work, store: cache.Cache, *more: object) -> Path:
    """`maker` runs in a child process, so that its memory and its failures stay there."""
    key = cache.key(
        ("dumps", "parity"), name, work.file.digest, work.clip.digest, work.batch, work.reference.options
    )

    def fill(folder: Path) -> None:
        Child(maker, work, folder / name, *more, timeout=work.timeout).close()

    return store.folder(key, fill, lambda folder: (folder / name).is_file()) / name


class _Export:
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
