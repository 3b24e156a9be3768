import argparse
import shutil

from convert.system.cache_folder import cache_dir
from parity import cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="remove everything that no run is using")


def run(arguments: argparse.Namespace) -> int:
    root = cache_dir()
    if arguments.clear:
        cache.trim(0)
        shutil.rmtree(root / "seeded", ignore_errors=True)
    entries, seeded = (cache.size_of(root / name) / 1e9 for name in ("entries", "seeded"))
    print(root)
    print(f"conversions and results: {entries:.2f} GB of {cache.capacity() / 1e9:g} (${cache.SIZE_VARIABLE})")
    print(f"seeded checkpoints: {seeded:.2f} GB")
    return 0
