"""whisper.cpp's model file. It has room for little, so whisper.cpp assumes much."""

import functools
import struct
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from convert import planning
from convert.checkpoint import Checkpoint
from convert.checkpoint.containers import Array, LazyTensor
from convert.errors import ConvertError
from convert.formats import weight_types
from convert.formats.base import Format, relabelled
from convert.formats.comparison import compare
from convert.formats.gguf_writer import encoded_chunks, progress_bar
from convert.formats.identity import refuse_another_model
from convert.formats.stored import Mismatch, StoredModel, Verification
from convert.formats.whisper_cpp_reader import FILE_TYPES, FILTERBANK, MAGIC, QUANTIZED, SIZES, WhisperCppFile
from convert.models.bpe import BYTE_ALPHABET
from convert.spec import Plan, PlannedTensor, row_chunks
from convert.system.files import head_of

# Applied in order, they give openai-whisper's names.
_NAMES = {
    r"^enc\.conv\.0": "enc.conv1",
    r"^enc\.conv\.1": "enc.conv2",
    r"^enc\.final_norm": "enc.ln_post",
    r"^dec\.final_norm": "dec.ln",
    r"^(enc|dec)\.": r"\1oder.",
    r"pos_emb\.weight": "positional_embedding",
    "token_embd": "token_embedding",
    "norm_(attn|self)": "attn_ln",
    "norm_cross": "cross_attn_ln",
    "norm_ffn": "mlp_ln",
    "self_attn": "attn",
    r"\.q\.": ".query.",
    r"\.k\.": ".key.",
    r"\.v\.": ".value.",
    r"ffn\.fc1": "mlp.0",
    r"ffn\.fc2": "mlp.2",
}
_SIDES = {"encoder": "audio", "decoder": "text"}
_POSITIONS = 1500
_BYTES = {ord(letter): byte for byte, letter in enumerate(BYTE_ALPHABET)}
_INSTEAD = "Write a GGUF, with no --format."


class WhisperCpp(Format):
    name, kind, suffix = "whisper-cpp", "whisper.cpp's format", ".bin"
    writes, mixes_types = tuple(FILE_TYPES), False
    default_type: str = "f16"  # whisper.cpp 1.8 loads an f32 file, and aborts on its convolutions

    def holds(self, arch: str) -> bool:
        return arch == "whisper"

    def recognises(self, path: Path) -> bool:
        return head_of(path).startswith(MAGIC)

    def plan(self, arch: str, checkpoint: Checkpoint) -> Plan:
        """Its `tokens` are those of text. The special ones follow from the vocabulary's size."""
        usual = planning.plan(arch, checkpoint)
        plan = _relabelled(usual)
        _require_what_it_assumes(usual)
        plan.metadata["tokens"] = _tokens(usual)[: _assumed_ids(len(_tokens(usual)))["<|endoftext|>"]]
        return plan

    def types(self, plan: Plan, type: str | None, keep: Sequence[tuple[str, str]]) -> dict[str, str]:
        type = type or self.default_type
        if other := next((kept for _, kept in keep if kept != type), None):
            raise ConvertError(
                f"whisper.cpp's format has one type for all matrices, so it cannot mix {other} with {type}. "
                "Leave --keep and --recipe out, or write a GGUF."
            )
        width, block = plan.metadata["n_audio_state"], weight_types.block_size(type)
        if isinstance(width, int) and width % block:
            raise ConvertError(
                f"{type} needs rows that divide by {block}, those of {plan.checkpoint.label} have {width} values, "
                "and whisper.cpp's format has one type for all matrices. Choose another --type."
            )
        return {tensor.name: _type_of(tensor, type) for tensor in plan.tensors}

    def write(self, plan: Plan, types: Mapping[str, str], path: Path) -> None:
        type = weight_types.main_type(plan, types)
        code = FILE_TYPES[type] + QUANTIZED * (type not in weight_types.FLOATS)
        (bank,) = (tensor for tensor in plan.tensors if tensor.name == FILTERBANK)
        tokens: Any = plan.metadata["tokens"]
        total = sum(weight_types.stored_size(each.shape, types[each.name]) for each in plan.tensors)
        with path.open("wb") as file, progress_bar(total) as bar:
            file.write(MAGIC + _numbers(*(plan.metadata[key] for key in SIZES), code, *bank.shape))
            file.writelines(chunk.data for chunk in encoded_chunks(plan, bank, "f32"))
            file.write(_numbers(len(tokens)))
            file.writelines(_numbers(len(raw)) + raw for raw in map(_raw, tokens))
            for tensor in (each for each in plan.tensors if each is not bank):
                name, stored = tensor.name.encode(), weight_types.ggml_type(types[tensor.name])
                file.write(_numbers(len(tensor.shape), len(name), stored, *tensor.shape[::-1]) + name)
                for chunk in encoded_chunks(plan, tensor, types[tensor.name]):
                    bar.update(file.write(chunk.data))

    def open(self, path: Path) -> WhisperCppFile:
        return WhisperCppFile(path)

    def describe(self, file: StoredModel) -> str:
        sizes = "width {n_audio_state}, {n_audio_layer} encoder blocks, {n_mels} mel bins, {n_vocab} tokens"
        return f"a Whisper model in whisper.cpp's own format ({sizes.format_map(file.metadata)})"

    def verify(self, arch: str, checkpoint: Checkpoint, path: Path) -> Verification:
        file, usual = self.open(path), planning.plan(arch, checkpoint)
        plan = _relabelled(usual)
        refuse_another_model(plan, file, None)
        _require_what_it_assumes(usual)
        # Converters stop at different places after the last token of text.
        tokens = _tokens(usual)
        count = max(len(file.metadata["tokens"]), _assumed_ids(len(tokens))["<|endoftext|>"])
        plan.metadata["tokens"] = [
            _raw(token).decode("latin-1").translate(BYTE_ALPHABET) for token in tokens[:count]
        ]
        found = _allowing_for_f16(plan, file)
        named = {problem.name for problem in found.problems}
        retyped = [
            Mismatch(
                each.name,
                f"is stored as {stored}, but the header's type makes it {_type_of(each, file.type)}",
            )
            for each in plan.tensors
            if each.name not in named
            and (stored := file.tensors[each.name].type) != _type_of(each, file.type)
        ]
        return replace(found, problems=found.problems + retyped)

    def in_encoder(self, name: str) -> bool:
        return name.startswith("encoder.")


def _relabelled(usual: Plan) -> Plan:
    plan, ours = relabelled(usual, _NAMES), usual.metadata
    plan.tensors = [
        replace(each, shape=(*each.shape, 1)) if ".conv" in each.name and len(each.shape) == 1 else each
        for each in plan.tensors
        if each.name != "frontend.window"
    ]
    plan.metadata["n_vocab"] = ours["stt.whisper.decoder.vocab_size"]
    plan.metadata["n_mels"] = ours["stt.whisper.encoder.num_mel_bins"]
    for side, word in _SIDES.items():
        span = "max_source_positions" if side == "encoder" else "max_target_positions"
        for theirs, key in {"ctx": span, "state": "d_model", "head": "n_heads", "layer": "n_layers"}.items():
            plan.metadata[f"n_{word}_{theirs}"] = ours[f"stt.whisper.{side}.{key}"]
    return plan


def _tokens(usual: Plan) -> list[str]:
    return list(usual.metadata["tokenizer.ggml.tokens"])  # type: ignore[arg-type]


def _assumed_ids(rows: int) -> dict[str, int]:
    """Where whisper.cpp takes the special tokens to be, in a vocabulary of this size."""
    end = 50256 + (rows >= 51865)
    translate = 50357 + max(0, rows - 51864)
    controls = {"<|translate|>": 0, "<|transcribe|>": 1, "<|startofprev|>": 3, "<|notimestamps|>": 5}
    ids = {"<|endoftext|>": end, "<|startoftranscript|>": end + 1}
    return ids | {token: translate + step for token, step in controls.items()}


def _require_what_it_assumes(usual: Plan) -> None:
    label, tokens = usual.checkpoint.label, _tokens(usual)
    settings: dict[str, Any] = usual.metadata
    for token, assumed in _assumed_ids(len(tokens)).items():
        if tokens[assumed : assumed + 1] != [token]:
            raise ConvertError(
                f"whisper.cpp's format stores no special tokens: with a vocabulary of {len(tokens)} it takes {token} "
                f"to be {assumed}, and {label} has it at {tokens.index(token)}. {_INSTEAD}"
            )
    for side in _SIDES:
        width, inner = (settings[f"stt.whisper.{side}.{key}"] for key in ("d_model", "ffn_dim"))
        if inner != 4 * width:
            raise ConvertError(
                f"whisper.cpp takes a feed-forward layer to be 4 times the width, and the {side} of {label} has "
                f"{inner} for {width}. {_INSTEAD}"
            )
    if (positions := settings["stt.whisper.encoder.max_source_positions"]) != _POSITIONS:
        raise ConvertError(
            f"whisper.cpp cuts audio into windows of {_POSITIONS} positions, and {label} has {positions}. {_INSTEAD}"
        )


def _type_of(tensor: PlannedTensor, type: str) -> str:
    return {"matrix": type, "conv": "f32" if type == "f32" else "f16", "f32": "f32"}[tensor.kind]


def _numbers(*values: Any) -> bytes:
    return struct.pack(f"<{len(values)}i", *values)


def _raw(token: str) -> bytes:
    """A token's bytes. An added one is not spelled in GPT-2's alphabet."""
    spelled = all(ord(letter) in _BYTES for letter in token)
    return token.translate(_BYTES).encode("latin-1") if spelled else token.encode()


def _allowing_for_f16(plan: Plan, file: WhisperCppFile) -> Verification:
    """whisper.cpp's own converter rounds every tensor to f16, and then stores some as f32."""
    found = compare(plan, file, _unchecked)
    wide = [each for each in plan.tensors if each.sources and found.types.get(each.name) == "f32"]
    wrong = {problem.name for problem in found.problems}
    if not any(each.name in wrong for each in wide) or not all(
        np.array_equal(rows, _through_f16(rows))
        for each in wide
        for rows in row_chunks(file.values(each.name))
    ):
        return found
    source = plan.checkpoint

    def rounded(name: str) -> Array:
        return _through_f16(source.tensor(name))

    names = (name for each in wide for name in each.sources)
    tensors = {
        name: LazyTensor(source.shape(name), "float32", functools.partial(rounded, name)) for name in names
    }
    again = compare(replace(plan, checkpoint=source.with_tensors(tensors)), file, _unchecked)
    if len(again.problems) >= len(found.problems):
        return found
    note = f"the f32 tensors of {file.path.name} were rounded to f16 on their way, as whisper.cpp's converter does"
    return replace(again, lossy=True, notes=(note,))


def _unchecked(key: str) -> bool:
    return key != "ftype"  # which is checked against the tensors


def _through_f16(values: Array) -> Array:
    return weight_types.decode(weight_types.encode(values, "f16"), "f16")
