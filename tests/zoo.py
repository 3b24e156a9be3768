"""Small modules that spell the same few operations in many ways, and engines made from copies of them."""

import copy
import math
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

from dumps.traced import nested

WIDTH, HEADS, ROWS = 32, 4, 24


def matrix(*shape):
    return nn.Parameter(torch.randn(*shape) / math.sqrt(shape[0]))


class Stack(nn.Module):
    def __init__(self, block, count=3):
        super().__init__()
        self.embed = nn.Linear(12, WIDTH)
        self.layers = nn.ModuleList(block() for _ in range(count))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x):
        x = self.embed(x)
        for layer in self.layers:
            x = layer(x)
        return self.norm(x)


class Spelled(nn.Module):
    """A block with no module in it, and no function but arithmetic."""

    eps, scale, cubic = 1e-5, (WIDTH // HEADS) ** -0.5, 0.044715

    def __init__(self):
        super().__init__()
        self.qkv, self.out = matrix(WIDTH, 3 * WIDTH), matrix(WIDTH, WIDTH)
        self.up, self.down = matrix(WIDTH, 64), matrix(64, WIDTH)
        self.gain, self.shift, self.rms_gain = (nn.Parameter(torch.rand(WIDTH) + 0.5) for _ in range(3))
        self.up_bias, self.down_bias = nn.Parameter(torch.randn(64)), nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        mean = x.mean(-1, keepdim=True)
        h = (x - mean) / torch.sqrt(((x - mean) ** 2).mean(-1, keepdim=True) + self.eps)
        q, k, v = ((h * self.gain + self.shift) @ self.qkv).view(*x.shape[:2], 3, HEADS, -1).unbind(2)
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * self.scale
        scores = scores.masked_fill(torch.ones(x.shape[1], x.shape[1]).triu(1).bool(), -math.inf)
        mixed = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)
        x = x + torch.einsum("btd,de->bte", mixed.flatten(2), self.out)
        h = x.float()
        h = self.rms_gain * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(x)
        h = h @ self.up + self.up_bias
        h = 0.5 * h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + self.cubic * h**3)))
        return x + torch.addmm(self.down_bias, h.flatten(0, 1), self.down).view_as(x)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, 64), matrix(WIDTH, 64)
        self.conv = nn.utils.parametrizations.weight_norm(
            nn.Conv1d(WIDTH, WIDTH, 4, padding="same", groups=4)
        )

    def forward(self, x):
        x = x + self.conv(x.transpose(1, 2)).transpose(1, 2)
        h = self.up(self.norm(x))
        x += functional.linear(h * torch.sigmoid(h), weight=self.down)
        return x


def torch_layer(**more):
    return nn.TransformerEncoderLayer(WIDTH, HEADS, 64, batch_first=True, **more)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)

    def forward(self, x):
        return x + self.attention(x, x, x)[0]


class Outside(Stack):
    """The residual connections are not in the blocks."""

    def __init__(self):
        super().__init__(lambda: nn.Sequential(nn.Linear(WIDTH, 64), nn.GELU(), nn.Linear(64, WIDTH)))

    def forward(self, x):
        x = self.embed(x)
        for layer in self.layers:
            x = x + layer(x)
        return self.norm(x)


class Convolving(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1) for _ in range(2))
        self.batch, self.group, self.relu = (
            nn.BatchNorm2d(width),
            nn.GroupNorm(2, width),
            nn.ReLU(inplace=True),
        )
        self.batch.running_mean.normal_(), self.batch.running_var.uniform_(0.5, 2)

    def forward(self, x):
        h = self.group(self.conv2(self.relu(self.batch(self.conv1(x)))))
        h += x
        return self.relu(h)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.down = nn.Conv2d(3, 8, 3, padding=1), nn.Conv2d(8, 16, 3, 2, 1)
        self.layers = nn.Sequential(Convolving(16), Convolving(16))
        self.up, self.head = nn.ConvTranspose2d(16, 8, 2, 2), nn.Conv2d(16, 2, 1)

    def forward(self, image):
        skip = self.stem(image)
        return self.head(torch.cat([self.up(self.layers(self.down(skip))), skip], 1))


@dataclass
class Decoded:
    logits: torch.Tensor
    summary: torch.Tensor
    length: int


class Translator(nn.Module):
    """Several inputs, cross-attention, a module that is called twice, tied weights and a dataclass."""

    def __init__(self):
        super().__init__()
        self.embed, self.positions = nn.Embedding(50, WIDTH), nn.Parameter(torch.randn(64, WIDTH))
        self.encoder = nn.ModuleList(torch_layer() for _ in range(2))
        self.layers = nn.ModuleList(
            nn.TransformerDecoderLayer(WIDTH, HEADS, 64, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 50, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, source, target, causal=False):
        memory = self.embed(source) + self.positions[: source.shape[1]]
        for layer in self.encoder:
            memory = layer(memory)
        x = self.embed(target) + self.positions[: target.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1], dtype=x.dtype) if causal else None
        for layer in self.layers:
            x = layer(x, memory, tgt_mask=mask)
        return Decoded(self.head(x), x.abs().mean(), x.shape[1])


class Experts(nn.Module):
    """Its values decide which of its modules run."""

    def __init__(self):
        super().__init__()
        self.router, self.experts = (
            nn.Linear(WIDTH, 3),
            nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3)),
        )

    def forward(self, x):
        choice, added = self.router(x).argmax(-1), torch.zeros_like(x)
        for number in choice.unique().tolist():
            added[choice == number] = self.experts[number](x[choice == number])
        return x + added


def frames(batch=1):
    return (torch.randn(batch, ROWS, 12),)


MODELS = {
    "spelled": lambda: (Stack(Spelled), frames(2)),
    "functional": lambda: (Stack(Functional), frames()),
    "post-norm": lambda: (Stack(torch_layer), frames()),
    "pre-norm": lambda: (Stack(lambda: torch_layer(norm_first=True, activation="gelu")), frames(2)),
    "attending": lambda: (Stack(Attending), frames()),
    "outside": lambda: (Outside(), frames()),
    "unet": lambda: (UNet(), (torch.randn(2, 3, 12, 12),)),
    "translator": lambda: (Translator(), (torch.randint(50, (1, ROWS)), torch.randint(50, (1, 17)), True)),
    "experts": lambda: (Stack(Experts), frames()),
}


def made(name):
    torch.manual_seed(0)
    module, inputs = MODELS[name]()
    return module.eval(), inputs


def first(result):
    if isinstance(result, tuple | list | dict):
        return first(next(iter(result.values() if isinstance(result, dict) else result)))
    return getattr(result, "logits", result)


def ported(module, inputs, names=None, dtype=torch.float32, change=lambda port: None):
    """The taps of a changed copy. `names` are modules; by default, the blocks."""
    port, taps = copy.deepcopy(module).to(dtype), {}
    with torch.no_grad():
        change(port)
        for name, each in port.named_modules():
            if name in names if names is not None else name.rpartition(".")[0] in ("layers", "encoder"):
                each.register_forward_hook(lambda _, __, y, name=name: taps.update({name: first(y).clone()}))

        def cast(x):
            return x.to(dtype) if isinstance(x, torch.Tensor) and x.is_floating_point() else x

        args, keywords = ((), inputs) if isinstance(inputs, dict) else (inputs, {})
        result = port(*map(cast, args), **{name: cast(x) for name, x in keywords.items()})
    others = {
        name: value for name, value in nested.named_arrays({"output": result}) if value is not first(result)
    }
    return taps | others | {"output": first(result)}


def faint(name):
    """The middle block adds a hundredth of what it did, which is under the limit of the stream at bf16."""
    module, inputs = made(name)
    last = module.layers[1][2] if name == "outside" else module.layers[1].attention.out_proj
    with torch.no_grad():
        last.weight *= 0.01
        last.bias *= 0.01
    path = next(path for path, each in module.named_modules() if each is last)

    def skip(port):
        port.get_submodule(path).weight.zero_(), port.get_submodule(path).bias.zero_()

    return module, inputs, skip
