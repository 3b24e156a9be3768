"""CrispASR's names and keys for Qwen3-ASR, SenseVoice and Fun-ASR-Nano."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from convert.errors import ConvertError
from convert.formats.base import relabelled, under
from convert.formats.crispasr_reader import ARCHITECTURES
from convert.formats.llama_pair import HEAD, TEXT_NAMES, WINDOWS
from convert.models import sanm
from convert.spec import Plan

FILTERBANK, WINDOW = "audio.mel_filters", "audio.mel_window"
TOKENS = "tokenizer.ggml.tokens"

_QWEN3_ASR_NAMES = {
    **{rf"^enc\.conv\.{n}": f"audio.conv.{n + 1}" for n in range(3)},
    r"^enc\.": "audio.",
    r"^frontend\.mel_filterbank": FILTERBANK,
    r"^frontend\.window": WINDOW,
    **TEXT_NAMES,
}
_SANM_NAMES = {
    r"^enc\.embed": "query_embed",
    r"^ctc\.head": "ctc",
    r"^frontend\.cmvn\.": "cmvn_",
    r"^adaptor\.blocks": "adaptor.blk",
    "norm_attn": "norm1",
    "norm_ffn": "norm2",
    r"ffn\.fc": "ffn.l",
    r"\.weight$": ".w",
    r"\.bias$": ".b",
}

# Each table of keys is theirs -> ours.
_DECODER = {
    **{key: key for key in ("n_layers", "n_heads", "n_kv_heads", "head_dim", "vocab_size")},
    **{key: key for key in ("rope_theta", "rms_norm_eps")},
    "d_model": "hidden_size",
    "ff_dim": "intermediate_size",
    "max_pos": "max_position_embeddings",
}
_LOG_MEL = {
    "n_mels": "num_mels",
    **{key: key for key in ("sample_rate", "n_fft", "win_length", "hop_length")},
}
_AUDIO_TOWER = {
    **{key: key for key in ("n_layers", "d_model", "n_heads")},
    "ff_dim": "ffn_dim",
    "conv_channels": "downsample_hidden",
    "proj_dim": "output_dim",
    "max_source_pos": "max_source_positions",
}
_AUDIO_TOKENS = {
    **{key: key for key in ("audio_start_token_id", "audio_end_token_id")},
    "audio_pad_token_id": "audio_token_id",
}
_KALDI = {"n_mels": "num_mels", **{key: key for key in ("sample_rate", "lfr_m", "lfr_n")}}
_SANM = {
    **{key: key for key in ("d_model", "n_heads")},
    "ffn_dim": "d_ff",
    "n_blocks_base": "n_blocks",
    "n_blocks_tp": "tp_blocks",
    "sanm_kernel": "kernel_size",
}
_QUERIES = {
    **{f"lang_{code}": f"lang_{code}" for code in ("auto", "zh", "en", "yue", "ja", "ko", "nospeech")},
    "event_query": "event_speech",
    "emo_query": "emotion_neutral",
    "textnorm_withitn": "withitn",
    "textnorm_woitn": "woitn",
}
_ADAPTOR = {
    "ada_d_in": "encoder_dim",
    "ada_ffn": "pre_ffn_dim",
    "ada_d_out": "llm_dim",
    "ada_n_layers": "n_blocks",
    "ada_n_heads": "n_heads",
    "ada_ffn_inner": "block_ffn_dim",
    "use_low_frame_rate": "use_low_frame_rate",
}


def laid_out(usual: Plan) -> Plan:
    """Our usual plan, as CrispASR takes it."""
    plan = {"qwen3-asr": _qwen3_asr, "sensevoice": _sensevoice, "funasr-nano": _funasr_nano}[usual.arch](
        usual
    )
    plan.closed = (f"{ARCHITECTURES[plan.arch]}.", "crisp_audio.")  # it prefers the second to the first
    return plan


def _copy(plan: Plan, section: str, keys: Mapping[str, str], ours: Mapping[str, Any]) -> None:
    plan.put(ARCHITECTURES[plan.arch] + section, **{theirs: ours[key] for theirs, key in keys.items()})


def _require(plan: Plan, ours: Mapping[str, Any], part: str, **assumed: int) -> None:
    for key, value in assumed.items():
        if ours[key] != value:
            raise ConvertError(
                f"CrispASR takes the {part}'s {key} to be {value}, and {plan.checkpoint.label} has {ours[key]}. "
                "Write the usual GGUF, with no --format."
            )


def _qwen3_asr(usual: Plan) -> Plan:
    plan, audio = relabelled(usual, _QWEN3_ASR_NAMES), under(usual, "stt.qwen3_asr.encoder.")
    for index, each in enumerate(plan.tensors):
        if each.given is not None:  # its filterbank has a row for each frequency
            given = each.given.T.copy()
            plan.tensors[index] = replace(each, given=given, shape=given.shape, optional=False)
    _copy(plan, "", _LOG_MEL, under(usual, "stt.frontend."))
    _copy(plan, ".audio", _AUDIO_TOWER, audio)
    plan.put("qwen3asr.audio", head_dim=audio["d_model"] // audio["n_heads"])
    _require(plan, audio, "encoder", **WINDOWS)
    plan.implied |= {f"qwen3asr.{key}": value for key, value in WINDOWS.items()}
    plan.implied["qwen3asr.audio.attn_window_mode"] = 0
    _copy(plan, "", _AUDIO_TOKENS, under(usual, "stt.qwen3_asr."))
    _put_decoder(plan, usual, under(usual, "stt.qwen3_asr.decoder."))
    return plan


def _sensevoice(usual: Plan) -> Plan:
    plan, pieces = _sanm(usual), under(usual, "tokenizer.ggml.")
    _copy(plan, "", _QUERIES, under(usual, "stt.sensevoice.special."))
    plan.put(
        "sensevoice", vocab_size=len(pieces["tokens"]), blank_id=pieces["blank_token_id"], sos_id=1, eos_id=2
    )
    plan.put("tokenizer.ggml", model="sentencepiece", tokens=pieces["tokens"])
    return plan


def _funasr_nano(usual: Plan) -> Plan:
    plan, adaptor = _sanm(usual), under(usual, "stt.funasr_nano.adaptor.")
    _require(plan, adaptor, "adaptor", n_heads=8, downsample_rate=1)
    _copy(plan, "", _ADAPTOR, adaptor)
    decoder = replace(usual, tensors=[each for each in usual.tensors if not each.encoder])
    plan.tensors += relabelled(decoder, {r"\.layers\.": ".blocks.", **TEXT_NAMES}).tensors
    _put_decoder(plan, usual, under(usual, "stt.funasr_nano.decoder."))
    tokens = under(usual, "tokenizer.ggml.")["tokens"]
    for edge in ("start", "end"):
        if (marker := f"<|{edge}ofspeech|>") in tokens:
            plan.implied[f"funasr.audio_{edge}_token_id"] = tokens.index(marker)
    return plan


def _sanm(usual: Plan) -> Plan:
    """All but a decoder."""
    root = ARCHITECTURES[usual.arch]
    ours, front = under(usual, f"stt.{usual.arch.replace('-', '_')}.encoder."), under(usual, "stt.frontend.")
    blocks = sanm.block_names(ours["n_blocks"], ours["tp_blocks"])
    numbered = {rf"^enc\.{name}\.": f"enc.blk.{number}." for number, name in enumerate(blocks)}
    encoder = replace(usual, tensors=[each for each in usual.tensors if each.encoder])
    plan = relabelled(encoder, {**numbered, **_SANM_NAMES, "^": f"{root}."})
    for index, each in enumerate(plan.tensors):
        if each.name.endswith(".fsmn.w"):
            plan.tensors[index] = replace(each, shape=(each.shape[0], each.shape[2]))
        elif each.name.endswith(".query_embed.w"):  # its own converter stores this as f16
            plan.tensors[index] = replace(each, kind="conv")
    _require(plan, ours, "encoder", sanm_shift=0)
    _copy(plan, "", _KALDI, front)
    each_ms = sanm.RATE // 1000
    plan.put(
        root, frame_length_ms=front["win_length"] // each_ms, frame_shift_ms=front["hop_length"] // each_ms
    )
    _copy(plan, "", _SANM, ours)
    return plan


def _put_decoder(plan: Plan, usual: Plan, sizes: Mapping[str, Any]) -> None:
    """It needs the tied head as a tensor of its own. That goes first, so the reference is rounded as the embedding is."""
    at = next(index for index, each in enumerate(plan.tensors) if each.name == "token_embd.weight")
    plan.tensors.insert(at, replace(plan.tensors[at], name=HEAD))
    _copy(plan, ".llm", _DECODER, sizes)
    ours = under(usual, "tokenizer.ggml.")
    _copy(plan, "", {"eos_token_id": "eos_token_id", "pad_token_id": "padding_token_id"}, ours)
    plan.put("tokenizer.ggml", **{key: ours[key] for key in ("model", "tokens", "merges")})
