"""The weights and settings of a GGUF."""

import gguf
import numpy as np


class Model:
    def __init__(self, path):
        file = gguf.GGUFReader(path)
        self._fields, self._tensors = file.fields, {tensor.name: tensor for tensor in file.tensors}
        self.architecture = self["general.architecture"]

    def __getitem__(self, key):
        return self._fields[key].contents()

    def encoder(self, key):
        return self[f"stt.{self.architecture}.encoder.{key}"]

    def weight(self, name):
        """In float32, or None if the file has no such tensor."""
        if tensor := self._tensors.get(name):
            return np.asarray(gguf.dequantize(tensor.data, tensor.tensor_type), np.float32)
        return None
