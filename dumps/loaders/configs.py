"""Configs as upstream resolves them."""

from __future__ import annotations

import dataclasses
import importlib.util
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dumps.errors import DumpError
from dumps.upstream import require

if TYPE_CHECKING:
    from convert.checkpoint import Checkpoint, Saved

# A distilled model's base has other sizes, and the weights show them.
_SIZE = re.compile(r".*(layers?|blocks|size|_dim|d_model|units|positions|_ctx|_state|layer_types)")
_FUNASR_SECTIONS = ("encoder_conf", "audio_encoder_conf", "audio_adaptor_conf", "frontend_conf", "llm_conf")


def completed(own: Mapping[str, Any], base: Mapping[str, Any], depth: int = 4) -> dict[str, Any]:
    """A config without its nulls, and with the base's value for each setting that it lacks."""
    own = {key: value for key, value in own.items() if value is not None}
    has_rope = "rope_theta" in own or "rope_theta" in str(own.get("rope_parameters"))
    left_out = (_SIZE.fullmatch, lambda key: has_rope and key.startswith("rope_"))
    base = {k: v for k, v in base.items() if v is not None and not any(test(str(k)) for test in left_out)}
    whole = base | own
    for key, value in whole.items():
        if depth and isinstance(value, dict):
            inherited = base.get(key)
            whole[key] = completed(
                own.get(key, {}), inherited if isinstance(inherited, dict) else {}, depth - 1
            )
    return whole


def funasr_paths(checkpoint: Checkpoint) -> dict[str, Any]:
    """The files that funasr finds from the folder's configuration.json, as it sets them in the config."""
    path = checkpoint.side.file("configuration.json")
    listed = (checkpoint.side.json("configuration.json") or {}).get("file_path_metas")
    if not path or not listed or not importlib.util.find_spec("funasr"):  # `trusted` says so
        return {}
    resolve = require("funasr.download.download_model_from_hub", "'funasr[knf]'").add_file_root_path
    return dict(resolve(str(path.parent), listed, {}))


def inside(checkpoint: Checkpoint, path: object) -> Path | None:
    """One of those paths, unless it leads out of the checkpoint's folder."""
    for folder in checkpoint.side.folders:
        if isinstance(path, str) and Path(path).is_relative_to(folder):
            name = Path(path).relative_to(folder).as_posix()
            return Path(path) if checkpoint.side.named(name) == name else None
    return None


def as_funasr_resolves(checkpoint: Checkpoint) -> Saved:
    """What is saved. For a funasr model, that is the weight file that funasr picks, and references followed."""
    saved = checkpoint.saved
    assert saved
    if not any(".encoders0." in name for name in saved.tensors):
        return saved
    chosen = inside(checkpoint, funasr_paths(checkpoint).get("init_param")) if saved.path.is_dir() else None
    if chosen and chosen.parent == saved.path and not checkpoint.weight_files[0].is_relative_to(chosen):
        saved = saved.beside(chosen)
    sections = {key: saved.config[key] for key in _FUNASR_SECTIONS if isinstance(saved.config.get(key), dict)}
    for name, section in sections.items():
        for key, value in section.items():
            if isinstance(value, str) and re.fullmatch(r"\$\{[\w.]+\}", value):
                omegaconf = require("omegaconf", "'funasr[knf]'")
                try:
                    whole = omegaconf.OmegaConf.create(saved.config)
                    sections[name] = sections[name] | {key: whole[name][key]}
                except omegaconf.errors.OmegaConfBaseException as error:
                    raise DumpError(
                        f"{checkpoint.label}: funasr cannot resolve {name}.{key}, {value}.\nWrite its value there."
                    ) from error
    return dataclasses.replace(saved, config=saved.config | sections)
