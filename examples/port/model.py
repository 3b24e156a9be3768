"""The model to be ported: a convolution over features, and two blocks of attention."""

import torch
from torch import nn


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv1d(32, 64, 3, padding=1)
        block = {"dim_feedforward": 128, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.ModuleList(nn.TransformerEncoderLayer(64, 2, **block) for _ in range(2))
        self.norm = nn.LayerNorm(64)

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        x = self.conv(features).transpose(1, 2)
        for block in self.blocks:
            x = block(x)
        return self.norm(x)


def build() -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(0)  # load your weights in its place
    return Encoder(), torch.randn(1, 32, 50)
