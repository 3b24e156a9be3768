"""Our engine as a program of its own, for capture. It runs one request, and imports as little as it can."""

import pickle
import sys
from pathlib import Path

if __name__ == "__main__":
    import native

    path, settings, request = pickle.loads(Path(sys.argv[1]).read_bytes())
    native.load(path, **settings).run(**request)
