"""Seeded checkpoints: built once in the published layout, and kept in the cache."""

import hashlib
import importlib.metadata
import inspect
import json
import shutil
import sys
from pathlib import Path

from convert import models
from convert.checkpoint.side_files import SEEDED_MARKER
from convert.errors import ConvertError
from convert.models import architecture
from convert.system.cache_folder import cache_dir

SIZES = ("seeded", "seeded-full")


def folder(arch: str, size: str) -> Path:
    """The checkpoint's folder. Concurrent callers wait for one build, and none sees it half made."""
    target = cache_dir() / "seeded" / f"{arch}-{size}-{_key(arch)}"
    if (target / SEEDED_MARKER).is_file():
        return target

    import filelock

    partial = target.with_name(f"{target.name}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{target}.lock"):
            if not (target / SEEDED_MARKER).is_file():
                print(f"building {size} weights for {arch}, once", file=sys.stderr)
                for leftover in (partial, target):
                    shutil.rmtree(leftover, ignore_errors=True)
                partial.mkdir()
                try:
                    architecture(arch).seed(partial, size == "seeded-full")
                    marker = {"version": 1, "arch": arch, "size": size}
                    (partial / SEEDED_MARKER).write_text(json.dumps(marker), encoding="utf-8")
                    partial.rename(target)
                finally:
                    shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise ConvertError(
            f"cannot build seeded weights in {target.parent}: {error.strerror or error}. "
            "Set GGML_PARITY_CACHE to a folder that can be written and has room."
        ) from error
    return target


def _key(arch: str) -> str:
    """Changes with the code that makes the weights, and with the libraries that name them."""
    spec = architecture(arch)
    state = hashlib.sha256()
    for path in sorted({Path(inspect.getfile(spec.seed)), *Path(models.__file__).parent.glob("*.py")}):
        state.update(path.read_bytes())
    for package in spec.seed_packages:
        try:
            state.update(importlib.metadata.version(package).encode())
        except importlib.metadata.PackageNotFoundError:
            raise ConvertError(
                f"seeded {arch} weights need the {package} package. Run: pip install 'funasr[knf]' sentencepiece"
            ) from None
    return state.hexdigest()[:12]
