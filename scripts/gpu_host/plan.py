"""What is built and checked, the most valuable first."""

import hashlib
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from gpu_host import ROOT, kit
from gpu_host.runner import Step

_ARCHS = "whisper qwen3-asr sensevoice funasr-nano qwen3-embedding"
_CHECKS = (sys.executable, "-m", "gpu_host.checks")


def _listed(variable: str, default: str) -> list[str]:
    return (os.environ.get(variable) or default).split()


def environment(backend: str, folder: Path, from_kit: bool) -> dict[str, str]:
    found = {"GGML_PARITY_TEST_DEVICE": backend, "PYTHONUNBUFFERED": "1"}
    found["PYTHONSAFEPATH"] = "1"  # or a step's child imports the checkout's `native`, which has no engine
    found["PATH"] = os.pathsep.join(
        [str(Path(sys.executable).parent), os.environ["PATH"], "/usr/local/cuda/bin"]
    )
    if from_kit:
        found["PYTHONPATH"] = os.pathsep.join([str(folder / "site"), os.environ["PYTHONPATH"]])
        found["GGML_PARITY_CACHE"] = os.environ.get("GGML_PARITY_CACHE") or str(folder / "cache")
    return found


def sources(kit_folder: Path | None) -> str:
    """A digest of all that a result depends on. When it changes, every step runs again."""
    state = hashlib.sha256(repr(kit_folder and sorted(kit_folder.glob("packages/*"))).encode())
    for name in ("convert", "dumps", "native", "parity", "scripts/gpu_host", "tests"):
        for path in sorted((ROOT / name).rglob("*")):
            if path.suffix in (".py", ".c", ".cpp", ".h", ".txt"):
                state.update(path.read_bytes())
    return state.hexdigest()


def building(backend: str, kit_folder: Path, folder: Path) -> list[Step]:
    build, ggml = (sys.executable, "-m", "gpu_host.build"), kit.ggml_package(kit_folder)
    assert ggml
    steps = {"packages": ("wheels", *sorted(kit_folder.glob("packages/*.whl")), folder)}
    if ggml.suffix != ".whl":
        steps["ggml"] = ("ggml", backend, ggml, folder)
    steps["engine"] = ("engine", folder)
    return [
        Step(f"build-{name}", (*build, *words), vital=True, resumes=True) for name, words in steps.items()
    ]


def checks(backend: str, folder: Path) -> list[Step]:
    return list(_checks(backend, folder))


def _checks(backend: str, folder: Path) -> Iterator[Step]:
    archs, types = _listed("ARCHS", _ARCHS), _listed("TYPES", "f16 q8_0 f32")
    model = os.environ.get("MODEL") or "seeded-full"
    whisper = os.environ.get("WHISPER") or os.environ.get("MODEL") or str(folder / "seeded-whisper-small")

    def parity(command: str, arch: str, type: str, *flags: str) -> tuple[str, ...]:
        subject = ("--arch", arch, "--model", whisper if arch == "whisper" else model, "--type", type)
        return sys.executable, "-m", "parity", command, *subject, "--device", backend, *flags

    def run(arch: str, type: str, name: str = "run", *flags: str) -> Step:
        signals = (
            ("tokens:300", "tokens:7") if arch == "qwen3-embedding" else ("speech:176000", "noise:69920")
        )
        words = parity(
            "run", arch, type, *(f"--signal={each}" for each in signals), "--cause-budget=20", *flags
        )
        return Step(f"{arch}-{type}-{name}", words, reports=True, shares=True)

    def benches(arch: str, type: str, name: str = "bench", *flags: str) -> Iterator[Step]:
        needs = "pytorch" if (arch, backend) == ("whisper", "cuda") else None
        for batch in _listed("BATCHES", "1 16"):
            words = parity("bench", arch, type, "--batch", batch, "--peers", "pytorch", "--profile", *flags)
            yield Step(f"{arch}-{type}-{name}-{batch}", words, reports=True, needs_peer=needs)

    def sanitized(tool: str) -> Step:
        sanitizer = (
            shutil.which("compute-sanitizer") or "compute-sanitizer",
            "--tool",
            tool,
            "--error-exitcode=1",
        )
        return Step(
            tool, (*sanitizer, sys.executable, ROOT / "tests/native/gpu_shapes.py", backend), shares=True
        )

    first, *other_types = types
    yield Step("device", (*_CHECKS, "device", backend), vital=True)
    if "whisper" in archs and whisper == str(folder / "seeded-whisper-small"):
        yield Step("whisper-weights", (*_CHECKS, "whisper-small", whisper), vital=True)
    for arch in archs:
        words = ("kernels", backend, arch, whisper if arch == "whisper" else model, first)
        yield Step(f"{arch}-{first}-kernels", (*_CHECKS, *words), shares=True)
    if "whisper" in archs:
        yield Step("whisper-probes", (*_CHECKS, "probes", backend, whisper), shares=True)
        yield run("whisper", first)
        yield run("whisper", first, "exact-run", "--no-flash")
        yield Step("whisper-faults", (*_CHECKS, "faults", backend, whisper), shares=True)
        yield from benches("whisper", first)
    yield from (run(arch, first) for arch in archs if arch != "whisper")
    if backend == "cuda":
        yield from map(sanitized, ("memcheck", "racecheck"))
    yield from (run(arch, type) for type in other_types for arch in archs)
    tests = ("-m", "pytest", "-q", "-p", "no:cacheprovider", ROOT / "tests/native/test_gpu.py")
    yield Step("tests", (sys.executable, *tests), shares=True)
    if "whisper" in archs:
        yield from benches("whisper", first, "exact-bench", "--no-flash")
    for type in types:
        for arch in archs:
            yield from benches(arch, type) if (arch, type) != ("whisper", first) else ()
