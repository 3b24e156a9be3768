"""RoPE that upstream spells out, with fewer heads for the keys: `python test_rotation.py INPUT MODES` is its port."""

import shlex
import sys
from pathlib import Path

import numpy as np
from small_port import Port

ROWS, HEAD = 12, 16
WEIGHTS = {
    name: np.float32(np.random.default_rng(heads).normal(0, 0.2, (heads * HEAD, 32)))
    for name, heads in (("q", 4), ("k", 1))
}


def build():
    import torch

    def rotated(x):
        angles = torch.arange(ROWS)[:, None] / 1e4 ** (torch.arange(0, HEAD, 2) / HEAD).repeat(2)
        return x * angles.cos() + torch.cat([-x[..., HEAD // 2 :], x[..., : HEAD // 2]], -1) * angles.sin()

    class Scores(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k = (torch.nn.Parameter(torch.tensor(each)) for each in WEIGHTS.values())

        def forward(self, x):
            q, k = ((x @ each.T).view(ROWS, -1, HEAD).transpose(0, 1) for each in (self.q, self.k))
            return (rotated(q) @ rotated(k).mT * 0.02).softmax(-1).reshape(-1, ROWS)

    return Scores(), torch.randn(ROWS, 32, generator=torch.Generator().manual_seed(0))


def judged(modes):
    import parity

    command = shlex.join(
        ["env", f"PYTHONPATH={Path(__file__).parents[1]}", sys.executable, __file__, "{input}", modes]
    )
    return parity.run(arch=f"{__file__}:build", capture=command, cause_budget=0.001, details=False)


def test_both_wrong_rotations_are_named():
    assert judged("22")
    lines = str(judged("00")).splitlines()
    assert any("does not rotate as upstream does" in line for line in lines)
    yours, other, upstream = (
        next(line for line in lines if line.lstrip().startswith(word))
        for word in ("yours", "and maybe", "upstream")
    )
    assert "[12, 1, 16]" in yours and "[12, 16]" in upstream and "[12, 4, 16]" in other


if __name__ == "__main__":
    (given,) = np.load(sys.argv[1]).values()
    port = Port(None, ["f32"])
    x, positions = port.tensor(given), port.tensor(np.arange(ROWS, dtype=np.int32))
    port.ggml.ggml_set_input(x)
    heads = (port.reshape_3d(port.times(each, x), HEAD, len(each) // HEAD, ROWS) for each in WEIGHTS.values())
    q, k = (
        port.permute(port.rope(each, positions, HEAD, int(mode)), 0, 2, 1, 3)
        for each, mode in zip(heads, sys.argv[2], strict=True)
    )
    port.computed(port.reshape_2d(port.soft_max(port.scale(port.mul_mat(k, q), 0.02)), ROWS, 4 * ROWS))
