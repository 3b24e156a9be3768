"""The forms that checkpoints come in, each built from a seeded one.

`build(arch, name, folder)` gives a source that must convert to the same tensors as its `clean` source.
`CASES` lists every (arch, name). Nothing here uses the converter's readers or name maps.
"""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
import yaml

from convert import seeded

ALL = ("whisper", "qwen3-asr", "sensevoice", "funasr-nano", "qwen3-embedding")
FUNASR = ("sensevoice", "funasr-nano")
HUGGING_FACE = ("whisper", "qwen3-asr", "qwen3-embedding")
BPE = (*HUGGING_FACE, "funasr-nano")
TIED = {
    "whisper": ("model.decoder.embed_tokens.weight", "proj_out.weight"),
    "qwen3-asr": ("thinker.model.embed_tokens.weight", "thinker.lm_head.weight"),
    "funasr-nano": ("llm.model.embed_tokens.weight", "llm.lm_head.weight"),
    "qwen3-embedding": ("embed_tokens.weight", "lm_head.weight"),
}
# A linear layer of each encoder.
LINEAR = {
    "whisper": "model.encoder.layers.1.self_attn.q_proj",
    "qwen3-asr": "thinker.audio_tower.layers.1.self_attn.q_proj",
    "sensevoice": "encoder.encoders.1.feed_forward.w_1",
    "funasr-nano": "audio_encoder.encoders.1.feed_forward.w_1",
    "qwen3-embedding": "layers.1.self_attn.q_proj",
}
TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "tokenizer_config.json", "*.model")


@dataclass
class Variant:
    arch: str
    folder: Path  # starts as a copy of the seeded checkpoint
    source: Path
    clean: Path
    base: Path | None = None

    @classmethod
    def copy(cls, arch, folder):
        clean = seeded.folder(arch, "seeded")
        shutil.copytree(clean, folder)
        return cls(arch, folder, folder, clean)

    @property
    def weights(self):
        return self.folder / ("model.pt" if self.arch in FUNASR else "model.safetensors")

    @property
    def text_folder(self):
        return self.folder / "Qwen3-0.6B" if self.arch == "funasr-nano" else self.folder

    def take(self):
        """Remove the weight file, and return its tensors."""
        if self.arch in FUNASR:
            state = torch.load(self.weights, weights_only=True)
            state = state.get("state_dict", state)
        else:
            state = safetensors.torch.load_file(self.weights)
        state = {name: tensor.clone() for name, tensor in state.items()}
        self.weights.unlink()
        return state

    def put(self, state, name=None):
        path = self.folder / name if name else self.weights
        if path.suffix == ".safetensors":
            safetensors.torch.save_file({name: tensor.contiguous() for name, tensor in state.items()}, path)
        else:
            torch.save(state, path)
        return path

    def rename(self, new_name):
        self.put({new_name(name): tensor for name, tensor in self.take().items()})

    def remove(self, *patterns):
        for pattern in patterns:
            for path in self.folder.rglob(pattern):
                path.unlink()

    def edit(self, change, name=None):
        """Change a JSON or YAML side file, by default the config, in place."""
        path = self.folder / (name or ("config.yaml" if self.arch in FUNASR else "config.json"))
        load, dump = (yaml.safe_load, yaml.safe_dump) if path.suffix == ".yaml" else (json.loads, json.dumps)
        content = load(path.read_text(encoding="utf-8"))
        change(content)
        path.write_text(dump(content), encoding="utf-8")

    def shard(self, pattern="model-{:05}-of-00003.safetensors", index="model.safetensors.index.json"):
        state, placed = self.take(), {}
        for number in range(3):
            part = dict(list(state.items())[number::3])
            placed |= dict.fromkeys(part, self.put(part, pattern.format(number + 1)).name)
        (self.folder / index).write_text(json.dumps({"metadata": {}, "weight_map": placed}), encoding="utf-8")

    def keep_as_clean(self):
        """What has been changed so far changed the model, so it becomes the one to compare with."""
        self.clean = shutil.copytree(self.folder, self.folder.with_name(f"{self.folder.name}-clean"))


BUILDERS = {}
CASES = []


def variant(*archs):
    def register(builder):
        BUILDERS[builder.__name__] = builder
        CASES.extend((arch, builder.__name__) for arch in archs)
        return builder

    return register


def build(arch, name, folder):
    made = Variant.copy(arch, Path(folder) / "model")
    BUILDERS[name](made)
    return made


# Containers


@variant(*ALL)
def sharded_safetensors(v):
    v.shard()


@variant("whisper")
def shards_without_an_index(v):
    v.shard()
    v.remove("*.index.json")


@variant("whisper")
def other_shards_beside_the_weights(v):
    v.put({"stray": torch.zeros(1)}, "model.fp32-00001-of-00002.safetensors")


@variant(*HUGGING_FACE)
def pytorch_model_bin(v):
    v.put(v.take(), "pytorch_model.bin")


@variant("whisper")
def sharded_pytorch_model_bin(v):
    v.shard("pytorch_model-{:05}-of-00003.bin", "pytorch_model.bin.index.json")


@variant("whisper", "sensevoice")
def legacy_pickle(v):
    torch.save(v.take(), v.folder / "model.pt", _use_new_zipfile_serialization=False)


@variant(*ALL)
def pt_without_a_wrapper_key(v):
    v.source = v.put(v.take(), "tuned.pt")


@variant(*ALL)
def pt_with_training_state(v):
    state = {"state_dict": v.take(), "optimizer": {"state": {0: torch.zeros(3)}}, "epoch": 3}
    v.source = v.put(state, "model.pt.ep3")


@variant("whisper", "sensevoice")
def pt_with_nested_wrapper_keys(v):
    v.put({"model_state_dict": {"model": v.take()}}, "model.pt")


@variant(*FUNASR)
def deepspeed_folder(v):
    state = v.take()
    v.weights.mkdir()
    v.put({"module": state, "global_steps": 5}, "model.pt/mp_rank_00_model_states.pt")


@variant(*HUGGING_FACE)
def trainer_checkpoint(v):
    v.source = v.folder / "checkpoint-500"
    v.source.mkdir()
    for name in ("model.safetensors", "config.json"):
        (v.folder / name).rename(v.source / name)
    for name in ("optimizer.pt", "scheduler.pt", "rng_state.pth", "training_args.bin"):
        torch.save({"step": torch.zeros(1)}, v.source / name)


@variant(*ALL)
def hub_cache_snapshot(v):
    v.shard()
    home = v.folder.with_name("models--owner--name")
    v.source = home / "snapshots" / "0123abcd"
    (home / "blobs").mkdir(parents=True)
    for number, path in enumerate(sorted(path for path in v.folder.rglob("*") if path.is_file())):
        link = v.source / path.relative_to(v.folder)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path.rename(home / "blobs" / str(number)))
    (home / "refs").mkdir()
    (home / "refs" / "main").write_text(v.source.name)


@variant("whisper")
def hub_cache_root(v):
    hub_cache_snapshot(v)
    v.source = v.source.parent.parent


# Names and layouts

OPENAI_NAMES = {
    r"^model\.": "",
    r"\.layers\.": ".blocks.",
    r"embed_positions\.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
    r"encoder\.layer_norm": "encoder.ln_post",
    r"decoder\.layer_norm": "decoder.ln",
    "self_attn_layer_norm": "attn_ln",
    "encoder_attn_layer_norm": "cross_attn_ln",
    "final_layer_norm": "mlp_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    "q_proj": "query",
    "k_proj": "key",
    "v_proj": "value",
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
}


def renamed(state, table):
    for pattern, replacement in table.items():
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return state


def write_openai_pt(folder, path):
    """A Hugging Face Whisper folder as an openai-whisper checkpoint."""
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    dims = {"n_mels": config["num_mel_bins"], "n_vocab": config["vocab_size"]}
    for ours, side, span in (("audio", "encoder", "source"), ("text", "decoder", "target")):
        dims[f"n_{ours}_ctx"] = config[f"max_{span}_positions"]
        dims[f"n_{ours}_state"] = config["d_model"]
        dims[f"n_{ours}_head"] = config[f"{side}_attention_heads"]
        dims[f"n_{ours}_layer"] = config[f"{side}_layers"]
    state = renamed(safetensors.torch.load_file(folder / "model.safetensors"), OPENAI_NAMES)
    torch.save({"dims": dims, "model_state_dict": state}, path)
    return path


@variant("whisper")
def openai_pt(v):
    v.source = write_openai_pt(v.folder, v.folder / "seeded.pt")
    v.remove("model.safetensors", "config.json")


@variant("whisper")
def openai_names_without_dims(v):
    v.source = v.put(renamed(v.take(), OPENAI_NAMES), "tuned.pt")
    v.remove("config.json")


@variant("qwen3-asr")
def qwen3_asr_transformers_layout(v):
    table = {
        r"thinker\.audio_tower\.proj": "model.multi_modal_projector.linear_",
        r"thinker\.model\.": "model.language_model.",
        r"thinker\.": "model.",
    }
    state = v.take()
    del state["thinker.lm_head.weight"]
    v.put(renamed(state, table))

    def flatten(config):
        thinker = config.pop("thinker_config")
        audio, text = thinker["audio_config"], thinker["text_config"]
        del audio["max_source_positions"], audio["conv_chunksize"], text["rope_scaling"]
        audio |= {"model_type": "qwen3_asr_encoder", "max_position_embeddings": 13}
        text["rope_parameters"] = {"rope_theta": text.pop("rope_theta"), "rope_type": "default"}
        config |= {"audio_config": audio, "text_config": text, "audio_token_id": thinker["audio_token_id"]}

    v.edit(flatten)
    extractor = json.loads((v.folder / "preprocessor_config.json").read_text())
    extractor |= {"feature_extractor_type": "Qwen3ASRFeatureExtractor", "sampling_rate": 16000}
    extractor |= {"n_window": 50, "min_length": 8000}
    (v.folder / "processor_config.json").write_text(json.dumps({"feature_extractor": extractor}))
    _write_tokenizer_json(v.folder)
    v.remove("preprocessor_config.json", "vocab.json", "merges.txt")


def _write_tokenizer_json(folder):
    import tokenizers

    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE.from_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    config = json.loads((folder / "tokenizer_config.json").read_text(encoding="utf-8"))
    records = config.pop("added_tokens_decoder").values()
    tokenizer.add_tokens([tokenizers.AddedToken(r["content"], special=r["special"]) for r in records])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


@variant("funasr-nano")
def funasr_nano_transformers_layout(v):
    config = yaml.safe_load((v.folder / "config.yaml").read_text())
    encoder, adaptor = config["audio_encoder_conf"], config["audio_adaptor_conf"]
    first, total = encoder["num_blocks"], encoder["num_blocks"] + encoder["tp_blocks"]
    state = v.take()
    del state["llm.lm_head.weight"]
    for name in [name for name in state if "linear_q_k_v" in name]:
        for part, rows in zip("qkv", state.pop(name).chunk(3), strict=True):
            state[name.replace("q_k_v", part)] = rows.clone()
    table = {
        r"encoders0\.0": "layers.0",
        r"tp_encoders\.(\d+)": lambda match: f"layers.{first + int(match[1])}",
        r"encoders\.(\d+)": lambda match: f"layers.{1 + int(match[1])}",
        "after_norm": f"layers.{first - 1}.final_layernorm",
        "tp_norm": f"layers.{total - 1}.final_layernorm",
        "audio_encoder": "model.audio_tower",
        r"audio_adaptor\.linear": "model.multi_modal_projector.linear_",
        r"audio_adaptor\.blocks": "model.multi_modal_projector.layers",
        "norm1": "input_layernorm",
        "norm2": "post_attention_layernorm",
        r"feed_forward\.w_": "mlp.fc",
        r"linear_([qkvo])(ut)?\.": r"\1_proj.",
        "fsmn_block": "fsmn.conv",
        r"llm\.model": "model.language_model",
    }
    v.put(renamed(state, table), "model.safetensors")
    text = json.loads((v.text_folder / "config.json").read_text())
    audio = {"hidden_size": encoder["output_size"], "num_attention_heads": encoder["attention_heads"]}
    audio |= {"intermediate_size": encoder["linear_units"], "num_hidden_layers": total}
    audio |= {"num_timestamp_prediction_layers": total - first, "fsmn_kernel_size": 11}
    audio |= {"num_mel_bins": 80, "num_stacked_frames": 7, "layer_norm_eps": 1e-5}
    projector = {"hidden_size": adaptor["llm_dim"], "num_attention_heads": 8, "num_hidden_layers": 2}
    projector |= {"intermediate_size": adaptor["llm_dim"] // 4, "projector_hidden_size": adaptor["ffn_dim"]}
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (v.text_folder / name).rename(v.folder / name)
    shutil.rmtree(v.text_folder)
    v.remove("config.yaml", "configuration.json")
    whole = {
        "model_type": "fun_asr_nano",
        "audio_config": audio,
        "adaptor_config": projector,
        "text_config": text,
    }
    (v.folder / "config.json").write_text(json.dumps(whole))


@variant("funasr-nano")
def modelscope_ctc_branch(v):
    branch = {"ctc_decoder.linear1.weight": torch.ones(8, 128), "ctc.ctc_lo.weight": torch.ones(9, 8)}
    v.put({"state_dict": v.take() | branch})


@variant(*ALL)
def module_prefix(v):
    v.rename(lambda name: f"module.{name}")


@variant(*ALL)
def model_prefix(v):
    v.rename(lambda name: f"model.{name}")


@variant(*ALL)
def compiled_prefix(v):
    v.rename(lambda name: f"module._orig_mod.{name}")


@variant("whisper")
def bare_model(v):
    v.rename(lambda name: name.removeprefix("model."))


def _adapt(v, module, scale):
    """Make the model with a rank 4 update the clean one. Returns the original weights and the factors."""
    state, generator = v.take(), torch.Generator().manual_seed(0)
    weight = state[f"{module}.weight"]
    # Small integers over a power of two, so that the sum is exact however it is computed.
    a = torch.randint(-8, 9, (4, weight.shape[1]), generator=generator) / 64
    b = torch.randint(-8, 9, (weight.shape[0], 4), generator=generator) / 64
    v.put(state | {f"{module}.weight": (weight.double() + scale * (b @ a)).to(weight.dtype)})
    v.keep_as_clean()
    v.weights.unlink()
    return state, a, b


def _adapter_config(v, **settings):
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8, "base_model_name_or_path": "/data/run/base"}
    (v.folder / "adapter_config.json").write_text(json.dumps(config | settings))


@variant(*ALL)
def lora_adapter_alone(v, scale=2, **settings):
    v.base, module = v.clean, LINEAR[v.arch]
    _, a, b = _adapt(v, module, scale)
    shutil.rmtree(v.folder)
    v.folder.mkdir()
    factors = {
        f"base_model.model.{module}.lora_{part}.weight": x for part, x in zip("AB", (a, b), strict=True)
    }
    v.put(factors, "adapter_model.safetensors")
    _adapter_config(v, **settings)


@variant("whisper")
def lora_rank_stabilised_with_its_own_alpha(v):
    lora_adapter_alone(v, 8, use_rslora=True, alpha_pattern={"layers.1.self_attn.q_proj": 16})


@variant(*ALL)
def lora_unmerged(v):
    module = LINEAR[v.arch]
    state, a, b = _adapt(v, module, 2)
    state = renamed(state, {rf"^({re.escape(module)})\.": r"\1.base_layer."})
    state |= {f"{module}.lora_A.default.weight": a, f"{module}.lora_B.default.weight": b}
    v.put({f"base_model.model.{name}": tensor for name, tensor in state.items()})
    _adapter_config(v)


@variant("funasr-nano")
def lora_as_funasr_saves_it(v):
    module = "llm.model.layers.0.self_attn.v_proj"
    state, a, b = _adapt(v, module, 4)
    v.put(state | {f"{module}.lora_A": a, f"{module}.lora_B": b})
    v.edit(lambda config: config["llm_conf"].update(use_lora=True, lora_conf={"r": 4, "lora_alpha": 16}))


# Incomplete


@variant(*TIED)
def tied_head_stored_once(v):
    v.put({name: tensor for name, tensor in v.take().items() if name != TIED[v.arch][1]})


@variant(*TIED)
def tied_head_stored_twice(v):
    state, (embedding, head) = v.take(), TIED[v.arch]
    v.put(state | {head: state[embedding].clone()})


@variant("whisper", "qwen3-asr", "funasr-nano")
def tied_pair_stored_as_the_head(v):
    state, (embedding, head) = v.take(), TIED[v.arch]
    state[head] = state.pop(embedding)
    v.put(state)


@variant("funasr-nano")
def language_model_from_base(v):
    v.put({name: tensor for name, tensor in v.take().items() if not name.startswith("llm.")})
    v.base = v.clean


# Side files


@variant("whisper", "qwen3-asr")
def no_preprocessor_config(v):
    v.remove("preprocessor_config.json")


@variant("qwen3-asr", "funasr-nano")
def no_generation_config(v):
    v.remove("generation_config.json")


@variant("whisper")
def generation_settings_in_the_config(v):
    suppressed = json.loads((v.folder / "generation_config.json").read_text())["suppress_tokens"]
    v.edit(lambda config: config.update(suppress_tokens=suppressed))
    v.remove("generation_config.json")


@variant(*ALL)
def tokenizer_from_base(v):
    v.remove(*TOKENIZER_FILES)
    v.base = v.clean


@variant(*ALL)
def every_side_file_from_base(v):
    v.remove("*.json", "*.txt", "*.yaml", "*.model", "*.mvn")
    v.base = v.clean


@variant(*BPE)
def only_tokenizer_json(v):
    if v.arch == "qwen3-asr":
        _write_tokenizer_json(v.folder)
    v.remove("vocab.json", "merges.txt", "tokenizer_config.json")


@variant(*BPE)
def only_vocab_and_merges(v):
    v.remove("tokenizer.json")


@variant("funasr-nano", "qwen3-embedding")
def vocab_and_merges_with_no_added_tokens(v):
    v.remove("tokenizer.json", "tokenizer_config.json")


@variant("whisper")
def added_tokens_from_base(v):
    v.remove("tokenizer.json", "tokenizer_config.json")
    v.base = v.clean


@variant(*FUNASR)
def funasr_training_folder(v):
    def resolve(config):
        if v.arch == "sensevoice":
            config["frontend_conf"]["cmvn_file"] = "/data/run/am.mvn"
            config["tokenizer_conf"]["bpemodel"] = "/data/run/chn_jpn_yue_eng_ko_spectok.bpe.model"
        else:
            config["llm_conf"]["init_param_path"] = "/data/run/Qwen3-0.6B"

    v.edit(resolve)
    v.remove("configuration.json")
    v.base = v.clean if v.arch == "sensevoice" else None
    v.remove("am.mvn", "*.model")


# Tokenizers


def _resize_vocabulary(v, extra):
    state = v.take()
    for name in TIED[v.arch]:
        if name in state:
            rows = len(state[name]) + extra
            state[name] = torch.cat([state[name], state[name][:extra] / 2])
    v.put(state)
    name = (v.text_folder / "config.json").relative_to(v.folder)
    v.edit(lambda c: c.get("thinker_config", {}).get("text_config", c).update(vocab_size=rows), name)
    return rows


@variant(*BPE)
def vocabulary_resized(v):
    _resize_vocabulary(v, 9)
    v.keep_as_clean()
    v.remove("tokenizer.json")


@variant(*BPE)
def added_tokens(v):
    """The same new token, named by tokenizer_config.json in the clean one and by added_tokens.json here."""
    index, name = (
        _resize_vocabulary(v, 1) - 1,
        (v.text_folder / "tokenizer_config.json").relative_to(v.folder),
    )
    v.edit(
        lambda c: c["added_tokens_decoder"].update({str(index): {"content": "größe", "special": False}}), name
    )
    v.keep_as_clean()
    v.edit(lambda c: c["added_tokens_decoder"].pop(str(index)), name)
    (v.text_folder / "added_tokens.json").write_text(json.dumps({"größe": index}))


@variant("whisper", "qwen3-asr")
def tokenizer_resaved_through_a_code_page(v):
    v.remove("tokenizer.json")
    for path in (v.folder / "vocab.json", v.folder / "merges.txt"):
        text = "".join(bytes([byte]).decode("cp1252", "ignore") or chr(byte) for byte in path.read_bytes())
        path.write_text(text, encoding="utf-8")


# Configs

DERIVABLE = (
    *("d_model", "encoder_layers", "decoder_layers", "encoder_ffn_dim", "num_mel_bins", "vocab_size"),
    *("encoder_attention_heads", "activation_function", "scale_embedding", "output_dim", "hidden_size"),
    *("head_dim", "num_hidden_layers", "num_key_value_heads", "rms_norm_eps", "output_size", "num_blocks"),
    *("tp_blocks", "linear_units", "kernel_size", "sanm_shfit", "lfr_m", "n_layer", "downsample_rate"),
)


def _each_derivable(config, action):
    for key, value in list(config.items()):
        if isinstance(value, dict):
            _each_derivable(value, action)
        elif key in DERIVABLE:
            action(config, key)


@variant(*ALL)
def null_keys(v):
    v.edit(lambda config: _each_derivable(config, lambda section, key: section.update({key: None})))


@variant(*ALL)
def missing_keys(v):
    v.edit(lambda config: _each_derivable(config, dict.pop))


@variant("whisper")
def no_config(v):
    v.remove("config.json")


@variant("whisper")
def distilled_decoder(v):
    v.put({name: tensor for name, tensor in v.take().items() if "decoder.layers.1." not in name})
    v.edit(lambda config: config.update(decoder_layers=1))
    v.keep_as_clean()
    v.edit(lambda config: config.pop("decoder_layers"))
    v.base = seeded.folder(v.arch, "seeded")  # the teacher, whose decoder is deeper


@variant("whisper")
def mel_bins_128(v):
    state, name = v.take(), "model.encoder.conv1.weight"
    v.put(state | {name: torch.cat([state[name], state[name][:, :48].flip(0)], dim=1) * 0.75})
    v.edit(lambda config: config.update(num_mel_bins=128))
    v.edit(lambda config: config.update(feature_size=128), "preprocessor_config.json")
    v.keep_as_clean()
    v.remove("preprocessor_config.json")


@variant("qwen3-asr", "funasr-nano", "qwen3-embedding")
def rope_nested(v):
    def nest(config):
        text = config.get("thinker_config", {}).get("text_config", config)
        scaling = text.pop("rope_scaling") or {"rope_type": "default"}
        text["rope_parameters"] = scaling | {"rope_theta": text.pop("rope_theta")}

    v.edit(nest, (v.text_folder / "config.json").relative_to(v.folder))


@variant(*ALL)
def bom_and_crlf(v):
    for path in v.folder.rglob("*"):
        if path.suffix in (".json", ".txt", ".yaml", ".mvn"):
            path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))


@variant("whisper")
def utf16_config(v):
    path = v.folder / "config.json"
    path.write_text(path.read_text(encoding="utf-8"), encoding="utf-16")


# Types


def _narrow(v, dtype):
    state = {name: tensor.to(dtype) for name, tensor in v.take().items()}
    v.put({name: tensor.float() for name, tensor in state.items()})
    v.keep_as_clean()
    v.put(state)


@variant("whisper", "sensevoice")
def bf16_source(v):
    _narrow(v, torch.bfloat16)


@variant("whisper", "qwen3-asr")
def f16_source(v):
    _narrow(v, torch.float16)


@variant("whisper")
def config_names_another_dtype(v):
    v.edit(lambda config: config.update(torch_dtype="float16", dtype="float16"))
