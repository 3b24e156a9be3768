"""A GGUF of llama.cpp against any checkpoint of transformers: its weights by value, and its settings by their usual names."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gguf
import numpy as np

from convert.formats import weight_types
from convert.formats.gguf_reader import GgufFile, split_parts
from convert.formats.stored import Mismatch
from parity.graph.binding import Binder, Bound, is_plain
from parity.graph.store import Stored
from parity.graph.tensor import Tensor
from parity.graph.values import Leaf
from parity.progress import counted

# Each key after the architecture's name, and what configs call it. A setting that fixes a shape shows in the weights.
_SETTINGS = {
    "attention.head_count": ("num_attention_heads",),
    "attention.layer_norm_rms_epsilon": ("rms_norm_eps", "norm_eps", "layer_norm_epsilon"),
    "attention.layer_norm_epsilon": ("layer_norm_eps", "layer_norm_epsilon", "norm_epsilon", "norm_eps"),
    "attn_logit_softcapping": ("attn_logit_softcapping",),
    "final_logit_softcapping": ("final_logit_softcapping",),
    "expert_used_count": ("num_experts_per_tok",),
}
_OF_ROPE = {
    "freq_base": "rope_theta",
    "scaling.factor": "factor",
    "scaling.original_context_length": "original_max_position_embeddings",
}
_POOLINGS = {"mean": 1, "cls": 2, "lasttoken": 3}  # llama.h
_OF_ROPES_INPUT = re.compile(r"attn_(q|k|qkv)(_\w+)?\.")  # converters reorder these rows to suit their RoPE
_COMPUTED = "rope_"  # the names of tensors that the converter computes from the config start so


def setting_faults(
    metadata: Mapping[str, Any], config: Any, window: int | None, pooling: str | None
) -> Iterator[Mismatch]:
    arch = metadata.get("general.architecture")
    for key, (wanted, required) in _expected(config, window, pooling).items():
        found = metadata.get(name := f"{arch}.{key}")
        if found is None and required:
            yield Mismatch(name, f"is missing, and the checkpoint has {wanted!r}")
        elif isinstance(found, int | float | str) and found != (
            float(np.float32(wanted)) if isinstance(found, float) and not isinstance(wanted, str) else wanted
        ):
            yield Mismatch(
                name,
                f"is {f'{found:.7g}' if isinstance(found, float) else repr(found):.80}, but the checkpoint has {wanted!r}",
            )


def _expected(config: Any, window: int | None, pooling: str | None) -> dict[str, tuple[Any, bool]]:
    """Each value, and whether a file must state it."""
    found: dict[str, tuple[Any, bool]] = {}
    for key, names in _SETTINGS.items():
        values = (getattr(config, name, None) for name in names)
        if (value := next((each for each in values if isinstance(each, int | float)), None)) is not None:
            found[key] = value, False
    stated = getattr(config, "rope_parameters", None) or {}
    rope = stated if "rope_type" in stated else stated.get("full_attention") or {}
    if kind := rope.get("rope_type"):
        plain = kind in ("linear", "yarn")  # the others are folded into tensors
        found |= {
            f"rope.{key}": (rope[name], plain and name == "factor")
            for key, name in _OF_ROPE.items()
            if rope.get(name) and (plain or name == "rope_theta")
        }
        found |= {"rope.scaling.type": (kind, kind == "yarn")} if plain else {}
        found |= {"rope.scaling.factor": (1.0, False)} if kind == "default" else {}
    if local := (stated.get("sliding_attention") or {}).get("rope_theta"):
        found["rope.freq_base_swa"] = local, False
    found |= {"attention.sliding_window": (window, True)} if window else {}
    return found | ({"pooling_type": (_POOLINGS[pooling], True)} if pooling in _POOLINGS else {})


def bound_weights(file: GgufFile, binder: Binder) -> dict[str, Bound]:
    found, parts = {}, split_parts(file.path)
    for name, record in counted("weights", list(file.tensors.items())):
        shape = (1, 1, 1, *record.shape)[-4:]
        block = gguf.GGML_QUANT_SIZES[weight_types.ggml_type(record.type)]
        tensor = Tensor("", record.type, shape, name=name, block=block, is_weight=True, lasting=name)
        leaf = Leaf(
            tensor, shape, 0, stored=Stored(record.type, record.nbytes, (parts[record.part], record.offset))
        )
        binder.tables.update([leaf] if "embd" in name else [])
        found[name] = binder(leaf)
    return found


def weight_faults(
    file: GgufFile, bounds: Mapping[str, Bound], upstream: Mapping[str, Callable[[], Any]]
) -> Iterator[Mismatch]:
    """`upstream` has the tensors that a file must hold. Where the gguf package has a name for one, it must be there."""
    place_of = _places(file)
    expected: dict[str, list[str]] = {}
    for name in upstream:
        expected.setdefault(place_of(name) or "", []).append(name)
    held = {name for bound in bounds.values() for name in bound.names}
    for name, bound in bounds.items():
        own = expected.get(name, [])
        if bound.fault:
            yield Mismatch(name, bound.fault)
        elif name.startswith(_COMPUTED) or set(own) & set(bound.names):
            continue
        elif own and _is_a_copy(file, name, upstream[own[0]]()):
            held.update(own)
        elif not bound.names and not (not own and is_plain(file.values(name))):
            yield Mismatch(
                name, f"is not the checkpoint's {own[0]}" if own else "is none of the checkpoint's tensors"
            )
        elif (
            own
            and any(
                place_of(each) not in (None, name) and place_of(each) in bounds and each in upstream
                for each in bound.names
            )
            and not _same(upstream[own[0]](), upstream.get(bound.names[0]))
        ):
            yield Mismatch(name, f"holds {bound.names[0]}, and not {own[0]}")
    for name in (each for each in upstream if each not in held and place_of(each) not in bounds):
        if not any(_same(upstream[name](), upstream.get(each)) for each in held):
            yield Mismatch(place_of(name) or name, f"is missing; the checkpoint has {name}")


def reordered(file: GgufFile, bounds: Mapping[str, Bound], sizes: Mapping[str, int]) -> list[str]:
    """The tensors that are all rows of one of upstream's, in another order, but for those that RoPE reads."""
    whole = [
        name
        for name, bound in bounds.items()
        if bound.how == "by rows"
        and "embd" not in name
        and sizes.get(bound.names[0]) == math.prod(file.tensors[name].shape)
    ]
    return [name for name in whole if not _OF_ROPES_INPUT.search(name)]


def _places(file: GgufFile) -> Callable[[str], str | None]:
    arch = file.metadata.get("general.architecture")
    known = next((each for each, name in gguf.MODEL_ARCH_NAMES.items() if name == arch), None)
    count = file.metadata.get(f"{arch}.block_count")
    if known is None or not isinstance(count, int):
        return lambda name: None
    names = gguf.get_tensor_name_map(known, min(count, len(file.tensors)))
    return lambda name: next(
        filter(
            None,
            (
                names.get_name(each, (".weight", ".bias"))
                for each in (name, name.partition(".")[2], f"model.{name}")
            ),
        ),
        None,
    )


def _is_a_copy(file: GgufFile, name: str, values: Any) -> bool:
    """Of a tensor that the search by value cannot tell from others: a constant, or a short vector."""
    record = file.tensors[name]
    if math.prod(record.shape) != values.size or record.type not in weight_types.FLOATS:
        return False
    found, theirs = (
        np.sort(each, None) if _OF_ROPES_INPUT.search(name) else each.ravel()
        for each in (file.values(name), values.astype(np.float32))
    )
    return any(
        np.array_equal(
            found,
            weight_types.decode(weight_types.encode((theirs + more)[None], record.type), record.type)[0],
        )
        for more in (0, 1)
    )


def _same(values: Any, other: Callable[[], Any] | None) -> bool:
    return other is not None and (theirs := other()).shape == values.shape and np.array_equal(theirs, values)
