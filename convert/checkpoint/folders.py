"""Which files of a folder hold the weights."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from convert.checkpoint.containers import Container, open_container
from convert.checkpoint.side_files import SideFiles, funasr_files, is_inside, read_json, read_text
from convert.errors import ConvertError

DEEPSPEED = "mp_rank_00_model_states.pt"
ADAPTERS = ("adapter_model.safetensors", "adapter_model.bin")
# In order of preference. Other files may lie beside these, such as large-v3's float32 shards.
WEIGHT_FILES = (
    *(
        "model.safetensors",
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "pytorch_model.bin.index.json",
    ),
    *("model.pt", DEEPSPEED, *ADAPTERS),
    *("weights.safetensors", "weights.npz", "model.bin", "whisper.ckpt"),  # MLX, CTranslate2 and SpeechBrain
)
NAMING_WEIGHTS = ("configuration.json", "config.json")  # these may name another file than the usual one
STEP = re.compile(r"checkpoint-\d+")
_WEIGHT_LIKE = re.compile(r"[^./][^/]*\.(safetensors|index(\.\w+)?\.json|bin|pth?|ckpt|pt\.[\w.]+)")
_TRAINING_STATE = re.compile(r"optimizer|scheduler|rng_state|scaler|training_args")
_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.")


@dataclass(frozen=True)
class WeightFiles:
    container: Container
    files: list[Path]
    side: SideFiles
    notes: list[str]


def is_weight_name(name: str) -> bool:
    return bool(_WEIGHT_LIKE.fullmatch(name)) and not _TRAINING_STATE.match(name)


def pick_weights(names: Collection[str], where: object) -> str:
    """The weight file or shard index among the names in a folder or a hub repository."""
    if usual := next((name for name in WEIGHT_FILES if name in names), None):
        adapter = next((name for name in ADAPTERS if name in names), None)
        if adapter and usual not in ADAPTERS and "adapter_config.json" in names:
            raise ConvertError(
                f"{where} holds both {usual} and {adapter}, and the adapter may or may not be merged in. "
                f"Pass {usual} itself, or {adapter} with its base as --base."
            )
        return usual
    found = sorted(name for name in names if is_weight_name(name))
    whole = [name for name in found if not _SHARD.search(name)]
    if len(whole) == 1:
        return whole[0]
    if whole:
        raise ConvertError(f"{where} holds several weight files ({', '.join(whole[:6])}). Pass one of them.")
    if found:
        return found[0]
    if steps := sorted(name for name in names if STEP.fullmatch(name)):
        raise ConvertError(f"{where} holds no weights itself. Pass a folder in it: {', '.join(steps[-6:])}.")
    raise ConvertError(
        f"{where} holds no weights (model.safetensors, pytorch_model.bin, model.pt or an index of shards). "
        "Pass the folder that does, or the file itself."
    )


def named_weights(side: SideFiles, names: Collection[str]) -> str | None:
    """The one of `names` that a config tells funasr or transformers to load."""
    given = {
        "configuration.json": ("init_param", funasr_files(side).get("init_param")),
        "config.json": ("transformers_weights", (side.json("config.json") or {}).get("transformers_weights")),
    }
    for file, (key, value) in given.items():
        if not isinstance(value, str) or (name := value.replace("\\", "/").rpartition("/")[2]) == "model.pt":
            continue  # a trainer copies the file with that name in it, whatever it goes on to save
        if name in names and (value.removeprefix("./") == name or not side.file(value)):
            return name
        raise ConvertError(
            f"{side.file(file)} names {value!r:.200} as {key}, which is not beside it. Pass the weight file itself."
        )
    return None


def _choose(folder: Path, notes: list[str]) -> Path:
    names = sorted(entry.name for entry in folder.iterdir())
    side = SideFiles([folder])
    named = named_weights(side, names)
    usual = "model.pt" in names and funasr_files(side).get("init_param") == "model.pt"
    chosen = named or ("model.pt" if usual else pick_weights(names, folder))
    others = [name for name in names if is_weight_name(name) or STEP.fullmatch(name)]
    if others := [name for name in others if name != chosen and not _SHARD.search(name)]:
        why = ", as its config says," if named else ""
        more = f" and {len(others) - 6} more" if len(others) > 6 else ""
        notes.append(
            f"took {chosen}{why} and left {', '.join(others[:6])}{more}; pass one of those to use it"
        )
    return folder / chosen


def open_weights(path: Path) -> WeightFiles:
    """Open a weight file, a shard index, or the folder that holds one."""
    if (path / "snapshots").is_dir() and (path / "refs" / "main").is_file():
        revision = read_text(path / "refs" / "main").strip()
        if is_inside(path / "snapshots", revision):
            path = path / "snapshots" / revision
    notes: list[str] = []
    for _ in range(2):  # DeepSpeed's model.pt is itself a folder
        if path.is_dir():
            path = _choose(path, notes)
    if path.is_symlink() and not path.exists():
        raise ConvertError(f"{path} is a link to a file that is gone. Download the model again.")

    folders = [path.parent]
    home = path.parent.resolve()
    if path.name == DEEPSPEED or STEP.fullmatch(home.name):
        folders.append(home.parent)  # trainers leave the tokenizer in the run's folder
    if path.suffix == ".json":
        container, files = _open_index(path)
    elif _SHARD.search(path.name):
        container, files = _open_numbered(path)
    else:
        container, files = open_container(path), [path]
    return WeightFiles(container, files, SideFiles(folders), notes)


def shard_map(index: Path) -> dict[str, str]:
    """Tensor name -> shard name. No shard may lie outside the index's folder."""
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict) or not listed or not all(isinstance(v, str) for v in listed.values()):
        raise ConvertError(f"{index} is not an index of shards (no weight_map). Pass the model's folder.")
    for shard in set(listed.values()):
        if not is_inside(index.parent, shard):
            raise ConvertError(
                f"{index} names {shard!r}, which is outside its folder. Put the shards beside the index."
            )
    return listed


def _open_index(index: Path) -> tuple[Container, list[Path]]:
    listed = shard_map(index)
    shards = [index.parent / name for name in sorted(set(listed.values()))]
    container = _join(shards, f"is listed in {index.name}")
    for name, shard in listed.items():
        if name not in container.tensors:
            raise ConvertError(
                f"{index.parent / shard} lacks {name}, which {index.name} places there. "
                "Download the shards again, all from one revision."
            )
    return container, [index, *shards]


def _open_numbered(shard: Path) -> tuple[Container, list[Path]]:
    """Shards whose names say how many there are need no index."""
    total = _SHARD.findall(shard.name)[0]
    names = (_SHARD.sub(f"-{n:05}-of-{total}.", shard.name) for n in range(1, int(total) + 1))
    shards = [shard.with_name(name) for name in names]
    return _join(shards, f"belongs with {shard.name}"), shards


def _join(shards: list[Path], why: str) -> Container:
    joined = Container({})
    for shard in shards:
        if not shard.exists():
            raise ConvertError(
                f"{shard} {why} but is missing. "
                f"Download it again, or pass the folder that holds all {len(shards)} shards."
            )
        tensors = open_container(shard).tensors
        if twice := tensors.keys() & joined.tensors.keys():
            raise ConvertError(
                f"{shard} repeats {min(twice)} from another shard. Download them again, all from one revision."
            )
        joined.tensors.update(tensors)
    return joined
