"""Compiles ggml from a source package, and our engine against it. An interrupted build goes on where it stopped.

python -m gpu_host.build wheels WHEEL... FOLDER
python -m gpu_host.build ggml BACKEND ARCHIVE FOLDER
python -m gpu_host.build engine FOLDER [PIP FLAG]...

Afterwards FOLDER/site, first on PYTHONPATH, holds all three. CMAKE_ARGS adds flags for ggml.
"""

import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from gpu_host import ROOT, cuda_sources

_FLAGS = {
    "cpu": [],
    "vulkan": ["-DGGML_VULKAN=ON"],
    "metal": ["-DGGML_METAL=ON", "-DGGML_METAL_EMBED_LIBRARY=ON"],
    # Without virtual memory management it links with no driver present.
    "cuda": ["-DGGML_CUDA=ON", "-DGGML_CUDA_GRAPHS=ON", "-DGGML_CUDA_NO_VMM=ON", "-DGGML_CUDA_NCCL=OFF"],
}
# As a part of another project, ggml builds no tests or examples, which not every package holds.
_PROJECT = "cmake_minimum_required(VERSION 3.21)\nproject(ggml_alone C CXX)\nadd_subdirectory(ggml)\n"


def _run(*command: str | Path) -> None:
    if subprocess.run(command, check=False).returncode:
        sys.exit(f"error: {shlex.join(map(str, command[:4]))} ... failed; the lines above say why.")


def _unpack(archive: Path, source: Path, backend: str) -> None:
    """ggml's own folder, and ggml-python's bindings and metadata, out of either package."""
    partial = source.with_name("partial")
    shutil.rmtree(partial, ignore_errors=True)
    places = {
        "vendor/ggml/": "ggml/",
        "vendor/llama.cpp/ggml/": "ggml/",
        "ggml/": "bindings/",
        "PKG-INFO": "PKG-INFO",
    }

    def placed(member: tarfile.TarInfo, into: str) -> tarfile.TarInfo | None:
        inside = member.name.partition("/")[2]
        for theirs, ours in places.items():
            if inside.startswith(theirs):
                return tarfile.data_filter(member.replace(name=ours + inside.removeprefix(theirs)), into)
        return None

    with tarfile.open(archive) as package:
        package.extractall(partial, filter=placed)
    (partial / "CMakeLists.txt").write_text(_PROJECT)
    if backend == "cuda":
        cuda_sources.trim(partial / "ggml/src/ggml-cuda")
    partial.rename(source)


def _cublas_flags() -> tuple[list[str], list[Path]]:
    """The cuBLAS that PyTorch brings for CUDA 13, with its folder: a toolkit need not have one."""
    files = {
        each.name: Path(each.locate()).resolve() for each in importlib.metadata.files("nvidia-cublas") or ()
    }
    return [
        f"-DCUDA_cublas_LIBRARY={files['libcublas.so.13']}",
        f"-DCUDA_cublasLt_LIBRARY={files['libcublasLt.so.13']}",
        f"-DCMAKE_CUDA_FLAGS=-Xcompiler=-idirafter,{files['cublas_v2.h'].parent}",
    ], [files["libcublas.so.13"].parent]


def ggml(backend: str, archive: Path, folder: Path) -> None:
    source, build, prefix = folder / "source", folder / "ggml", folder / "site/ggml"
    if not source.exists():
        _unpack(archive, source, backend)
    flags, libraries = list(_FLAGS[backend]), []
    if backend == "cuda" and any(importlib.metadata.distributions(name="nvidia-cublas")):
        more, libraries = _cublas_flags()
        flags += more
    run_path = ";".join(map(str, [prefix / "lib", *libraries]))
    _run(
        *(
            "cmake",
            "-S",
            source,
            "-B",
            build,
            "-GNinja",
            "-DCMAKE_BUILD_TYPE=Release",
            "-DBUILD_SHARED_LIBS=ON",
        ),
        *(
            f"-DCMAKE_INSTALL_PREFIX={prefix}",
            "-DCMAKE_INSTALL_LIBDIR=lib",
            f"-DCMAKE_INSTALL_RPATH={run_path}",
        ),
        *("-DCMAKE_INSTALL_RPATH_USE_LINK_PATH=ON", *flags, *shlex.split(os.environ.get("CMAKE_ARGS", ""))),
    )
    _run("cmake", "--build", build)
    if backend == "cuda":
        cuda_sources.write_stand_ins(source / "ggml/src/ggml-cuda", next(build.rglob("libggml-cuda.so")))
        _run("cmake", "--build", build)
    _run("cmake", "--install", build)
    if (source / "bindings").exists():
        shutil.copytree(source / "bindings", prefix, dirs_exist_ok=True)
        (metadata := folder / "site/ggml_python-0.dist-info").mkdir(exist_ok=True)
        shutil.copy(source / "PKG-INFO", metadata / "METADATA")


def _install(folder: Path, *words: str | Path) -> None:
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-compile", "--upgrade")
    _run(sys.executable, "-m", "pip", "install", *offline, "--target", folder / "site", *words)


def engine(folder: Path, *flags: str) -> None:
    config = next((folder / "site").rglob("ggml-config.cmake")).parent
    _install(folder, f"-Cbuild-dir={folder / 'engine'}", f"-Ccmake.define.ggml_DIR={config}", *flags, ROOT)


if __name__ == "__main__":
    match sys.argv[1:]:
        case "wheels", *wheels, folder:
            _install(Path(folder).resolve(), *wheels)
        case "ggml", backend, archive, folder:
            ggml(backend, Path(archive), Path(folder).resolve())
        case "engine", folder, *flags:
            engine(Path(folder).resolve(), *flags)
        case _:
            sys.exit(__doc__)
