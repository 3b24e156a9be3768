"""Upstream's encoder as an ONNX file of fixed shape, for the peers that read one."""

import warnings
from pathlib import Path
from typing import Any

from parity.bench.peers import Work, require, upstream_model


class Export:
    """Runs in a child process, so that the exporter's memory and its failures stay there."""

    def __init__(self, work: Work, gguf: Path, out: Path) -> None:
        require("onnx")
        import torch

        upstream = upstream_model(work.job, gguf)

        class Encoder(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                self.model = upstream.model

            def forward(self, features: torch.Tensor) -> Any:
                return upstream.forward(self.model, features, work.job.options)

        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                Encoder().eval(), (torch.from_numpy(work.batched),), str(out), dynamo=False, opset_version=20
            )
