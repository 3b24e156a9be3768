"""All five encoders in float32 NumPy, front ends included. They share no code with the product.

    port = Port("model.gguf")
    taps = port.taps(source)  # 16 kHz samples (at most 30 s for Whisper), or token ids
    port.taps(source, rounding="q8", stored=True, variations=["sequential-sums"])
    port.taps(source, skip="block_2_out")  # one of port.blocks
    port.taps(source, attention="windowed")  # or language="zh", itn=True
    port.taps(source, Mistake(MISTAKES["tanh-gelu"]))  # a known fault, by its id, wherever it fits
    port.taps(source, Mistake({"epsilon": 1e-12}, at="block_1_out"))

`rounding` is one of ROUNDINGS, and rounds what enters products; with `stored`, each tap is rounded too. The weights
are the file's. VARIATIONS are other honest ways to compute the same thing.
"""

from .arithmetic import VARIATIONS, Arithmetic
from .encoders import ENCODERS
from .mistakes import MISTAKES
from .model import Model
from .rounding import ROUNDINGS
from .run import Mistake

__all__ = ["MISTAKES", "ROUNDINGS", "VARIATIONS", "Mistake", "Port"]


class Port:
    def __init__(self, path):
        self._model = Model(path)
        self._encoder = ENCODERS[self._model.architecture]
        self.blocks = list(self._encoder.blocks(self._model))

    def taps(self, source, *mistakes, rounding="f32", stored=False, variations=(), skip=None, **options):
        if skip not in (None, *self.blocks):
            raise ValueError(f"{skip} is not a block that can be skipped")
        run = self._encoder(self._model, Arithmetic(rounding, stored, variations), mistakes, skip)
        run.encode(source, **options)
        if unused := [name for mistake in mistakes for name in mistake.changes if name not in run.changed]:
            raise ValueError(f"the port never came to {unused}")
        return run.taps
