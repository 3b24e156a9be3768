"""Our packages have plain names, so a user's own convert.py or dumps/ can come first on Python's path."""

import importlib.util
from pathlib import Path

from parity.errors import ParityError


def require_ours(*packages: str) -> None:
    """Refuse before the other module is imported, since importing runs it."""
    home = Path(__file__).resolve().parents[1]
    for name in packages:
        spec = importlib.util.find_spec(name)
        found = Path(spec.origin).resolve() if spec and spec.origin else None
        if found and found != home / name / "__init__.py":
            theirs = found.parent if found.stem == "__init__" else found
            raise ParityError(
                f"{theirs} hides ggml-parity's own `{name}` package, since it comes first on Python's path.\n"
                "Rename it, or keep its folder off the path: `python -P` and the `parity` command leave out "
                "the script's folder."
            )
