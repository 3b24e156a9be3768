"""The `convert` command."""

import argparse
import contextlib
import sys
from collections import Counter
from collections.abc import Sequence

from convert import ARCHITECTURES, TYPES, ConvertError, convert
from convert.calibration import shown_progress
from convert.formats import registry
from convert.formats.weight_types import ALL_TYPES
from convert.system.console import run_command

DESCRIPTION = (
    "Convert a checkpoint to the file that transcribe.cpp, whisper.cpp, llama.cpp or ONNX Runtime loads."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    choices = (*ARCHITECTURES, "auto")
    parser.add_argument("arch", metavar="ARCH", choices=choices, help=", ".join(choices))
    parser.add_argument(
        "source", metavar="SOURCE", help="a folder, a weight file, a hub id, seeded or seeded-full"
    )
    parser.add_argument("out", metavar="OUT", help="the file to write")
    parser.add_argument(
        "--format",
        choices=registry.names(),
        help="the layout to write (default: GGUF for the model's usual runtime; ONNX if OUT ends in .onnx)",
    )
    parser.add_argument(
        "--type",
        metavar="T",
        type=str.lower,
        choices=ALL_TYPES,
        help=f"how matrices are stored: {', '.join(TYPES)}; for whisper.cpp also q3_k and q2_k "
        "(default: as in the checkpoint; f32 for ONNX)",
    )
    parser.add_argument(
        "--keep",
        metavar="PATTERN=TYPE",
        action="append",
        default=[],
        help="another type for the tensors that match, as in 'enc.blocks.0.*=f16'; the last match wins",
    )
    parser.add_argument("--recipe", metavar="FILE", help="a type and its exceptions, from `parity quant`")
    parser.add_argument(
        "--calibrate",
        metavar="PATH",
        nargs="+",
        action="extend",
        default=[],
        help="choose the rounding by how the model is used on these recordings, or text files for a text encoder",
    )
    parser.add_argument(
        "--base", metavar="SOURCE", help="the model that supplies what a fine-tune or adapter lacks"
    )


def run(args: argparse.Namespace) -> int:
    try:
        choices = {
            name: getattr(args, name) for name in ("type", "keep", "base", "recipe", "format", "calibrate")
        }
        done = convert(args.arch, args.source, args.out, **choices)
    except ConvertError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    for note in done.notes:
        print(f"note: {note}", file=sys.stderr)
    counts = ", ".join(f"{count} {type}" for type, count in Counter(done.types.values()).most_common())
    for path in done.files:
        content = f"{done.arch}, {len(done.types)} tensors ({counts}), " if path == done.files[0] else ""
        line = f"wrote {path}: {content}{path.stat().st_size / 1e6:,.1f} MB"
        encoding = sys.stdout.encoding or "utf-8"
        print(line.encode(encoding, errors="backslashreplace").decode(encoding))
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="convert", description=DESCRIPTION)
    add_arguments(parser)

    def parsed_and_run() -> int:
        arguments = parser.parse_args(argv)
        with shown_progress() if arguments.calibrate else contextlib.nullcontext():
            return run(arguments)

    return run_command(parsed_and_run)
