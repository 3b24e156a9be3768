"""Every command, on a module in a user's file, on a transformers folder and on what a package plugs in."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from command_line import TINY, parity, reported
from zoo import faint, made, ported

import dumps
from parity import plugins
from parity.engines import registry
from parity.inputs import signals

MODEL = """
import zoo
import settings

def build():
    module, inputs = zoo.made("pre-norm")
    module.norm.eps = settings.EPS
    return module, inputs

def bare(name):
    return zoo.made(name)[0]
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "settings.py").write_text("EPS = 1e-5\n")
    write_dump("port.npz")
    return tmp_path


def write_dump(path, change=lambda port: None, **more):
    np.savez(path, **ported(*made("pre-norm"), change=change, **more))


def scale(port):
    port.layers[1].linear2.weight.mul_(1.01)


OWN = ("--arch", "model.py:build")


def test_dump_lists_the_names_and_shapes(project):
    lines = [line.split() for line in parity("dump", *OWN).out.splitlines()]
    assert ["x", "2x24x12", "float32"] in lines and ["layers.1", "2x24x32", "layers.0"] in lines
    assert ["output", "2x24x32"] in lines and any("layers.N.linear1," in line for line in lines)


def test_an_edit_to_the_file_or_to_what_it_imports_gets_a_new_verdict(project):
    def status():
        return parity("run", *OWN, "--dump", "port.npz", "--cause-budget", 0).status

    stamp = (project / "settings.py").stat()
    assert status() == 0
    (project / "settings.py").write_text("EPS = 1e-2\n")
    os.utime(project / "settings.py", ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    assert status() == 1
    (project / "model.py").write_text(MODEL.replace("settings.EPS", "1e-5"))
    assert status() == 0


@pytest.mark.parametrize("positional", [False, True])
def test_inputs_come_from_an_npz_and_a_function_gets_the_model(project, positional):
    (x,) = made("pre-norm")[1]
    np.savez("in.npz", *[x] * positional, **{} if positional else {"x": x})
    flags = ("--arch", "model.py:bare", "--model", "pre-norm", "--dump", "port.npz")
    assert parity("run", *flags, "--input", "in.npz").status == 0
    assert parity("run", *flags).refused("no inputs of its own", "--input")


def test_compare_needs_only_the_two_dumps(project):
    assert parity("dump", *OWN, "--precision", "f16", "--out", "truth.safetensors").status == 0
    assert parity("compare", "truth.safetensors", "port.npz").status == 0
    write_dump("half.npz", dtype=torch.half)
    assert parity("compare", "truth.safetensors", "half.npz", "--precision", "f16").status == 0
    assert parity("compare", "truth.safetensors", "half.npz").status == 1
    write_dump("port.npz", scale)
    assert reported("compare", "truth.safetensors", "port.npz").case["first_bad"] == "layers.1"


def test_a_named_departure_can_be_allowed(project):
    write_dump("port.npz", scale)
    (id,) = reported("run", *OWN, "--dump", "port.npz").rows["layers.1"]["cause_ids"]
    assert parity("run", *OWN, "--dump", "port.npz", "--allow", id, "--deep").status == 0


def test_a_gate_needs_no_torch_and_goes_stale_with_the_models_code(project):
    assert parity("init", *OWN, "--dump", "port.npz").status == 0
    assert parity("freeze").status == 0
    golden = (project / "parity.goldens/model.safetensors").read_bytes()
    code = "import sys, parity; assert parity.gate(); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-P", "-c", code], check=True)
    assert (
        parity("freeze").status == 0 and (project / "parity.goldens/model.safetensors").read_bytes() == golden
    )
    write_dump("port.npz", scale)
    assert reported("gate").case["first_bad"] == "layers.1"
    (project / "settings.py").write_text("EPS = 1e-2\n")
    assert parity("gate").refused("stale", "settings.py has changed")


def test_a_gate_takes_the_output_under_the_name_of_a_module_inside_a_step(project):
    code = "import torch\ntorch.manual_seed(0)\nnn = torch.nn\n"
    code += "build = nn.Sequential(nn.Sequential(nn.Linear(8, 9), nn.Tanh())), torch.randn(5, 8)\n"
    (project / "model.py").write_text(code)
    exec(code, scope := {})
    output = scope["build"][0](scope["build"][1]).detach().numpy()
    parity("init", *OWN, "--dump", "port.npz"), parity("freeze")
    for factor, status in ((1, 0), (1.001, 1)):
        np.savez("port.npz", **{"0.1": output * factor})
        assert parity("gate").status == status


@pytest.mark.parametrize("names", [None, []])
def test_no_stored_check_is_green_for_a_skipped_block(project, names):
    (project / "model.py").write_text("import zoo\nbuild = lambda: zoo.faint('attending')[:2]\n")
    module, inputs, skip = faint("attending")
    np.savez("port.npz", **ported(module, inputs, names, change=skip))
    parity("init", *OWN, "--dump", "port.npz", "--precision", "bf16")
    parity("freeze"), parity("dump", *OWN, "--precision", "bf16", "--out", "truth.safetensors")
    verdict = "fail" if names is None else "inconclusive"
    assert reported("gate").report["verdict"] == verdict
    assert (
        reported("compare", "truth.safetensors", "port.npz", "--precision", "bf16").report["verdict"]
        == verdict
    )


def test_an_accepted_deviation_must_start_where_it_says(project):
    write_dump("port.npz", scale, names=["layers.0", "layers.1.linear2", "layers.1", "layers.2"])
    case = '[[case]]\nname = "a"\narch = "model.py:build"\ndump = "port.npz"\ncause_budget = 0\n'
    (project / "parity.toml").write_text(case + 'accept = { tap = "layers.2", reason = "why not" }')
    frozen = parity("freeze")
    assert frozen.status == 1 and "deviates at layers.1.linear2" in frozen.out + frozen.err
    write_dump("port.npz", scale)
    (project / "parity.toml").write_text(case + 'accept = { tap = "layers.1", reason = "why not" }')
    assert parity("freeze").status == 0 and parity("gate").status == 0


@pytest.mark.slow
def test_the_selftest_names_faults_in_spelled_out_code(project):
    (project / "model.py").write_text("import zoo\nbuild = lambda: zoo.made('spelled')\n")
    found = reported("selftest", *OWN, "--layers", 1)
    counts = found.report["counts"]
    assert found.status == 0 and counts["named"] >= counts["faults"] - 2 > 50 and not counts["wrong_causes"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--arch", "absent.py:build"), ["absent.py does not exist"]),
        (("--arch", "model.py:other"), ["defines no other", "build, bare"]),
        (("--arch", "model.py:bare"), ["fails", "missing 1 required", "--model"]),
        (("--arch", "model.py:zoo"), ["Pass a torch.nn.Module"]),
        (("--arch", "model.py"), ["FILE.py:NAME"]),
        ((*OWN, "--text", "hello"), ["no processor"]),
        ((*OWN, "--input", "model.py"), ["not an .npz"]),
        ((*OWN, "--input", "absent.npz"), ["absent.npz"]),
        ((*OWN, "--input", "port.npz"), ["the model (Stack) fails", "unexpected keyword"]),
        ((*OWN, "--type", "f16"), ["--type does not apply"]),
        (("--arch", "transformers"), ["needs --model"]),
        (("--arch", "transformers", "--model", "seeded"), ["our own architectures"]),
    ],
)
def test_bad_input_gets_one_clear_message(project, flags, words):
    assert parity("run", *flags, "--dump", "port.npz").refused(*words)


@pytest.mark.parametrize("command", ["run", "quant", "bench"])
def test_no_engine_or_converter_of_ours_is_offered(project, command):
    assert parity(command, *OWN).refused("model.py:build")


def test_a_package_adds_an_architecture_and_an_engine(project, monkeypatch, request):
    (project / "theirs.py").write_text(
        "import zoo, dumps.importers\nfrom parity.engines.base import Engine\n"
        "build = lambda: zoo.made('attending')\n"
        "class Theirs(Engine):\n    name = 'theirs'\n"
        "    def run(self, sources, tapped=True):\n"
        "        import torch\n        x = torch.tensor(sources[0]['x'][0])\n"
        "        return [dumps.importers.from_arrays(zoo.ported(build()[0], (x,)), 'theirs')]\n"
    )
    (info := project / "theirs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[ggml_parity.architectures]\nattending = theirs:build\n"
        "[ggml_parity.engines]\ntheirs = theirs:Theirs\nbroken = theirs:absent\n"
    )
    monkeypatch.syspath_prepend(project)
    for cached in (plugins.installed, registry._installed):
        cached.cache_clear()
        request.addfinalizer(cached.cache_clear)
    found = reported("run", "--arch", "attending", "--engine", "theirs")
    assert found.status == 0 and found.rows["layers.2"]["status"] == "pass"
    assert "the engine broken of theirs:absent is left out" in found.err


# transformers

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}
FAMILIES = {
    "BertForMaskedLM": SMALL | {"vocab_size": 99},
    "GPT2LMHeadModel": {"n_embd": 32, "n_layer": 2, "n_head": 4, "vocab_size": 99},
    "T5ForConditionalGeneration": {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    | {"vocab_size": 99, "decoder_start_token_id": 0},
    "ViTForImageClassification": SMALL | {"image_size": 32, "patch_size": 8},
    "MixtralForCausalLM": SMALL | {"vocab_size": 99, "num_key_value_heads": 2, "num_local_experts": 3},
}


def saved(name, folder):
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**FAMILIES[name], initializer_range=0.2, use_cache=False)).eval()
    model.save_pretrained(folder)
    return model, ("--arch", "transformers", "--model", folder)


@pytest.mark.thinned("GPT2")
@pytest.mark.parametrize("name", FAMILIES)
def test_a_transformers_model_is_judged_from_its_folder(tmp_path, name):
    model, flags = saved(name, tmp_path / "model")
    inputs = (
        {"pixel_values": torch.randn(1, 3, 32, 32)}
        if "ViT" in name
        else {"input_ids": torch.randint(99, (1, 20))}
    )
    inputs |= {"decoder_input_ids": torch.randint(99, (1, 9))} if "T5" in name else {}
    np.savez(tmp_path / "in.npz", **inputs)
    flags = (*flags, "--input", tmp_path / "in.npz")
    assert parity("dump", *flags, "--out", tmp_path / "truth.safetensors").status == 0
    blocks = list(dumps.load(tmp_path / "truth.safetensors").manifest["taps"]["blocks"])
    assert len(blocks) == (4 if "T5" in name else 2)

    def judged(*more, **how):
        np.savez(tmp_path / "port.npz", **ported(model, inputs, blocks, **how))
        return reported(
            "run", *flags, "--dump", tmp_path / "port.npz", "--no-details", "--cause-budget", 0, *more
        )

    def fault(port):
        [each for each in port.get_submodule(blocks[0]).parameters() if each.ndim > 1][-1].mul_(1.01)

    assert judged().status == 0
    assert judged("--precision", "f16", dtype=torch.half).status == 0
    assert judged(change=fault).failing == blocks[:1]


def test_no_code_from_a_checkpoint_is_run(tmp_path):
    _, flags = saved("BertForMaskedLM", tmp_path)
    (tmp_path / "theirs.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    config = json.loads((tmp_path / "config.json").read_text())
    config["auto_map"] = {"AutoConfig": "theirs.Config", "AutoModel": "theirs.Model"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert parity("dump", *flags).status == 0
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "theirs"}))
    assert parity("dump", *flags).refused("FILE.py:NAME")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "more", "words"),
    [
        ({"num_hidden_layers": 3}, (), ["lacks bert.encoder.layer.2", "random"]),
        ({"intermediate_size": 48}, (), ["its config calls for [48"]),
        ({}, ("--text", "hello"), ["has no tokenizer"]),
        ({}, ("--signal", "speech:800"), ["takes no audio", "input_ids"]),
    ],
)
def test_a_checkpoint_or_an_input_that_does_not_fit_is_refused(tmp_path, change, more, words):
    _, flags = saved("BertForMaskedLM", tmp_path)
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((tmp_path / "config.json").read_text()) | change)
    )
    assert parity("dump", *flags, *more).refused(*words)


def test_the_models_own_processor_makes_what_a_command_is_handed(tmp_path):
    """The command only keeps its input, so it fails."""
    kept, flags = tmp_path / "kept.npz", ("--arch", "transformers", "--model", TINY)
    parity("run", *flags, "--signal", "speech:8000", "--command", f"sh -c 'cp $0 {kept}' {{input}} {{out}}")
    processor = transformers.AutoProcessor.from_pretrained(TINY)
    features = processor(signals.make("speech:8000", None), sampling_rate=16000).input_features
    assert np.array_equal(np.load(kept)["input_features"], features)
    assert np.load(kept)["decoder_input_ids"][0, 0] == 50258
