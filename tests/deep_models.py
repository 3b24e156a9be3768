"""Seeded checkpoints that are as deep as the published models, and as narrow as the small seeded ones."""

import json
import re
import shutil
from unittest import mock

import safetensors.torch

import convert
from convert.models import REGISTRY, sanm

# Whisper's seeded model has whisper-tiny's four blocks already.
_STACKS = {
    "qwen3-asr": (
        "audio_tower.layers",
        18,
        lambda config: config["thinker_config"]["audio_config"],
        "encoder_layers",
    ),
    "qwen3-embedding": ("layers", 28, lambda config: config, "num_hidden_layers"),
}


def deepened(arch, folder):
    if arch in ("sensevoice", "funasr-nano"):
        config = sanm.seed_config(False) | {"num_blocks": 50, "tp_blocks": 20}
        folder.mkdir()
        with mock.patch.object(sanm, "seed_config", lambda full: config):
            REGISTRY[arch].seed(folder, False)
        return folder
    shutil.copytree(convert.open_source(arch, "seeded").weight_files[0].parent, folder)
    if arch in _STACKS:
        stack, depth, section, key = _STACKS[arch]
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        for name, value in list(tensors.items()):
            if found := re.fullmatch(rf"(.*{stack})\.3\.(.*)", name):
                # Each further block has the last one's values in another order.
                tensors |= {
                    f"{found[1]}.{n}.{found[2]}": value.roll(n, 0).roll(2 * n, -1) for n in range(4, depth)
                }
        safetensors.torch.save_file(tensors, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        section(config)[key] = depth
        (folder / "config.json").write_text(json.dumps(config))
    return folder
