"""Fetches from the Hugging Face hub only the files that a conversion reads, all from one commit."""

import contextlib
import fnmatch
import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from convert.checkpoint.folders import NAMING_WEIGHTS, STEP, named_weights, pick_weights, shard_map
from convert.checkpoint.side_files import PATTERNS, SideFiles, funasr_paths, read_json
from convert.errors import ConvertError
from convert.system.atomic import atomic_output
from convert.system.cache_folder import cache_dir

_REPOSITORY = r"(?P<repository>\w[\w.-]*/\w[\w.-]*)"
_REVISION = r"(?P<revision>refs/(?:pr|convert)/\w+|\w[\w.%+-]*)"
_PATH = r"(?P<path>(?:/\w[^/@?#\\]*)*)/?"
_URL = r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/"
_FORMS = (
    rf"{_URL}{_REPOSITORY}(?:/(?:tree|blob|resolve|commit)/{_REVISION}{_PATH}|/?)(?:[?#].*)?",
    rf"{_REPOSITORY}(?:@{_REVISION})?{_PATH}",
    rf"{_REPOSITORY}{_PATH}@{_REVISION}",
)


@dataclass(frozen=True)
class Address:
    repository: str
    revision: str = "main"
    path: str = ""  # a folder or a weight file in it

    @classmethod
    def parse(cls, text: str) -> "Address | None":
        """Of owner/name, with @revision and a path in either order, or of a page of the hub."""
        found = next(filter(None, (re.fullmatch(form, text, re.ASCII) for form in _FORMS)), None)
        if found is None or len(text) > 500:
            return None
        revision, path = unquote(found["revision"] or "main"), unquote(found["path"] or "").strip("/")
        if ".." in f"{revision}/{path}" or not (revision + path).isprintable():
            return None
        return cls(found["repository"], revision, path)

    def __str__(self) -> str:
        revision = "" if self.revision == "main" else f"@{self.revision}"
        return f"{self.repository}{revision}/{self.path}".rstrip("/")


@dataclass(frozen=True)
class Fetched:
    path: Path
    commit: str
    unchecked: bool = False  # another program cached it, and the hub could not say whether it is whole


def is_url(text: str) -> bool:
    return bool(re.match(_URL, text))


def fetch(address: Address, failure: str, fix: str) -> Fetched:
    """The model in the hub cache. Once it is complete there, the network is not used again."""
    import huggingface_hub.errors

    # The hub cache cannot tell a file that was never fetched from one that does not exist, so keep a receipt.
    suffix = (
        "" if str(address) == address.repository else hashlib.sha256(str(address).encode()).hexdigest()[:16]
    )
    receipt = cache_dir() / "hub" / f"{address.repository.replace('/', '--')}{suffix}.json"
    folder, whole = _cached(address), None
    with contextlib.suppress(ConvertError):
        match read_json(receipt):
            case {"version": 2, "revision": str(commit), "files": [*names]} if (
                folder and commit == folder.name
            ):
                whole = bool(names) and all((folder / str(name)).is_file() for name in names)
    if folder and whole:
        return Fetched(folder / address.path, folder.name)
    try:
        try:
            info = huggingface_hub.model_info(address.repository, revision=address.revision)
        except Exception:  # the hub client raises its HTTP library's errors as well as its own
            if folder and whole is None and _holds_weights(folder / address.path):
                return Fetched(folder / address.path, folder.name, unchecked=True)
            raise
        commit = str(info.sha)
        _record(receipt, json.dumps({"version": 2, "revision": commit, "files": []}))
        names = _download(address, commit, [each.rfilename for each in info.siblings or ()])
    except ConvertError:
        raise
    except Exception as error:
        # This one says only that the cache lacks the file; its cause says why the hub did not send it.
        hidden = isinstance(error, huggingface_hub.errors.LocalEntryNotFoundError) and error.__cause__
        lines = (line.strip() for line in str(hidden or error).splitlines() if "Request ID" not in line)
        reason = " ".join(filter(None, lines)).rstrip(".") or type(error).__name__
        raise ConvertError(f"{failure} ({reason[:600]}). {fix}") from error
    _record(receipt, json.dumps({"version": 2, "revision": commit, "files": names}))
    if address.revision != commit:  # as the hub's client does when it is given the name
        _record(_home(address) / "refs" / address.revision, commit)
    return Fetched(_home(address) / "snapshots" / commit / address.path, commit)


def _record(path: Path, text: str) -> None:
    with contextlib.suppress(OSError, ConvertError):  # without it, the next run only asks again
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_output(path) as temporary:
            temporary.write_text(text, encoding="utf-8")


def _home(address: Address) -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE) / f"models--{address.repository.replace('/', '--')}"


def _cached(address: Address) -> Path | None:
    commit = address.revision
    with contextlib.suppress(OSError, ValueError):
        commit = (_home(address) / "refs" / commit).read_text(encoding="ascii").strip()
    return folder if (folder := _home(address) / "snapshots" / commit).is_dir() else None


def _holds_weights(path: Path) -> bool:
    with contextlib.suppress(ConvertError, OSError):
        return path.is_file() or bool(pick_weights([entry.name for entry in path.iterdir()], path))
    return False


def _download(address: Address, commit: str, listed: list[str]) -> list[str]:
    """Side files first, so that a folder with weights in it is whole."""
    import huggingface_hub

    fetched: dict[str, Path] = {}

    def get(name: PurePosixPath) -> Path:
        if str(name) not in fetched:
            path = huggingface_hub.hf_hub_download(address.repository, str(name), revision=commit)
            fetched[str(name)] = Path(path)
        return fetched[str(name)]

    def get_matching(folder: PurePosixPath, *patterns: str) -> None:
        for pattern in (str(folder / pattern) for pattern in patterns):
            for name in fnmatch.filter(listed, pattern):
                if name.count("/") == pattern.count("/"):
                    get(PurePosixPath(name))

    path = PurePosixPath(address.path)
    folder = path.parent if address.path in listed else path
    paths = map(PurePosixPath, listed)
    inside = {file.relative_to(folder).parts[0] for file in paths if file.is_relative_to(folder)}
    if not inside:
        raise ConvertError(
            f"{address.repository} has no {address.path or 'files'} at {address.revision}. Check the name."
        )
    get_matching(folder, *NAMING_WEIGHTS)
    side = SideFiles([_home(address) / "snapshots" / commit / folder])
    weights = (
        path.name if address.path in listed else named_weights(side, inside) or pick_weights(inside, address)
    )
    for each in {folder, folder.parent if STEP.fullmatch(folder.name) else folder}:
        get_matching(each, *PATTERNS, *funasr_paths(side))
    get_matching(folder, "*_Dense/config.json", "*_Dense/model.safetensors")  # of an embedder
    if (index := get(folder / weights)).suffix == ".json":
        for shard in sorted(set(shard_map(index).values())):
            get(folder / shard)
    elif numbered := re.search(r"-\d{5}(?=-of-\d{5}\.)", weights):
        get_matching(folder, weights.replace(numbered[0], "-?????", 1))
    return list(fetched)
