"""Adapters that PEFT itself saved convert to its merge_and_unload, or are refused by name."""

import json
import shutil

import checkpoint_variants as variants
import numpy as np
import peft
import pytest
import torch
import transformers
from command_line import reported

import convert
from convert.checkpoint import adapter_settings
from convert.models import qwen3, whisper
from dumps import loaders
from dumps.loaders import audit

pytestmark = pytest.mark.filterwarnings("ignore")

TARGETS = r".*layers\.1\.(self_attn\.[qv]_proj|fc1)"
ADAPTIVE = {"init_r": 6, "target_r": 2, "total_step": 10, "lora_alpha": 16, "target_modules": TARGETS}


def lora(**settings):
    return peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": TARGETS} | settings)


def trained(checkpoint, config, arch="whisper"):
    torch.manual_seed(0)
    kind = (
        transformers.WhisperForConditionalGeneration if arch == "whisper" else transformers.Qwen3ForCausalLM
    )
    model = peft.get_peft_model(
        kind.from_pretrained(checkpoint(arch).files[0].parent, dtype=torch.float32), config
    )
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter += 0.05 * torch.randn_like(parameter)
    return model


def assert_merges_as_peft_does(model, folder, arch="whisper"):
    opened, expected = convert.open_source(arch, folder), model.merge_and_unload().state_dict()
    convert.plan(arch, opened)
    changed = [
        name
        for name in opened.names
        if not opened.base or opened.lazy(name) is not opened.base.tensors.get(name)
    ]
    assert len(changed) >= 2
    for name in opened.names:
        theirs = expected[name if name in expected else f"model.{name}"].numpy()
        rounding = 2.0**-8 if opened.lazy(name).dtype == "bfloat16" else 1e-6
        assert (
            np.abs(opened.tensor(name).astype(np.float32) - theirs).max() <= rounding * np.abs(theirs).max()
        ), name
    assert list(audit.weights(opened, loaders.read(opened))) == []


MERGED = {
    "plain": {},
    "rsLoRA": {"use_rslora": True},
    "DoRA": {"use_dora": True, "target_modules": ["conv2", "fc2"]},
    "patterns": {"rank_pattern": {"fc1": 2}, "alpha_pattern": {r"^model\.decoder.*v_proj": 40}},
    "lora_bias": {"lora_bias": True},
    "biases": {"bias": "all"},
    "convolutions": {"target_modules": ["conv1", "conv2"]},
    "retrained modules": {"modules_to_save": ["encoder.layer_norm", "conv1"]},
    "some layers": {"target_modules": ["q_proj"], "layers_to_transform": [0], "layers_pattern": "layers"},
    **{start: {"init_lora_weights": start} for start in ("gaussian", "eva", "orthogonal", "mica", "nora")},
}


@pytest.mark.parametrize("kind", MERGED)
def test_lora_converts_to_pefts_own_merge(kind, checkpoint, tmp_path):
    (model := trained(checkpoint, lora(**MERGED[kind]))).save_pretrained(
        tmp_path, save_embedding_layers=False
    )
    assert_merges_as_peft_does(model, tmp_path)


@pytest.mark.parametrize("pruned", [False, True])
def test_adalora_converts_to_pefts_own_merge(pruned, checkpoint, tmp_path):
    model = trained(checkpoint, peft.AdaLoraConfig(**ADAPTIVE))
    if pruned:
        values = {name: each for name, each in model.base_model.model.named_parameters() if "lora_E" in name}
        kept = {
            name: [rank < count for rank in range(6)] for count, name in enumerate(values)
        }  # none, for the first
        for name, each in values.items():
            each.data *= torch.tensor(kept[name])[:, None]
        model.peft_config["default"].rank_pattern = kept
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    assert_merges_as_peft_does(model, tmp_path)


def test_patterns_match_the_adapters_names_and_not_the_bases(checkpoint, tmp_path):
    config = lora(
        target_modules=["q_proj", "embed_tokens"], alpha_pattern={"model.layers.1.self_attn.q_proj": 48}
    )
    (model := trained(checkpoint, config, "qwen3-embedding")).save_pretrained(
        tmp_path, save_embedding_layers=False
    )
    assert_merges_as_peft_does(model, tmp_path, "qwen3-embedding")


@pytest.mark.parametrize(
    "config", [lora(init_lora_weights="pissa"), peft.AdaLoraConfig(**ADAPTIVE)], ids=["PiSSA", "Ada"]
)
def test_factors_saved_with_their_own_weights_convert_however_they_began(config, checkpoint, tmp_path):
    made, model = variants.Variant.copy("whisper", tmp_path / "model"), trained(checkpoint, config)
    made.put({name: tensor.clone() for name, tensor in model.state_dict().items()})
    config.save_pretrained(made.folder)
    assert_merges_as_peft_does(model, made.folder)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (lora(init_lora_weights="pissa"), "PiSSA also changes"),
        (lora(init_lora_weights="pissa_niter_4"), "PiSSA also changes"),
        (lora(init_lora_weights="olora"), "OLoRA also changes"),
        (lora(alora_invocation_tokens=[1]), "aLoRA"),
        (lora(trainable_token_indices={"embed_tokens": [1]}), "trainable_token_indices"),
        (lora(target_modules=["proj_out"]), "adapts proj_out"),
        (lora(modules_to_save=["embed_tokens"]), "unties embed_tokens"),
        (lora(modules_to_save=["proj_out"]), "proj_out.weight differs"),
        (peft.IA3Config(target_modules=["fc1"], feedforward_modules=["fc1"]), "IA3"),
        (peft.LoHaConfig(target_modules=["fc1"]), "LOHA"),
        (peft.LNTuningConfig(target_modules=["final_layer_norm"]), "LN_TUNING"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_merged_is_refused_by_name(config, words, checkpoint, tmp_path):
    trained(checkpoint, config).save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(convert.ConvertError, match=words):
        convert.convert("whisper", tmp_path, tmp_path / "m.gguf")


def test_every_other_method_and_variant_of_peft_is_refused_by_name(tmp_path):
    made = variants.build("whisper", "lora_adapter_alone", tmp_path)
    path = made.folder / "adapter_config.json"
    plain, settings = json.loads(path.read_text()), peft.AdaLoraConfig(total_step=1).to_dict()
    others = settings.keys() - adapter_settings.KNOWN.names
    assert others == {  # a new setting of PEFT's is refused until it is listed as known
        *(
            "fan_in_fan_out",
            "megatron_config",
            "trainable_token_indices",
            "velora_config",
            "alora_invocation_tokens",
        ),
        *(
            "use_qalora",
            "monteclora_config",
            "layer_replication",
            "target_parameters",
            "use_bdlora",
            "arrow_config",
        ),
        "kasa_config",
    }
    changes = [
        ("peft_type", method.value)
        for method in peft.PeftType
        if method.value not in adapter_settings.METHODS
    ]
    changes += [("init_lora_weights", start) for start in ("corda", "astra", "loftq", "lora_ga", "a new one")]
    for key, value in (*changes, *((key, True) for key in others), ("r", 8), ("use_dora", True)):
        path.write_text(json.dumps(plain | {key: value}))
        with pytest.raises(convert.ConvertError, match=f"has {key} = {value!r}"):
            convert.open_source("whisper", made.source, base=made.base)


def test_weights_with_an_adapter_beside_them_are_not_chosen_between(tmp_path):
    made = variants.build("whisper", "lora_adapter_alone", tmp_path)
    shutil.copytree(made.base, made.folder, dirs_exist_ok=True)
    with pytest.raises(convert.ConvertError, match=r"both model\.safetensors and adapter_model"):
        convert.open_source("whisper", made.folder)


def run(arch, source, *flags):
    outcome = reported(
        "run", "--arch", arch, "--model", source, "--signal", "speech:8000", "--threads", 1, *flags
    )
    return outcome, [problem["name"] for problem in outcome.case["problems"]]


@pytest.mark.thinned("self_attn")
@pytest.mark.parametrize(
    "module", ["thinker.audio_tower.layers.1.fc1", "thinker.model.layers.1.self_attn.q_proj"]
)
def test_a_wrong_scale_in_our_merge_fails_the_run(module, tmp_path, monkeypatch):
    monkeypatch.setitem(variants.LINEAR, "qwen3-asr", module)
    made = variants.build("qwen3-asr", "lora_adapter_alone", tmp_path)
    assert run("qwen3-asr", made.source, "--base", made.base)[0].status == 0
    scale = adapter_settings.AdapterSettings.scale
    monkeypatch.setattr(adapter_settings.AdapterSettings, "scale", lambda *given: 10 * scale(*given))
    outcome, named = run("qwen3-asr", made.source, "--base", made.base)
    assert (outcome.status, named) == (1, [f"{module}.weight"])


def test_a_decoders_gate_and_up_swapped_in_our_names_fail_the_run(tmp_path, monkeypatch):
    monkeypatch.setitem(qwen3.DECODER_BLOCK, "mlp.gate_proj", "ffn.up")
    monkeypatch.setitem(qwen3.DECODER_BLOCK, "mlp.up_proj", "ffn.gate")
    outcome, named = run("qwen3-asr", variants.Variant.copy("qwen3-asr", tmp_path / "swapped").source)
    assert (outcome.status, sorted(named)[:2]) == (
        1,
        ["dec.blocks.0.ffn.gate.weight", "dec.blocks.0.ffn.up.weight"],
    )


def test_a_wrong_default_of_ours_is_not_the_references(tmp_path, monkeypatch):
    monkeypatch.setattr(whisper, "HEAD_SIZE", 32)
    opened = convert.open_source("whisper", variants.build("whisper", "no_config", tmp_path).source)
    theirs = loaders.read(opened)
    assert (opened.config["encoder_attention_heads"], theirs.config) == (4, {})
    assert [key for key, _ in audit.settings(theirs, convert.plan("whisper", opened).metadata)] == [
        "stt.whisper.decoder.n_heads"
    ]


@pytest.mark.slow
def test_a_wrong_default_of_ours_fails_the_run(tmp_path, monkeypatch):
    made = variants.build("whisper", "no_config", tmp_path / "defaults")
    monkeypatch.setattr(whisper, "HEAD_SIZE", 32)
    outcome, named = run("whisper", made.source.rename(tmp_path / "wrong default"))
    assert (outcome.status, named, outcome.failing[0]) == (1, ["stt.whisper.decoder.n_heads"], "block_0_out")


def test_a_wrong_renaming_of_ours_is_found(tmp_path):
    opened = convert.open_source("whisper", variants.build("whisper", "compiled_prefix", tmp_path).source)
    pair = [f"model.decoder.layers.{n}.fc1.weight" for n in (0, 1)]
    opened.rename(lambda name: dict(zip(pair, pair[::-1], strict=True)).get(name, name))
    assert sorted(name for name, _ in audit.weights(opened, loaders.read(opened))) == pair
