"""Recognises checkpoints whose weights are already quantized, before their shapes are mistaken for damage."""

import math
import re

from convert.checkpoint import Checkpoint
from convert.errors import ConvertError

# The tool, by the tensors that it keeps beside each weight.
_SIGNS = {
    "bitsandbytes": r"\.(absmax|SCB|quant_map|quant_state\.\w+)$",
    "GPTQ or AWQ": r"\.(qweight|qzeros)$",
    "MLX": r"\.(scales|biases)$",
    "CTranslate2": r"/weight_scale$",
    "HQQ": r"\.W_q$",
    "compressed-tensors or FP8": r"\.weight_(packed|scale|scale_inv)$",
    "quanto": r"\.weight\._(data|scale)\b",
    "PyTorch's quantize_dynamic": r"\.zero_point$",
}


def refuse_packed(checkpoint: Checkpoint) -> None:
    for tool, sign in _SIGNS.items():
        if name := next((name for name in checkpoint.names if re.search(sign, name)), None):
            declared = checkpoint.config.get("quantization_config")
            method = declared.get("quant_method") if isinstance(declared, dict) else None
            integers = (tensor for tensor in checkpoint.tensors.values() if "int" in tensor.dtype)
            packed = max(integers, key=lambda tensor: math.prod(tensor.shape), default=None)
            raise ConvertError(
                f"{checkpoint.label} is already quantized, by {method or tool!s:.40}"
                f"{f' into {packed.dtype}' if packed else ''} (it holds {name}). "
                "Pass the floating-point checkpoint that it was made from, and choose a --type."
            )
