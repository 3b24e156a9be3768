import torch
from torch import nn


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.cls, self.box = nn.Linear(8, 16), nn.Linear(16, 6), nn.Linear(16, 4)

    def forward(self, x):
        h = self.body(x).tanh()
        return {"logits": self.cls(h), "boxes": self.box(h).sigmoid()}


def build():
    model = Detector()
    for number, parameter in enumerate(model.parameters()):
        parameter.data = (torch.arange(parameter.numel()) + number).sin().reshape(parameter.shape) / 3
    return model, torch.arange(96).cos().reshape(12, 8)
