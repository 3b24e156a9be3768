"""Qwen3-ASR as llama.cpp takes it: a text model, and beside it a projector that holds the audio encoder."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from convert import planning
from convert.checkpoint import Checkpoint
from convert.errors import ConvertError
from convert.formats import llama_pair_reader as pair
from convert.formats.base import relabelled, under
from convert.formats.comparison import compare
from convert.formats.gguf_formats import Gguf, wrong_label
from convert.formats.gguf_writer import write_gguf
from convert.formats.identity import refuse_another_model
from convert.formats.llama_pair_reader import PROJECTOR, TEXT, Pair
from convert.formats.stored import Mismatch, Origin, StoredModel, Verification
from convert.models import log_mel
from convert.models.qwen3_embedding import KEYS
from convert.spec import Plan, PlannedTensor
from convert.system.atomic import atomic_output

TEXT_NAMES = {  # for a language model, and the parts of any block
    r"^dec\.": "",
    r"blocks\.": "blk.",
    "norm_(attn|ffn)": r"\1_norm",
    r"attn\.o\.": "attn_output.",
    "fc1": "up",
    "fc2": "down",
    r"\.(attn|ffn)\.": r".\1_",
}
_NAMES = {
    **{rf"^enc\.conv\.{n}": f"a.conv2d.{n + 1}" for n in range(3)},
    r"^enc\.proj": "mm.a.mlp.",
    r"^enc\.ln_post": "a.post_ln",
    r"^(enc.*)norm_attn": r"\1ln1",
    r"^(enc.*)norm_ffn": r"\1ln2",
    r"^enc\.": "a.",
    **TEXT_NAMES,
}
_AUDIO_KEYS = {
    "embedding_length": "d_model",
    "feed_forward_length": "ffn_dim",
    "block_count": "n_layers",
    "projection_dim": "output_dim",
    "num_mel_bins": "num_mel_bins",
    "attention.head_count": "n_heads",
}
WINDOWS = {"n_window": 50, "n_window_infer": 800}
_POSITIONS, _CHUNK_ROWS = "a.position_embd.weight", 13
HEAD = "output.weight"
# The checkpoint's own template writes its audio markers itself, which llama.cpp cannot use. From where this one puts a
# reply's reasoning, the server learns that all before <asr_text> is not the transcript.
_CHATML = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n"
    "{% if m['role'] == 'assistant' and m['reasoning_content'] %}{{ m['reasoning_content'] }}<asr_text>{% endif %}"
    "{{ m['content'] }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


class LlamaCppPair(Gguf):
    name = "llama-cpp"

    def holds(self, arch: str) -> bool:
        return arch == "qwen3-asr"

    def recognises(self, path: Path) -> bool:
        return pair.part_of(path) is not None

    def plan(self, arch: str, checkpoint: Checkpoint) -> Plan:
        usual = planning.plan(arch, checkpoint)
        plan = relabelled(usual, _NAMES)
        plan.tensors = [
            replace(each, shape=(*each.shape, 1, 1))
            if "conv2d" in each.name and len(each.shape) == 1
            else each
            for each in plan.tensors
            if each.sources
        ]
        _put_audio(plan, under(usual, "stt.qwen3_asr.encoder."))
        _put_text(plan, under(usual, "stt.qwen3_asr.decoder."))
        _put_tokenizer(plan, under(usual, "tokenizer.ggml."))
        return plan

    def outputs(self, plan: Plan, out: Path) -> list[Path]:
        return [out, pair.projector_beside(out)]

    def save(self, plan: Plan, types: Mapping[str, str], outputs: list[Path]) -> None:
        with contextlib.ExitStack() as stack:
            temporaries = [stack.enter_context(atomic_output(path)) for path in outputs]
            for part, path in zip((TEXT, PROJECTOR), temporaries, strict=True):
                one = _part(plan, part)
                write_gguf(one, {t.name: types[t.name] for t in one.tensors}, path, pair.ARCHITECTURES[part])

    def open(self, path: Path) -> Pair:  # type: ignore[override]
        return Pair(path)

    def parts(self, path: Path) -> dict[str, Path]:
        return pair.parts(path)

    def encoder_file(self, path: Path) -> Path:
        if found := self.parts(path).get(PROJECTOR):
            return found
        raise ConvertError(
            f"{path} is a text model of llama.cpp, and no projector of Qwen3-ASR beside it is plainly its own. "
            f"Pass the projector, or name it {pair.projector_beside(path).name}."
        )

    def describe(self, file: StoredModel) -> str:
        found = self.parts(file.path)
        own, *others = (f"{'projector' if part == PROJECTOR else 'text model'}" for part in found)
        partner = "".join(f", with the {other} {list(found.values())[1].name}" for other in others)
        known = " of qwen3-asr" if PROJECTOR in found else ""
        return f"a llama.cpp GGUF: a {own}{known}{partner}"

    def architecture(self, path: Path) -> str:
        self.encoder_file(path)
        return "qwen3-asr"

    def verify(self, arch: str, checkpoint: Checkpoint, path: Path) -> Verification:
        self.encoder_file(path)
        file, plan = self.open(path), self.plan(arch, checkpoint)
        if TEXT not in file.files:
            plan = _part(plan, PROJECTOR)
        for each in plan.tensors:  # llama.cpp's converter writes a tied head again
            if each.name == "token_embd.weight":
                plan.tensors = [replace(each, name=HEAD, optional=True), *plan.tensors]
        if pair.KIND_KEYS[0] not in file.metadata:
            plan.metadata[pair.KIND_KEYS[1]] = plan.metadata.pop(pair.KIND_KEYS[0])
        refuse_another_model(plan, file, Origin.recorded_in(file.metadata).source)
        found = compare(plan, file, self.acts_on)
        problems = [each for each in found.problems if each.name != _POSITIONS]
        if message := _wrong_positions(file, next(t for t in plan.tensors if t.name == _POSITIONS)):
            problems.append(Mismatch(_POSITIONS, message))
        problems += [problem for each in file.files.values() for problem in wrong_label(each)]
        partners = [each.path.name for each in file.files.values() if each.path != path]
        note = f"checked with its partner {partners[0]}" if partners else _ALONE.format(path.name)
        return replace(found, problems=problems, notes=(note,))

    def in_encoder(self, name: str) -> bool:
        return name.startswith(("a.", "mm."))


_ALONE = "no text model beside {} is plainly its own, so only this projector was checked"


def _part(plan: Plan, part: str) -> Plan:
    audio = part == PROJECTOR
    return replace(
        plan,
        tensors=[each for each in plan.tensors if each.encoder == audio],
        metadata={key: value for key, value in plan.metadata.items() if key.startswith("clip.") == audio},
        labels={"general.type": "mmproj"} if audio else plan.labels,
    )


def _put_audio(plan: Plan, ours: Mapping[str, Any]) -> None:
    for key, assumed in WINDOWS.items():
        if ours[key] != assumed:
            raise ConvertError(
                f"llama.cpp takes {key} to be {assumed}, and {plan.checkpoint.label} has {ours[key]}. "
                "Write the usual GGUF, with no --format."
            )
    plan.put("clip", has_audio_encoder=True)
    plan.put(
        "clip.audio", projector_type="qwen3a", **{theirs: ours[key] for theirs, key in _AUDIO_KEYS.items()}
    )
    plan.put("clip.audio.attention", layer_norm_epsilon=1e-5)
    heads = {"head_count_kv": ours["n_heads"], "head_dim": ours["d_model"] // ours["n_heads"]}
    plan.implied |= {f"clip.audio.attention.{key}": value for key, value in heads.items()}
    plan.give(_POSITIONS, log_mel.sinusoids(max(ours["max_source_positions"], _CHUNK_ROWS), ours["d_model"]))


def _put_text(plan: Plan, ours: Mapping[str, Any]) -> None:
    prefix = pair.ARCHITECTURES[TEXT]
    plan.put(prefix, **{theirs: ours[key] for theirs, key in KEYS.items()}, n_deepstack_layers=0)
    plan.put(
        f"{prefix}.rope", dimension_sections=[*(ours[f"rope_mrope_section_{axis}"] for axis in "thw"), 0]
    )
    neutral = {"attention.causal": True, "rope.dimension_count": ours["head_dim"]}
    neutral |= {"vocab_size": ours["vocab_size"]}
    neutral |= {"rope.scaling.type": "none", "rope.scaling.factor": 1.0, "expert_count": 0}
    plan.implied |= {f"{prefix}.{key}": value for key, value in neutral.items()}
    plan.closed = (f"{prefix}.",)


def _put_tokenizer(plan: Plan, ours: dict[str, Any]) -> None:
    """llama.cpp's kinds of token. Qwen's added ones start at its padding token."""
    tokens, kinds = list(ours["tokens"]), list(ours["token_type"])
    for index, token in enumerate(tokens):
        if token == f"<|unused_{index}|>":
            tokens[index], kinds[index] = f"[PAD{index}]", int(gguf.TokenType.UNUSED)
        elif index >= ours["padding_token_id"] and kinds[index] != gguf.TokenType.CONTROL:
            marker = token.startswith("<|") and token.endswith("|>")
            kinds[index] = int(gguf.TokenType.CONTROL if marker else gguf.TokenType.USER_DEFINED)
    plan.put("tokenizer.ggml", **ours | {"tokens": tokens, "token_type": kinds})
    plan.optional |= {"tokenizer.ggml.add_bos_token", "tokenizer.ggml.padding_token_id"}
    plan.labels |= {"tokenizer.ggml.bos_token_id": ours["eos_token_id"], "tokenizer.chat_template": _CHATML}


def _wrong_positions(file: StoredModel, table: PlannedTensor) -> str | None:
    """Only a chunk's rows are read. Other converters compute them in float32, and may store them in less."""
    record = file.tensors.get(table.name)
    if record is None or table.given is None:
        return "is missing"
    if len(record.shape) != 2 or record.shape[0] < _CHUNK_ROWS or record.shape[1] != table.shape[1]:
        return f"has shape {list(record.shape)}, not {list(table.shape)}"
    allowed = {"f32": 2.0**-18, "f16": 2.0**-11, "bf16": 2.0**-8}.get(record.type)
    if allowed is None:
        return f"is stored as {record.type}, but must be f32, f16 or bf16"
    error = np.abs(file.values(table.name)[:_CHUNK_ROWS] - table.given[:_CHUNK_ROWS]).max()
    return None if error <= allowed else f"is up to {error:.2g} away from its formula"
