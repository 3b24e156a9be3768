"""A small seeded language model, and its GGUF in llama.cpp's layout, with room for mistakes."""

import json

import gguf
import numpy as np
import torch
import transformers
from safetensors.numpy import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from parity.tokens.texts import TEXTS

TEMPLATE = "{% for m in messages %}<|s|>{{ m['role'] }}\n{{ m['content'] }}<|e|>\n{% endfor %}"
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}


def tokenizer_in(folder):
    """It splits as GPT-2's does."""
    own = Tokenizer(models.BPE())
    own.pre_tokenizer, own.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=512, special_tokens=["<|s|>", "<|e|>"], initial_alphabet=alphabet, show_progress=False
    )
    own.train_from_iterator([*TEXTS.values()] * 2, trainer)
    whole = transformers.PreTrainedTokenizerFast(
        tokenizer_object=own, bos_token="<|s|>", eos_token="<|e|>", chat_template=TEMPLATE
    )
    whole.save_pretrained(folder)
    return len(whole)


def seeded_model(folder, family="llama", **settings):
    settings = (
        SIZES
        | {"num_key_value_heads": 1, "head_dim": 32, "initializer_range": 0.1, "rms_norm_eps": 1e-5}
        | settings
    )
    config = transformers.AutoConfig.for_model(
        family, vocab_size=tokenizer_in(folder), bos_token_id=0, eos_token_id=1, **settings
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for vector in (each for each in model.parameters() if each.ndim == 1):
        vector += 0.1 * torch.randn_like(vector)
    model.save_pretrained(folder)
    return folder


def as_an_embedder(folder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    torch.manual_seed(1)
    after = [modules.Pooling(64, "mean"), modules.Normalize()]
    SentenceTransformer(modules=[modules.Transformer(str(folder)), *after]).save(str(folder / "embedder"))
    return folder / "embedder"


def write(
    folder, path, type="Q4_0", arch="llama", permuted=True, keys=None, change=lambda name, values: values
):
    config, own = (
        json.loads((folder / "config.json").read_text()),
        json.loads((folder / "tokenizer.json").read_text())["model"],
    )
    rope, tokens = config["rope_parameters"], sorted(own["vocab"], key=own["vocab"].get)
    settings = {
        "block_count": 2,
        "context_length": 1024,
        "embedding_length": 64,
        "feed_forward_length": 128,
        "attention.head_count": 2,
        "attention.head_count_kv": 1,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": float(rope["rope_theta"]),
        **(
            {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
            if "factor" in rope
            else {}
        ),
    }
    of_tokens = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": tokens,
        "token_type": [3, 3] + [1] * (len(tokens) - 2),
    }
    of_tokens |= {
        "merges": list(map(" ".join, own["merges"])),
        "bos_token_id": 0,
        "eos_token_id": 1,
        "add_bos_token": False,
    }
    metadata = {f"{arch}.{key}": value for key, value in settings.items()} | {
        "tokenizer.chat_template": TEMPLATE
    }
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in of_tokens.items()}
    writer, names = gguf.GGUFWriter(path, arch), gguf.get_tensor_name_map(gguf.MODEL_ARCH[arch.upper()], 2)
    for key, value in (
        metadata
        | {key: each(metadata[key]) if callable(each) else each for key, each in (keys or {}).items()}
    ).items():
        if value is not None:
            {
                bool: writer.add_bool,
                int: writer.add_uint32,
                float: writer.add_float32,
                str: writer.add_string,
                list: writer.add_array,
            }[value.__class__](key, value)
    for source, values in load_file(folder / "model.safetensors").items():
        name = names.get_name(source, (".weight",)) or names.get_name(f"model.{source}", (".weight",))
        if permuted and name.endswith(("attn_q.weight", "attn_k.weight")):
            values = values.reshape(-1, 2, 16, 64).swapaxes(1, 2).reshape(values.shape)
        if (values := change(name, values)) is not None:
            kind = gguf.GGMLQuantizationType[type if values.ndim == 2 else "F32"]
            writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
