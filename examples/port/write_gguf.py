"""python write_gguf.py OUT [F32|F16|Q8_0|Q4_0]"""

import sys

import gguf
from model import build

stored = gguf.GGMLQuantizationType[sys.argv[2] if sys.argv[2:] else "F32"]
writer = gguf.GGUFWriter(sys.argv[1], "encoder")
for name, tensor in build()[0].state_dict().items():
    kind = stored if tensor.ndim == 2 else gguf.GGMLQuantizationType.F32
    writer.add_tensor(name, gguf.quantize(tensor.numpy(), kind), raw_dtype=kind)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
