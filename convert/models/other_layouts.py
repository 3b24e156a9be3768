"""Whisper as MLX, CTranslate2, SpeechBrain and ESPnet save it, put back into one of upstream's layouts."""

import re
from collections.abc import Callable

import numpy as np

from convert.checkpoint import ESPNET_WHISPER, Checkpoint
from convert.checkpoint.containers import Array, LazyTensor
from convert.checkpoint.settings import Settings
from convert.errors import ConvertError
from convert.models import log_mel

_ORIGINAL = "Pass the checkpoint that it was made from."
# CTranslate2's name -> transformers', in this order.
_CTRANSLATE2 = {
    r"^(encoder|decoder)/": r"model.\1/",
    r"/layer_(\d+)": r"/layers/\1",
    "self_attention/layer_norm": "self_attn_layer_norm",
    "attention/layer_norm": "encoder_attn_layer_norm",
    "ffn/layer_norm": "final_layer_norm",
    "self_attention/linear_0": "self_attn/qkv_proj",
    "self_attention/linear_1": "self_attn/out_proj",
    "attention/linear_0": "encoder_attn/q_proj",
    "attention/linear_1": "encoder_attn/kv_proj",
    "attention/linear_2": "encoder_attn/out_proj",
    "ffn/linear_0": "fc1",
    "ffn/linear_1": "fc2",
    "position_encodings/encodings": "embed_positions/weight",
    "/embeddings/": "/embed_tokens/",
    "model.decoder/projection": "proj_out",
    "gamma$": "weight",
    "beta$": "bias",
    "/": ".",
}
# Its settings are scalar tensors. These are Whisper's; any other must be zero.
_CTRANSLATE2_SETTINGS = {"activation": 3, "pre_norm": 1}
_CTRANSLATE2_HARMLESS = ("num_heads", "alignment_layer", "alignment_heads")


def translate(checkpoint: Checkpoint) -> None:
    names = checkpoint.names
    if checkpoint.maker == "CTranslate2":
        _from_ctranslate2(checkpoint)
    elif "encoder.blocks.0.mlp1.weight" in names:
        _from_mlx(checkpoint)
    elif any(name.endswith(ESPNET_WHISPER) for name in names):
        _from_espnet(checkpoint)
    elif filters := next((name for name in names if name.rpartition(".")[2] == "_mel_filters"), None):
        _from_speechbrain(checkpoint, filters)
    elif checkpoint.maker and any(len(tensor.shape) > 2 for tensor in checkpoint.tensors.values()):
        raise ConvertError(
            f"{checkpoint.label} was saved by MLX, which lays convolutions out in its own way, and only "
            f"mlx-whisper's models are read. {_ORIGINAL}"
        )
    else:
        checkpoint.maker = None  # MLX leaves a text model as it is


def _changed(tensor: LazyTensor, shape: tuple[int, ...], change: Callable[[Array], Array]) -> LazyTensor:
    return LazyTensor(shape, tensor.dtype, lambda: np.ascontiguousarray(change(tensor.read())))


def _rows(tensor: LazyTensor, start: int, count: int) -> LazyTensor:
    return _changed(tensor, (count, *tensor.shape[1:]), lambda values: values[start : start + count])


def _from_mlx(checkpoint: Checkpoint) -> None:
    checkpoint.maker = "MLX"
    checkpoint.rename(lambda name: name.replace(".mlp1.", ".mlp.0.").replace(".mlp2.", ".mlp.2."))
    checkpoint.tensors.pop("alignment_heads", None)  # for word timestamps
    for name, tensor in checkpoint.tensors.items():
        if len(tensor.shape) == 3:  # [out, kernel, in]
            out, kernel, inputs = tensor.shape
            checkpoint.tensors[name] = _changed(
                tensor, (out, inputs, kernel), lambda values: values.swapaxes(1, 2)
            )
    checkpoint.config = {"dims": checkpoint.config.get("dims") or checkpoint.config}
    rows = Settings.of(checkpoint).section("dims").size("n_audio_ctx", default=1500)
    width = max(checkpoint.shape("encoder.conv1.weight")[:1], default=0)
    if rows > 1 << 16:
        dims = Settings.of(checkpoint).section("dims")
        raise dims.refuse("n_audio_ctx", "no Whisper is that long. Correct it.")
    # MLX computes this table, and stores none.
    table = LazyTensor((rows, width), "float32", lambda: log_mel.sinusoids(rows, width).astype(np.float32))
    checkpoint.tensors.setdefault("encoder.positional_embedding", table)


def _from_ctranslate2(checkpoint: Checkpoint) -> None:
    shapeless = [name for name in checkpoint.names if not checkpoint.shape(name)]
    scalars = {name: checkpoint.tensors.pop(name).read().item() for name in shapeless}
    for name, value in scalars.items():
        key = name.rpartition("/")[2]
        if key not in _CTRANSLATE2_HARMLESS and value != _CTRANSLATE2_SETTINGS.get(key, 0):
            raise ConvertError(
                f"{checkpoint.label}: its CTranslate2 model has {name} = {value}, unlike Whisper. {_ORIGINAL}"
            )

    def renamed(name: str) -> str:
        for theirs, ours in _CTRANSLATE2.items():
            name = re.sub(theirs, ours, name)
        return name

    checkpoint.rename(renamed)
    for name in checkpoint.names:
        if fused := re.search(r"\.(q?kv)_proj\.", name):
            whole = checkpoint.tensors.pop(name)
            count = whole.shape[0] // len(fused[1])
            for index, part in enumerate(fused[1]):
                # It moves a query's scores all alike, so it has no effect.
                if (part, name[-4:]) != ("k", "bias"):
                    checkpoint.tensors[name.replace(fused[0], f".{part}_proj.")] = _rows(
                        whole, index * count, count
                    )
    stored = checkpoint.config
    checkpoint.config = {
        f"{side}_attention_heads": scalars.get(f"{side}/num_heads") for side in ("encoder", "decoder")
    }
    checkpoint.config["suppress_tokens"] = stored.get("suppress_ids")
    checkpoint.config["begin_suppress_tokens"] = stored.get("suppress_ids_begin")


def _from_espnet(checkpoint: Checkpoint) -> None:
    checkpoint.maker = "ESPnet"
    checkpoint.rename(lambda name: re.sub(r"(en|de)coder\.\1coders\.", r"\1coder.", name))
    checkpoint.tensors = {
        name: t for name, t in checkpoint.tensors.items() if not re.search(r"\bctc\.", name)
    }
    checkpoint.note(
        "the file runs as Whisper does, padded to its window and with no CTC branch; ESPnet's config.yaml is not read"
    )


def _from_speechbrain(checkpoint: Checkpoint, name: str) -> None:
    checkpoint.maker = "SpeechBrain"
    stored = checkpoint.tensors.pop(name).read().astype(np.float32)
    stored = stored.T if stored.shape[:1] == (log_mel.FFT // 2 + 1,) else stored
    fits = stored.shape[1:] == (log_mel.FFT // 2 + 1,) and 0 < len(stored) <= 512
    if not fits or not np.allclose(stored, log_mel.filterbank(len(stored)), rtol=2**-7, atol=1e-6):
        raise ConvertError(
            f"{checkpoint.label}: SpeechBrain's {name} is not Whisper's filterbank, and no other can be converted. "
            "Use a model that was trained with the standard front end."
        )
    checkpoint.config.pop("speechbrain_interface", None)
