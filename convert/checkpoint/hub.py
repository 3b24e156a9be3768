"""Fetches from the Hugging Face hub only the files that a conversion reads."""

import contextlib
import fnmatch
import json
from pathlib import Path

from convert.checkpoint.folders import pick_weights, shard_map
from convert.checkpoint.side_files import PATTERNS, read_json
from convert.errors import ConvertError
from convert.system.atomic import atomic_output
from convert.system.cache_folder import cache_dir


def fetch(repository: str, failure: str, fix: str) -> Path:
    """The model's folder in the hub cache. Once it is complete there, the network is not used again."""
    # The hub cache cannot tell a file that was never fetched from one that does not exist, so keep a receipt.
    receipt = cache_dir() / "hub" / f"{repository.replace('/', '--')}.json"
    folder = _cached(repository)
    with contextlib.suppress(ConvertError):
        match read_json(receipt):
            case {"version": 1, "revision": str(revision), "files": [*names]} if folder:
                if revision == folder.name and all((folder / str(name)).is_file() for name in names):
                    return folder
    try:
        folder, names = _download(repository)
    except ConvertError:
        raise
    except Exception as error:  # the hub client raises its HTTP library's errors as well as its own
        with contextlib.suppress(ConvertError):
            if folder and pick_weights([entry.name for entry in folder.iterdir()], folder):
                return folder
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__).rstrip(".")
        raise ConvertError(f"{failure} ({reason[:200]}). {fix}") from error
    with contextlib.suppress(OSError, ConvertError):  # without a receipt, the next run only asks again
        receipt.parent.mkdir(parents=True, exist_ok=True)
        with atomic_output(receipt) as temporary:
            content = {"version": 1, "revision": folder.name, "files": names}
            temporary.write_text(json.dumps(content), encoding="utf-8")
    return folder


def _cached(repository: str) -> Path | None:
    from huggingface_hub import constants

    home = Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"
    try:
        folder = home / "snapshots" / (home / "refs" / "main").read_text(encoding="ascii").strip()
        return folder if folder.is_dir() else None
    except (OSError, ValueError):
        return None


def _download(repository: str) -> tuple[Path, list[str]]:
    import huggingface_hub

    listed = huggingface_hub.list_repo_files(repository)
    weights = pick_weights(listed, repository)
    path = Path(huggingface_hub.hf_hub_download(repository, weights))
    shards = sorted(set(shard_map(path).values())) if path.suffix == ".json" else []
    sides = [
        name
        for pattern in PATTERNS
        for name in fnmatch.filter(listed, pattern)
        if name.count("/") == pattern.count("/")
    ]
    for name in (*sides, *shards):
        huggingface_hub.hf_hub_download(repository, name)
    return path.parent, [weights, *sides, *shards]
