"""Judge a small seeded instance of each speech architecture in transformers against its own float32 run.

python scripts/speech_architectures.py [MODEL_TYPE...]

The table in docs/results/any-model.md is this script's output. Only the making of small instances is by model.
"""

import functools
import inspect
import re
import sys
import tempfile
import warnings

import numpy as np
import torch
import transformers
from transformers.models.auto import feature_extraction_auto, modeling_auto

import parity
from dumps.traced.nested import named_arrays
from parity.inputs import audio

KINDS = ("CTC", "SPEECH_SEQ_2_SEQ", "AUDIO_CLASSIFICATION", "TDT", "RNNT")
WIDTH, VOCABULARY = 64, 96
SMALL = {
    WIDTH: "hidden_size d_model output_hidden_size encoder_hidden_size output_dim decoder_hidden_size projection_dim",
    2 * WIDTH: "intermediate_size encoder_ffn_dim decoder_ffn_dim ffn_dim speech_encoder_intermediate_size",
    2: """num_hidden_layers encoder_layers decoder_layers num_layers speech_encoder_layers num_attention_heads num_heads
        encoder_num_hidden_layers decoder_num_hidden_layers encoder_attention_heads decoder_attention_heads
        num_key_value_heads encoder_num_attention_heads decoder_num_attention_heads encoder_num_key_value_heads
        decoder_num_key_value_heads speech_encoder_attention_heads num_conv_pos_embedding_groups""",
    WIDTH // 2: "head_dim dim_head",
    16: "subsampling_conv_channels num_conv_pos_embeddings downsample_hidden_size",
    VOCABULARY: "vocab_size",
}
SIZES = {key: size for size, keys in SMALL.items() for key in keys.split()}

# What a model's own checks ask of such sizes.
NEEDED = {
    "cohere_asr_v2": {f"alignment_head_config.word_{each}_layer": 1 for each in ("timestamp", "boundary")},
    "dia": {"decoder_config.cross_hidden_size": WIDTH},
    "voxtral": {"audio_token_id": VOCABULARY - 2, "audio_config.intermediate_size": 4 * WIDTH},
    "voxtral_realtime": {"text_config.sliding_window": 4},
    "fun_asr_nano": {"adaptor_config.intermediate_size": 16},
    "kyutai_speech_to_text": {
        "codec_config.upsample_groups": WIDTH,
        "codec_config.num_filters": 4,
        "sliding_window": 4,
    },
    "moonshine_streaming": {"num_key_value_heads": 2},
    "granite_speech": {"encoder_config.hidden_dim": WIDTH},
    "granite_speech_plus": {"encoder_config.hidden_dim": WIDTH, "encoder_config.cat_hidden_layers": None},
    **{
        name: {f"{part}_tokenizer_encoder_config.num_filters": 2 for part in ("acoustic", "semantic")}
        for name in ("vibevoice_asr",)
    },
    "vibevoice": {"audio_config.num_filters": 2, "semantic_model_config.num_filters": 2},
}
RANDOM = {
    "fun_asr_nano": lambda config: {
        "input_features": torch.randn(1, 20, 560),
        "input_features_mask": torch.ones(1, 20, dtype=torch.long),
    },
    **dict.fromkeys(
        ("granite_speech", "granite_speech_plus"),
        lambda config: {"input_features": torch.randn(1, 80, config.encoder_config.input_dim)},
    ),
    "granite_speech5_ctc": lambda config: {
        "input_features": torch.randn(1, 80, 4 * config.encoder_config.num_mel_bins)
    },
    "pop2piano": lambda config: {"input_features": torch.randn(1, 40, config.d_model)},
    "dia": lambda config: {
        "input_ids": torch.randint(30, (1, 9)),
        "decoder_input_ids": torch.randint(30, (1, 6, 9)),
    },
    "kyutai_speech_to_text": lambda config: {
        "input_ids": torch.randint(30, (1, 9, 1 + config.num_codebooks))
    },
    "voxtral_realtime": lambda config: {
        "input_features": torch.randn(1, config.audio_config.num_mel_bins, 48)
    },
}


def shrunk(settings):
    small = {}
    for key, value in settings.items():
        if isinstance(value, dict):
            value = shrunk(value)
        elif type(value) is int and key in SIZES:
            value = min(value, SIZES[key])
        elif str(key).endswith(("_token_id", "_token_index")) and type(value) is int:
            value = value if value < VOCABULARY else VOCABULARY - 1 - ("audio" in key)
        elif key == "conv_dim":
            value = [32] * len(value)
        elif key in ("layer_types", "mlp_layer_types") and value:
            value = value[:2]
        small[key] = None if str(key).endswith("suppress_tokens") else value
    return small


def classes():
    found = {}
    for kind in KINDS:
        for model_type, name in getattr(modeling_auto, f"MODEL_FOR_{kind}_MAPPING_NAMES", {}).items():
            found.setdefault(model_type, getattr(transformers, name))
    return dict(sorted(found.items()))


def configured(model_type, kind):
    if model_type == "speech-encoder-decoder":
        parts = (transformers.Wav2Vec2Config(), transformers.BertConfig())
        return kind.config_class.from_encoder_decoder_configs(
            *(each.from_dict(shrunk(each.to_dict())) for each in parts)
        )
    settings = shrunk(kind.config_class().to_dict())
    settings |= {"vocab_size": VOCABULARY} if settings.get("vocab_size", 1) is None else {}
    for path, value in NEEDED.get(model_type, {}).items():
        *within, key = path.split(".")
        functools.reduce(dict.get, within, settings)[key] = value
    return kind.config_class.from_dict(settings)


def features(model_type, config):
    """From its own processor, or random where that needs a package that is not installed."""
    if model_type in RANDOM:
        return RANDOM[model_type](config)
    name = feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES.get(model_type, "Wav2Vec2FeatureExtractor")
    name = "SeamlessM4TFeatureExtractor" if model_type == "wav2vec2-bert" else name
    mels = getattr(
        getattr(config, "audio_config", getattr(config, "encoder_config", None)), "num_mel_bins", None
    )
    extractor = getattr(transformers, name)(**({"feature_size": mels} if mels else {}))
    samples, how = audio.decode(audio.SPEECH)[16_000:41_600], {"return_tensors": "pt"}
    how |= {"return_attention_mask": True, "padding": True} if "qwen3" in model_type else {}
    return dict(extractor(samples, sampling_rate=extractor.sampling_rate, **how))


def audio_rows(model, given):
    if "granite" in model.config.model_type:
        return model.get_audio_features(given["input_features"]).pooler_output.shape[1]
    try:
        model(**given)
    except (ValueError, RuntimeError) as error:  # which says how many places the audio needs
        return int(re.search(r"features: (\d+)", str(error))[1])
    return 0


def made(model_type, kind):
    """The model, and its arguments."""
    torch.manual_seed(0)
    config, takes = configured(model_type, kind), inspect.signature(kind.forward).parameters
    with torch.device("meta"):
        if (size := kind(config).num_parameters()) > 3e8:
            raise MemoryError(f"{size:,} parameters")
    model, found, ids = kind(config).eval(), features(model_type, config), torch.randint(4, 30, (1, 6))
    if "input_features_mask" in takes and "attention_mask" in found:
        found["input_features_mask"] = found.pop("attention_mask")
    given = {key: value for key, value in found.items() if key in takes and torch.is_tensor(value)}
    if name := next((each for each in ("decoder_input_ids", "input_ids") if each in takes), None):
        given = {name: ids} | given
    if name == "input_ids" and (place := getattr(config, "audio_token_id", None)) is not None:
        given.pop("attention_mask", None)
        given["input_ids"] = torch.cat([ids, torch.full((1, audio_rows(model, given)), place), ids], 1)
    return model, given


def own_run(model, given):
    """Its results, and what each numbered module returns the first time."""
    taps = {}

    def keep(name, result):
        first = result[0] if isinstance(result, tuple | dict) and len(result) else result
        if torch.is_tensor(first):
            taps.setdefault(name, first.clone())

    for name, module in model.named_modules():
        if name.rpartition(".")[2].isdigit() and "parametrizations" not in name:
            module.register_forward_hook(lambda _, __, result, name=name: keep(name, result))
    with torch.no_grad():
        result = model(
            **given,
            **({"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}),
        )
    return taps | dict(named_arrays({"output": result}))


def outcome(model_type, kind):
    with tempfile.TemporaryDirectory() as folder:
        try:
            model, given = made(model_type, kind)
            model.save_pretrained(folder)
            dump = own_run(model, given)
        except Exception as error:
            return f"not made: {type(error).__name__}: {' '.join(str(error).split()):.200}"
        arguments = {name: np.asarray(value) for name, value in given.items()}
        try:
            report = parity.run(
                arch="transformers", model=folder, input=arguments, dump=dump, cause_budget=0, details=False
            )
        except parity.ParityError as error:
            return f"refused: {str(error).splitlines()[0].replace(folder, 'the model'):.300}"
        return "pass" if report.passed else str(report).splitlines()[-1]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print("| model type | class | outcome |\n| --- | --- | --- |")
    for model_type, kind in classes().items():
        if model_type in (sys.argv[1:] or [model_type]):
            print(f"| {model_type} | {kind.__name__} | {outcome(model_type, kind)} |", flush=True)
