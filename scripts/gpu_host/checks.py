"""The steps that are no `parity` command: python -m gpu_host.checks NAME ARGUMENTS."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import convert

_FAULTY = {"enc.blocks.1.attn.v.weight": "block_1_out", "enc.blocks.3.ffn.fc1.weight": "block_3_out"}


def device(backend: str) -> None:
    """With ggml's log, which says why a driver did not start."""
    os.environ["GGML_PARITY_LOG"] = "1"
    import native

    print("ggml", native.ggml_version(), *native.devices(), sep="\n")
    if backend not in (each.kind for each in native.devices()):
        sys.exit(f"error: ggml sees no {backend} device.")


def whisper_small(folder: str) -> None:
    """The seeded Whisper, with whisper-small's encoder."""
    from transformers import WhisperConfig, WhisperModel

    from convert import seeded
    from convert.models import log_mel, random_weights

    target = Path(shutil.copytree(seeded.folder("whisper", "seeded-full"), folder, dirs_exist_ok=True))
    config = json.loads((target / "config.json").read_text()) | {"d_model": 768, "encoder_layers": 12}
    for side in ("encoder", "decoder"):
        config |= {f"{side}_ffn_dim": 3072, f"{side}_attention_heads": 12}
    random_weights.save_json(target / "config.json", config)
    gains = {"[qk]_proj": random_weights.QUERY_KEY_GAIN, "conv1": 2.0, "conv2": 0.3, "out_proj|fc2": 0.1}
    shapes = random_weights.shapes_of(lambda: WhisperModel(WhisperConfig(**config)), "model.")
    tensors = random_weights.weights(shapes, gains, outliers=r"layers\.1\.fc2")
    positions = (0.2 * log_mel.sinusoids(1500, 768)).astype("float16")
    tensors["model.encoder.embed_positions.weight"] = positions.astype("float32")
    random_weights.save_weights(target / "model.safetensors", tensors)


def kernels(backend: str, arch: str, model: str, type: str) -> None:
    from parity.cli import main

    with tempfile.TemporaryDirectory() as folder:
        convert.convert(arch, model, path := Path(folder, "model.gguf"), type=type)
        sys.exit(main(["kernels", "--file", str(path), "--device", backend]))


def probes(backend: str, model: str) -> None:
    """What the engine measures as it loads, and the precision that it then declares."""
    os.environ["GGML_PARITY_LOG"] = "1"
    import native

    with tempfile.TemporaryDirectory() as folder:
        for type in ("f32", "f16", "q8_0"):
            convert.convert("whisper", model, path := Path(folder, f"{type}.gguf"), type=type)
            for f16_sums in (True, False):
                encoder = native.load(path, backend, f16_sums=f16_sums)
                print(f"{type} weights, {f16_sums=}: {encoder.precision}, flash={encoder.flash}")


def faults(backend: str, model: str) -> None:
    """Two matrices that are a tenth too large must fail their own blocks, and no other."""
    import gguf

    import parity

    with tempfile.TemporaryDirectory() as folder:
        convert.convert("whisper", model, path := Path(folder, "faulty.gguf"), type="f16")
        for tensor in gguf.GGUFReader(path, "r+").tensors:
            if tensor.name in _FAULTY:
                tensor.data[:] *= 1.1
        report = parity.run(model=model, file=path, device=backend, signal="speech:176000", cause_budget=0)
    print(report)
    failing = [row["name"] for row in report.to_dict()["cases"][0]["tensors"] if row["status"] == "fail"]
    if failing != list(_FAULTY.values()):
        sys.exit(f"error: the faults are in {list(_FAULTY.values())}, and what failed is {failing}.")


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    globals()[name.replace("-", "_")](*arguments)
