"""The command, its output file, and where sources come from."""

import errno
import importlib.metadata
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import checkpoint_variants as variants
import pytest

import convert
from convert import models, seeded
from convert.cli import main
from convert.formats import gguf_writer
from convert.formats.gguf_reader import GgufFile
from convert.models import REGISTRY, random_weights
from convert.system.atomic import atomic_output


def python(code, *arguments):
    return subprocess.run(
        [sys.executable, "-c", code, *arguments], capture_output=True, text=True, check=False
    )


def test_help_and_safetensors_need_neither_torch_nor_transformers(checkpoint, tmp_path):
    """Not even for a fine-tune that needs the stock tokenizer."""
    published = convert.open_source("whisper")
    for name in ("model.safetensors", "config.json"):
        (tmp_path / name).symlink_to(published.side_file(name))
    code = """
import contextlib, sys, convert.cli, convert.verify
with contextlib.suppress(SystemExit):
    convert.cli.main(["--help"])
for source in sys.argv[2:]:
    assert convert.cli.main(["auto", source, sys.argv[1]]) == 0
assert not {"torch", "transformers"} & set(sys.modules)
"""
    done = python(code, tmp_path / "m.gguf", tmp_path, checkpoint("qwen3-asr").files[0].parent)
    assert done.returncode == 0, done.stderr
    assert "usage: convert" in done.stdout
    assert "note: no tokenizer: using the stock one" in done.stderr


@pytest.mark.parametrize("arch", convert.ARCHITECTURES)
def test_the_same_input_gives_the_same_bytes_from_any_place(arch, tmp_path):
    for place in ("here", "théré"):
        made = variants.Variant.copy(arch, tmp_path / place / "model")
        convert.convert(arch, made.source, tmp_path / f"{place}.gguf", type="q5_k")
    assert (tmp_path / "here.gguf").read_bytes() == (tmp_path / "théré.gguf").read_bytes()


def test_a_file_records_its_source_and_no_local_path(checkpoint, tmp_path):
    made = variants.Variant.copy("whisper", tmp_path / "tuned")
    convert.convert("whisper", made.source, tmp_path / "m.gguf")
    metadata = GgufFile(tmp_path / "m.gguf").metadata
    assert {
        key.partition(".")[2]: value for key, value in metadata.items() if key.startswith("ggml_parity")
    } == {
        "format": 1,
        "version": importlib.metadata.version("ggml-parity"),
        "source": "tuned",
        "source_sha256": checkpoint("whisper").digest(),
        "seeded": True,
    }


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "link"])
def test_the_output_never_overwrites_an_input(name, tmp_path):
    made = variants.Variant.copy("whisper", tmp_path / "model")
    (made.folder / "link").symlink_to(made.weights)
    before = (made.folder / name).read_bytes()
    with pytest.raises(convert.ConvertError, match="one of the inputs"):
        convert.convert("whisper", made.source, made.folder / name)
    assert (made.folder / name).read_bytes() == before


@pytest.mark.parametrize(
    ("error", "status", "said"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), 2, "Free some space"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_a_failure_while_writing_leaves_the_earlier_output(
    error, status, said, tmp_path, monkeypatch, capsys
):
    def failing(plan, tensor, type, real=gguf_writer.encoded_chunks):
        if tensor.name.startswith("dec."):
            raise error
        return real(plan, tensor, type)

    monkeypatch.setattr(gguf_writer, "encoded_chunks", failing)
    (tmp_path / "m.gguf").write_bytes(b"earlier")
    assert main(["whisper", "seeded", str(tmp_path / "m.gguf")]) == status
    assert said in capsys.readouterr().err
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"earlier"]


@pytest.mark.parametrize(
    ("setup", "status", "files"),
    [
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))", 2, 1),
        ("resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))", 2, 1),
        ("gguf_writer.encoded_chunks = lambda *_: signal.raise_signal(signal.SIGTERM)", 130, 1),
        ("gguf_writer.encoded_chunks = lambda *_: signal.raise_signal(signal.SIGKILL)", -signal.SIGKILL, 2),
    ],
)
def test_a_refused_write_or_a_kill_leaves_the_earlier_output(setup, status, files, checkpoint, tmp_path):
    (tmp_path / "m.gguf").write_bytes(b"earlier")
    imports = "from convert import cli; from convert.formats import gguf_writer"
    imports = "import resource, signal, sys; from convert import cli; from convert.formats import gguf_writer"
    code = f"{imports}; {setup}; sys.exit(cli.main())"
    done = python(code, "whisper", checkpoint("whisper").files[0].parent, tmp_path / "m.gguf")
    assert (done.returncode, "Traceback" in done.stderr) == (status, False)
    assert (tmp_path / "m.gguf").read_bytes() == b"earlier"
    assert len(list(tmp_path.iterdir())) == files


@pytest.mark.parametrize(
    ("name", "cause"), [("absent/m.gguf", "Create the folder"), (".", "is a folder"), ("pipe", "regular")]
)
def test_a_place_that_cannot_be_written_is_refused(name, cause, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(convert.ConvertError, match=cause), atomic_output(tmp_path / name):
        pytest.fail("the block must not run")


def test_an_output_that_is_a_link_stays_one(tmp_path):
    (tmp_path / "link").symlink_to("real")
    with atomic_output(tmp_path / "link") as temporary:
        temporary.write_text("new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "real").read_text() == "new"


def test_seeded_noise_is_the_same_everywhere():
    """Committed goldens depend on these values."""
    assert (random_weights.noise("a.weight", (2, 2)) * 65536 / 3**0.5).round().tolist() == [
        [34026, 43361],
        [12893, 3619],
    ]


@pytest.mark.parametrize("arch", convert.ARCHITECTURES)
def test_a_seeded_checkpoint_is_built_once_and_the_same_each_time(arch, checkpoint, tmp_path, monkeypatch):
    expected, builds, spec = checkpoint(arch).digest(), [], REGISTRY[arch]

    def seed(folder, full):
        builds.append(folder)
        spec.seed(folder, full)

    monkeypatch.setenv("GGML_PARITY_CACHE", str(tmp_path))
    monkeypatch.setitem(REGISTRY, arch, replace(spec, seed=seed))
    with ThreadPoolExecutor(3) as pool:
        digests = list(pool.map(lambda _: convert.open_source(arch, "seeded").digest(), range(3)))
    assert (digests, len(builds)) == ([expected] * 3, 1)


def test_a_new_library_version_gets_its_own_seeded_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GGML_PARITY_CACHE", str(tmp_path))
    first = seeded.folder("qwen3-embedding", "seeded")
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "99")
    assert seeded.folder("qwen3-embedding", "seeded") != first


def test_every_file_that_makes_seeded_weights_is_in_their_key(tmp_path, monkeypatch):
    copy = shutil.copytree(Path(models.__file__).parent, tmp_path / "models")
    monkeypatch.setattr(models, "__file__", str(copy / "__init__.py"))
    monkeypatch.setenv("GGML_PARITY_CACHE", str(tmp_path))
    folders = {seeded.folder("qwen3-embedding", "seeded")}
    for name in ("log_mel.py", "whisper_tokens.py", "bpe.py"):
        (copy / name).write_text("# edited")
        folders.add(seeded.folder("qwen3-embedding", "seeded"))
    assert len(folders) == 4
