"""Where files that can be rebuilt are kept."""

import os
from pathlib import Path

import platformdirs


def cache_dir() -> Path:
    """$GGML_PARITY_CACHE, or else the user's cache folder. It may not exist yet."""
    named = os.environ.get("GGML_PARITY_CACHE")
    return Path(named).expanduser() if named else platformdirs.user_cache_path("ggml-parity")
