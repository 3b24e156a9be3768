"""The small files around the weights: where they are, and how their text is read."""

import glob
import json
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from convert.checkpoint import bounds
from convert.checkpoint.containers import AGAIN
from convert.errors import ConvertError
from convert.system.files import refuse_placeholder, unreadable

SEEDED_MARKER = "seeded.json"
TEMPLATE = "chat_template.jinja"
TEXT_MODEL = (
    *("config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"),
    *("vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
)
# The side files that enter the digest. Files and goldens store it, so this list never changes.
DIGESTED = (
    *TEXT_MODEL,
    *(f"Qwen*/{name}" for name in TEXT_MODEL),
    *("preprocessor_config.json", "processor_config.json", "chat_template.json", "chat_template.jinja"),
    *(
        "config.yaml",
        "configuration.json",
        "*.mvn",
        "*.model",
        "adapter_config.json",
        "1_Pooling/config.json",
    ),
)
# Every side file that a converter or a reference may read, but for those that funasr's config names.
PATTERNS = (
    *DIGESTED,
    f"Qwen*/{TEMPLATE}",
    *(
        "vocab.txt",
        "modules.json",
        "sentence_bert_config.json",
        "config_sentence_transformers.json",
        "*_Pooling/config.json",
    ),
)


def read_bytes(path: Path, limit: int = bounds.SIDE_FILE_BYTES) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise unreadable(path, error) from error
    if len(data) > limit:
        raise ConvertError(f"{path} is over the limit of {limit:,} bytes for such a file. {AGAIN}")
    refuse_placeholder(path, data[:64])
    return data


def read_text(path: Path, limit: int = bounds.SIDE_FILE_BYTES) -> str:
    """UTF-8 whatever the locale, or UTF-16 where a byte order mark says so, with LF line ends."""
    data = read_bytes(path, limit)
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ConvertError(
            f"{path} is not UTF-8 at byte {error.start:,}; it may have been saved in a Windows code page. "
            "Save it as UTF-8, or copy it again from the original model."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise ConvertError(f"{path} is not valid JSON ({error}). Repair it, or copy it again.") from error
    if not isinstance(content, dict):
        raise ConvertError(f"{path} does not hold a JSON object. Repair it, or copy it again.")
    return content


def read_yaml(path: Path) -> dict[str, Any]:
    import yaml

    try:
        content = yaml.safe_load(read_text(path, bounds.YAML_BYTES))
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, RecursionError) as error:
        reason = " ".join(str(error).split())[:160]
        raise ConvertError(f"{path} is not plain YAML ({reason}). Repair it, or copy it again.") from error
    if not isinstance(content, dict):
        raise ConvertError(f"{path} does not hold a YAML mapping. Repair it, or copy it again.")
    return content


def is_inside(folder: Path, name: str) -> bool:
    """Whether a name taken from a checkpoint stays in its folder, or in the blobs of its hub cache."""
    if not name.isprintable() or Path(name).is_absolute() or ".." in Path(name).parts:
        return False
    home, real = Path(os.path.realpath(folder)), Path(os.path.realpath(folder / name))
    # A model's own blobs, and those that all the cache's models share.
    models = [up.parent for up in home.parents if up.name == "snapshots"]
    caches = [model.parent for model in models if model.name.startswith("models--")]
    blobs = [(owner / "blobs").resolve() for owner in (*models, *caches)]
    return any(real.is_relative_to(allowed) for allowed in (home, *blobs))


class SideFiles:
    """One checkpoint's own side files. The first folder that has a name wins."""

    def __init__(self, folders: Iterable[Path]) -> None:
        self.folders = tuple(folders)

    def file(self, name: str) -> Path | None:
        for path in (folder / name for folder in self.folders):
            if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on an overlong name)
                return path
            if os.path.lexists(path) and not os.path.exists(path):  # noqa: PTH110
                raise ConvertError(f"{path} is a link to a file that is gone. {AGAIN}")
        return None

    def json(self, name: str) -> dict[str, Any] | None:
        path = self.file(name)
        return read_json(path) if path else None

    def named(self, value: object) -> str | None:
        """The name here of a path from a config, which may be absolute and from another machine."""
        if not isinstance(value, str):
            return None
        for name in (value, value.replace("\\", "/").rstrip("/").rpartition("/")[2]):
            for folder in self.folders:
                if name and is_inside(folder, name) and os.path.exists(folder / name):  # noqa: PTH110
                    return name
        return None

    def known(self, patterns: Sequence[str] = DIGESTED) -> dict[str, Path]:
        return {
            path.relative_to(folder).as_posix(): path
            for folder in reversed(self.folders)
            for pattern in patterns
            for path in folder.glob(pattern)
            if path.is_file()
        }


def funasr_files(side: SideFiles) -> dict[str, Any]:
    """What configuration.json gives as the paths of the model's files."""
    files = (side.json("configuration.json") or {}).get("file_path_metas")
    return files if isinstance(files, dict) else {}


def funasr_paths(side: SideFiles) -> list[str]:
    """Patterns for the side files that configuration.json names, and for those in the folders that it names."""
    files = funasr_files(side)
    sections = (section.values() for section in files.values() if isinstance(section, dict))
    named = (name for names in ([files.get("config")], *sections) for name in names if isinstance(name, str))
    return with_contents(name for name in named if is_inside(side.folders[0], name))


def with_contents(names: Iterable[str]) -> list[str]:
    """Patterns for these files, or for the side files in these folders."""
    patterns = [glob.escape(Path(name).as_posix()) for name in names if Path(name).parts]
    return patterns + [f"{name}/{file}" for name in patterns for file in (*TEXT_MODEL, TEMPLATE)]
