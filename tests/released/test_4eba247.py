"""The files that release 4eba247 wrote. Those in 4eba247/ are never written again."""

import json
import shutil
from pathlib import Path

from command_line import parity, reported

import convert
import dumps
import native
from convert.verify import verify

STORED = Path(__file__).with_name("4eba247")
MODEL = ("--arch", "qwen3-embedding", "--model", "seeded", "--signal", "tokens:5")


def test_its_goldens_still_gate_and_still_catch_a_changed_file(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "project")
    outcome = reported("gate", folder)
    assert outcome.status == 0, outcome.out + outcome.err
    (folder / "model.gguf").write_bytes((folder / "model.gguf").read_bytes()[:-4] + bytes(4))
    assert parity("gate", folder, "--case", "file").status == 1


def test_its_dumps_still_compare_and_replay():
    reference, engine = STORED / "reference.safetensors", STORED / "engine.safetensors"
    assert dumps.load(engine).manifest["arch"] == "qwen3-embedding"
    assert [parity("compare", reference, engine, *flags).status for flags in ([], ["--precision", "q8"])] == [
        0,
        0,
    ]
    assert parity("run", *MODEL, "--dump", engine).status == 0


def test_its_gguf_and_its_recipe_still_serve(checkpoint, tmp_path):
    opened = checkpoint("qwen3-embedding")
    old = verify("qwen3-embedding", opened, STORED / "model.gguf")
    done = convert.convert("qwen3-embedding", opened, tmp_path / "new.gguf", recipe=STORED / "recipe.json")
    assert (old.problems, old.types) == ([], done.types)
    assert native.load(STORED / "model.gguf").run(tokens=[1])


def test_every_key_of_its_json_report_is_still_written():
    def missing(old, new, where=""):
        if isinstance(old, dict):
            return [
                gap for k in old for gap in (missing(old[k], new[k], f"{where}/{k}") if k in new else [k])
            ]
        if isinstance(old, list) and old and isinstance(old[0], dict):
            return [gap for pair in zip(old, new, strict=True) for gap in missing(*pair, where)]
        return [] if old is None or type(old) is type(new) else [where]

    old = json.loads((STORED / "report.json").read_text())
    old["provenance"] = {key: value for key, value in old["provenance"].items() if key.endswith("sha256")}
    new = reported("run", *MODEL, "--gguf", STORED / "model.gguf").report
    assert new["cases"][0]["tensors"].pop()["name"] == "hidden_states (untapped)" and missing(old, new) == []
