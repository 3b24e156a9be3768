import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import checkpoint_variants as variants
import numpy as np
import pytest
import safetensors.numpy
import torch
from command_line import edited, parity, reported, seeded

from dumps.architectures import ARCHITECTURES
from parity import cache
from parity.subjects.reference import Reference


@pytest.fixture
def folder(checkpoint, tmp_path, monkeypatch):
    """A model of the user's own, and an empty cache."""
    shutil.copytree(checkpoint("qwen3-asr").files[0].parent, tmp_path / "model")
    monkeypatch.setenv("GGML_PARITY_CACHE", str(tmp_path / "cache"))
    return tmp_path / "model"


def run(folder, *flags):
    return reported("run", "--arch", "qwen3-asr", "--model", folder, *flags)


def entries(folder, pattern="*"):
    return sorted((folder.parent / "cache" / "entries").glob(pattern))


def test_a_second_run_gives_the_same_report_without_torch(folder):
    first = run(folder)
    code = "import sys, parity.cli; status = parity.cli.main(); sys.exit(status or 'torch' in sys.modules)"
    command = [sys.executable, "-P", "-c", code, "run", "--arch", "qwen3-asr", "--model", folder]
    second = subprocess.run(command, capture_output=True, text=True)
    assert (second.returncode, second.stdout) == (0, first.out)


def test_a_gguf_changed_in_place_is_judged_anew(folder, gguf_of, tmp_path):
    shutil.copy(gguf_of("qwen3-asr"), path := tmp_path / "m.gguf")
    assert run(folder, "--gguf", path).status == 0
    stamp = path.stat()
    edited(gguf_of("qwen3-asr"), path, "enc.blocks.1.ffn.fc2.weight", lambda w: w * 1.001)
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert run(folder, "--gguf", path).failing == ["block_1_out"]


@pytest.mark.slow
def test_a_checkpoint_changed_in_place_is_judged_anew(folder, tmp_path):
    assert parity("dump", "--arch", "qwen3-asr", "--model", folder, "--out", tmp_path / "d").status == 0
    assert run(folder, "--dump", tmp_path / "d").status == 0
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    name = "thinker.audio_tower.layers.2.fc2.weight"
    safetensors.numpy.save_file(weights | {name: -weights[name]}, folder / "model.safetensors")
    assert run(folder, "--dump", tmp_path / "d").failing == ["block_2_out"]
    assert run(folder).status == 0


@pytest.mark.slow
def test_a_pass_at_a_coarse_precision_is_not_recalled_at_a_fine_one():
    flags = ("--type", "f16", "--kernels", "stock", "--signal", "speech:9000")
    assert [seeded("qwen3-asr", *flags, *more).status for more in ([], ["--precision", "f32"])] == [0, 1]


@pytest.mark.slow
def test_damaged_entries_are_rebuilt(folder):
    np.savez(dump := folder.parent / "d.npz", proj_out=np.full((131, 96), np.nan))
    flags = ("--type", "f16", "--dump", dump)
    before = run(folder, *flags)
    for file in entries(folder, "*/*"):
        data = file.read_bytes()
        file.write_bytes(
            data[:-64] + bytes(64) if file.suffix == ".gguf" else data.replace(b'"fail"', b'"pass"')
        )
    assert (before.status, run(folder, *flags).out) == (1, before.out)


def test_concurrent_fills_of_one_entry_agree_and_leave_one(folder):
    def use(_):
        with cache.Cache() as store:
            return store.text("name", lambda: "value" * 10**5)

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(use, range(32))) == {"value" * 10**5}
    assert [entry.name for entry in entries(folder)] == ["name"]


def test_the_cap_evicts_the_oldest_and_never_what_is_in_use(folder, monkeypatch):
    monkeypatch.setenv(cache.SIZE_VARIABLE, "2.5e-6")

    def add(store, name):
        return store.folder(name, lambda into: (into / "data").write_bytes(bytes(1000)), lambda _: True)

    with cache.Cache() as holder:
        os.utime(add(holder, "in use"), (1, 1))
        for age, name in enumerate(["old", "new"], 2):
            with cache.Cache() as store:
                os.utime(add(store, name), (age, age))
        assert [entry.name for entry in entries(folder)] == ["in use", "new"]
        assert parity("cache", "--clear").status == 0
        assert [entry.name for entry in entries(folder)] == ["in use"]


@pytest.mark.slow
def test_a_cache_that_is_off_or_cannot_be_written_changes_no_verdict(folder, monkeypatch):
    monkeypatch.setenv(cache.SIZE_VARIABLE, "0")
    assert (run(folder).status, entries(folder)) == (0, [])
    monkeypatch.setenv(cache.SIZE_VARIABLE, "lots")
    assert run(folder).refused(cache.SIZE_VARIABLE)
    monkeypatch.delenv(cache.SIZE_VARIABLE)
    monkeypatch.setenv("GGML_PARITY_CACHE", str(folder / "config.json" / "cache"))
    assert run(folder).status == 0


def test_a_pickle_saved_again_with_other_dims_is_another_reference(tmp_path):
    made = variants.build("whisper", "openai_pt", tmp_path)
    before = Reference(ARCHITECTURES["whisper"], str(made.source))
    identity, content = before.identity(), torch.load(made.source)
    content["dims"]["n_audio_head"] = 4
    torch.save(content, tmp_path / "other.pt")
    (tmp_path / "other.pt").replace(made.source)
    after = Reference(ARCHITECTURES["whisper"], str(made.source))
    assert after.checkpoint.digest() == before.checkpoint.digest()
    assert cache.key((), after.identity()) != cache.key((), identity)


def test_a_side_file_under_any_name_enters_the_identity(tmp_path):
    made = variants.Variant.copy("sensevoice", tmp_path / "model")
    path = (made.folder / "am.mvn").rename(made.folder / "means[1].txt")
    made.edit(
        lambda c: c["file_path_metas"]["frontend_conf"].update(cmvn_file=path.name), "configuration.json"
    )
    identity = Reference(ARCHITECTURES["sensevoice"], str(made.source)).identity()
    path.write_text(path.read_text().replace("-12.", "-13."))
    assert Reference(ARCHITECTURES["sensevoice"], str(made.source)).identity() != identity
