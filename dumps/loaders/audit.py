"""Where the converter's reading of a source is not upstream's, in the parts that no tap shows."""

from __future__ import annotations

import contextlib
import importlib.util
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from dumps.loaders.configs import completed, funasr_paths, inside
from dumps.traced.tokenizer import Tokenizer
from dumps.upstream import present, require

if TYPE_CHECKING:
    from convert.checkpoint import Checkpoint

Disagreement = tuple[str, str]  # a tensor or a key, and what is wrong with it

# What a runtime does with each tensor of a decoder -> upstream's modules that do the same.
_ROLES = {
    "token_embd": "embed_tokens token_embedding",
    "pos_emb": "embed_positions positional_embedding",
    "output_norm": "norm",
    "final_norm": "layer_norm ln",
    "norm_attn": "input_layernorm",
    "norm_self": "self_attn_layer_norm attn_ln",
    "norm_cross": "encoder_attn_layer_norm cross_attn_ln",
    "norm_ffn": "post_attention_layernorm final_layer_norm mlp_ln",
    "ffn.fc1": "fc1 mlp.0",
    "ffn.fc2": "fc2 mlp.2",
    **{f"ffn.{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"attn.{part}": f"self_attn.{part}_proj" for part in "qkvo"},
    **{f"attn.{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{
        f"{role}.{part}": f"{transformers}.{part}_proj {openai}.{word}"
        for role, transformers, openai in (
            ("self_attn", "self_attn", "attn"),
            ("cross_attn", "encoder_attn", "cross_attn"),
        )
        for part, word in (("q", "query"), ("k", "key"), ("v", "value"), ("out", "out"))
    },
}
_OPTIONAL = (
    ("modules.json", "sentence_transformers", "the pooling"),
    ("configuration.json", "funasr", "the choice of files"),
)
_POOLING_TYPES = {"mean": 1, "cls": 2, "lasttoken": 3}  # llama.h


def weights(ours: Checkpoint, theirs: Checkpoint) -> Iterator[Disagreement]:
    for name, tensor in ours.tensors.items():
        other = theirs.tensors.get(name)
        if other is None or other.shape != tensor.shape:
            yield name, "is not among the tensors that upstream loads"
        elif other is not tensor:
            found, expected = tensor.read(), other.read()
            if not (differ := found != expected).any():
                continue
            found, expected = found[differ].astype(np.float64), expected[differ].astype(np.float64)
            # Both round a float64 sum once, so they differ only where that sum is all but a tie.
            step = {"bfloat16": 2.0**-7, "float16": 2.0**-10}.get(tensor.dtype, 2.0**-23)
            if differ.mean() > 0.01 or (np.abs(found - expected) > step * np.abs(expected) + 2.0**-24).any():
                yield name, f"is up to {np.abs(found - expected).max():.2g} away from what upstream loads"


def decoder_names(sources: Mapping[str, Sequence[str]]) -> Iterator[Disagreement]:
    """`sources` gives the checkpoint's tensors for each of the file's."""
    for name, (source, *_) in ((name, each) for name, each in sources.items() if name.startswith("dec.")):
        found = re.fullmatch(r"dec\.(?:\w+\.(\d+)\.)?(.+)\.(weight|bias)", name)
        modules = "|".join(map(re.escape, _ROLES.get(found[2], "").split())) if found else ""
        block = rf"(layers|blocks)\.{found[1]}\." if found and found[1] else ""
        leaf = r"\.bias" if name.endswith("bias") else r"(\.weight)?"
        if not modules or not re.search(rf"(decoder|model)\.{block}({modules}){leaf}$", source):
            yield name, f"is filled from {source}, which upstream uses for something else"


def settings(theirs: Checkpoint, metadata: Mapping[str, Any]) -> Iterator[Disagreement]:
    for key, expected in _expected(theirs, metadata).items():
        if metadata[key] != expected:
            yield key, f"is {metadata[key]!r}, but upstream reads {expected!r}"


def tokenizer(theirs: Checkpoint, arch: str) -> Tokenizer | None:
    """Upstream's, if the checkpoint has the files of a byte-level one, and it can load them as they are."""
    if not importlib.util.find_spec("transformers"):  # as in the light install
        return None
    import transformers

    folder = theirs.funasr_name("llm_conf", "init_param_path") or "Qwen3-0.6B"
    files = (
        theirs.side_file(f"{place}/{name}")
        for place in (folder, ".")
        for name in ("tokenizer.json", "vocab.json")
    )
    kind = transformers.WhisperTokenizer if arch == "whisper" else transformers.Qwen2Tokenizer
    with contextlib.suppress(Exception):  # transformers and tokenizers refuse a file in many ways
        found = Tokenizer(kind.from_pretrained(next(filter(None, files)).parent))
        return found if "\u0120" in found.vocabulary.values() else None
    return None


def trusted(checkpoint: Checkpoint) -> list[str]:
    """What an optional package would have checked."""
    return [
        f"{what}, as {package} is not installed"
        for file, package, what in _OPTIONAL
        if checkpoint.side_file(file) and not importlib.util.find_spec(package)
    ]


def _expected(theirs: Checkpoint, metadata: Mapping[str, Any]) -> dict[str, Any]:
    config = theirs.config
    if "stt.whisper.decoder.n_heads" in metadata:
        stated = config.get("dims", {}).get("n_text_head") or config.get("decoder_attention_heads")
        return {"stt.whisper.decoder.n_heads": stated or metadata["stt.whisper.decoder.d_model"] // 64}
    if "qwen3.pooling_type" in metadata and theirs.side_file("modules.json") and not trusted(theirs):
        return {"qwen3.pooling_type": _pooling_type(theirs)}
    decoder = next(
        (key.removesuffix("rope_theta") for key in metadata if key.endswith(".decoder.rope_theta")), None
    )
    if decoder is None:
        return {}

    from transformers import Qwen3Config

    expected = {}
    # Funasr keeps it in a folder.
    if (text := config.get("thinker_config", config).get("text_config")) is None:
        folder = inside(theirs, funasr_paths(theirs).get("llm_conf", {}).get("init_param_path"))
        name = f"{folder.name if folder else theirs.funasr_name('llm_conf', 'init_param_path') or 'Qwen3-0.6B'}/config.json"
        text = completed(theirs.side_json(name) or {}, (theirs.base and theirs.base.side_json(name)) or {})
        if "audio_adaptor_conf" in config:
            low_rate = config["audio_adaptor_conf"].get("use_low_frame_rate", False)
            expected["stt.funasr_nano.adaptor.use_low_frame_rate"] = low_rate
    stated = present(text, "rope_theta", "rms_norm_eps", "max_position_embeddings")
    if nested := present(text.get("rope_parameters"), "rope_theta"):
        stated["rope_parameters"] = nested
    loaded = Qwen3Config.from_dict(stated)
    return expected | {
        f"{decoder}rope_theta": loaded.rope_parameters["rope_theta"],
        f"{decoder}rms_norm_eps": loaded.rms_norm_eps,
        f"{decoder}max_position_embeddings": loaded.max_position_embeddings,
    }


def _pooling_type(theirs: Checkpoint) -> int | None:
    pooling = require("sentence_transformers.sentence_transformer.modules", "sentence-transformers").Pooling
    folder = next(side for side in theirs.sides if side.known(["*_Pooling/config.json"]))
    file = theirs.side_file("1_Pooling/config.json") or min(folder.known(["*_Pooling/config.json"]).values())
    stated = {"embedding_dimension": 1} | pooling.load_config(str(file.parent))
    return _POOLING_TYPES.get(pooling(**present(stated, "embedding_dimension", "pooling_mode")).pooling_mode)
