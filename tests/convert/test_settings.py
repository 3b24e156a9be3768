"""Each setting that upstream acts on is used, known to be harmless, or refused or noted by name."""

import ast
import dataclasses
import inspect
import json
from pathlib import Path

import checkpoint_variants as variants
import pytest
import torch
import transformers
from checkpoint_variants import Variant

import convert
from convert.models import known, pooling
from dumps import loaders
from dumps.architectures.sanm import funasr
from dumps.loaders import audit


def settings_of(kind):
    if dataclasses.is_dataclass(kind):
        return {field.name for field in dataclasses.fields(kind)}
    return set(inspect.signature(kind.__init__).parameters) - {"self", "args", "kwargs"}


@pytest.mark.parametrize(
    ("name", "table"),
    [
        ("WhisperConfig", known.WHISPER),
        ("WhisperFeatureExtractor", known.LOG_MEL),
        ("Qwen3Config", known.QWEN3),
        ("Qwen3ASRConfig", known.QWEN3_ASR),
        ("Qwen3ASREncoderConfig", known.QWEN3_ASR_AUDIO),
        ("Qwen3ASRFeatureExtractor", known.LOG_MEL),
        ("FunAsrNanoConfig", known.NANO),
        ("FunAsrNanoEncoderConfig", known.NANO_AUDIO),
        ("FunAsrNanoAdaptorConfig", known.NANO_ADAPTOR),
        ("models.sense_voice.model:SenseVoiceSmall", known.SENSEVOICE),
        ("models.sense_voice.model:SenseVoiceEncoderSmall", known.SANM),
        ("models.llm_asr.adaptor:Transformer", known.FUNASR_ADAPTOR),
        ("frontends.wav_frontend:WavFrontend", known.KALDI),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_setting_of_upstreams_class_is_accounted_for(name, table):
    module, _, name = name.rpartition(":")
    settings = settings_of(getattr(funasr(module) if module else transformers, name))
    assert len(settings) >= 4
    assert settings - table.names == set()


def test_every_setting_of_nanos_feature_extractor_is_accounted_for():
    """From its source, since importing it needs torchaudio."""
    path = Path(transformers.__file__).parent / "models/fun_asr_nano/feature_extraction_fun_asr_nano.py"
    nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
    (init,) = (node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == "__init__")
    assert {each.arg for each in init.args.args} - known.NANO_FRONT_END.names == {"self"}


def test_every_setting_of_sentence_transformers_is_accounted_for():
    from sentence_transformers.sentence_transformer.modules import Pooling, Transformer

    assert set(Pooling.config_keys) - pooling.KNOWN.names == set()
    assert set(Transformer.config_keys) - known.SENTENCE_MODULE.names == set()


def plan_of(made):
    return convert.plan(made.arch, convert.open_source(made.arch, made.source))


def changed(arch, file, path, value, folder):
    made = Variant.copy(arch, folder / "model")
    if file and not (made.folder / file).exists():
        (made.folder / file).write_text("{}")

    def change(config):
        *sections, key = path.split(".")
        for section in sections:
            config = config.setdefault(section, {})
        config[key] = value

    made.edit(change, file)
    return made


@pytest.mark.parametrize(
    ("arch", "file", "path", "value"),
    [
        ("qwen3-embedding", None, "is_causal", False),
        ("qwen3-embedding", None, "use_bidirectional_attention", True),
        ("qwen3-embedding", None, "auto_map", {"AutoModel": "modeling.Bidirectional"}),
        ("qwen3-embedding", None, "architectures", ["Qwen3BidirectionalModel"]),
        ("qwen3-embedding", None, "layer_types", ["full_attention", "sliding_attention"] * 2),
        ("qwen3-embedding", None, "rope_parameters.partial_rotary_factor", 0.5),
        ("qwen3-embedding", "sentence_bert_config.json", "do_lower_case", True),
        ("qwen3-embedding", "sentence_bert_config.json", "config_args", {"is_causal": False}),
        ("qwen3-embedding", "tokenizer.json", "normalizer", {"type": "Lowercase"}),
        ("qwen3-embedding", "tokenizer.json", "pre_tokenizer.add_prefix_space", True),
        (
            "qwen3-embedding",
            "tokenizer.json",
            "post_processor",
            {"single": [{"SpecialToken": {"id": "a"}}, {"Sequence": {}}]},
        ),
        ("qwen3-asr", None, "thinker_config.text_config.is_causal", False),
        ("whisper", "preprocessor_config.json", "padding_value", 1.0),
        ("whisper", "preprocessor_config.json", "padding_side", "left"),
        ("whisper", "processor_config.json", "feature_extractor.hop_length", 80),
        ("whisper", "generation_config.json", "task_to_id.transcribe", 5),
        ("whisper", "generation_config.json", "lang_to_id.<|de|>", 5),
        ("whisper", "generation_config.json", "no_timestamps_token_id", 5),
        ("sensevoice", None, "normalize", "UtteranceMVN"),
        ("sensevoice", None, "frontend", "WhisperFrontend"),
        ("sensevoice", None, "model_conf.blank_id", 3),
        ("sensevoice", "configuration.json", "file_path_metas.init_param", "gone.pt"),
        ("funasr-nano", None, "audio_adaptor", "Linear"),
        ("funasr-nano", None, "scope_map", "encoder.,audio_encoder."),
    ],
)
def test_a_setting_that_the_file_cannot_hold_is_refused_by_name(arch, file, path, value, tmp_path):
    with pytest.raises(convert.ConvertError) as refusal:
        plan_of(changed(arch, file, path, value, tmp_path))
    assert path.rpartition(".")[2] in str(refusal.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("arch", "file", "path", "value"),
    [
        ("whisper", None, "a_setting_of_next_year", 3),
        ("whisper", "generation_config.json", "language", "de"),
        ("whisper", "generation_config.json", "sequence_bias", [[[5], 2.0]]),
        ("whisper", "generation_config.json", "forced_decoder_ids", [[1, 298]]),
        ("whisper", "preprocessor_config.json", "dither", 1e-4),
        ("qwen3-asr", "generation_config.json", "repetition_penalty", 1.2),
        ("qwen3-embedding", "config_sentence_transformers.json", "truncate_dim", 32),
        ("sensevoice", None, "encoder_conf.a_setting_of_next_year", 3),
    ],
)
def test_a_setting_that_is_left_to_the_runtime_or_unknown_is_noted(arch, file, path, value, tmp_path):
    (note,) = plan_of(changed(arch, file, path, value, tmp_path)).checkpoint.notes
    assert path in note


def test_published_whisper_has_no_setting_that_needs_a_note(checkpoint):
    assert convert.plan("whisper", checkpoint("whisper", "openai/whisper-tiny")).checkpoint.notes == []


@pytest.fixture
def sentence_model(tmp_path):
    """Saves the seeded embedder with sentence-transformers, with these modules after it."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    def save(mode, *after, **settings):
        made = Variant.copy("qwen3-embedding", tmp_path / "model")
        chain = [modules.Transformer(str(made.clean)), modules.Pooling(128, mode, **settings)]
        chain += [getattr(modules, name)(*sizes) for name, *sizes in after]
        SentenceTransformer(modules=chain, device="cpu").save(str(made.folder), create_model_card=False)
        return made

    return save


@pytest.mark.parametrize(("mode", "code"), [("mean", 1), ("cls", 2), ("lasttoken", 3)])
def test_pooling_is_read_as_sentence_transformers_saves_it(mode, code, sentence_model):
    plan = plan_of(sentence_model(mode, ["Normalize"]))
    assert (plan.metadata["qwen3.pooling_type"], plan.checkpoint.notes) == (code, [])
    theirs = loaders.read(plan.checkpoint)
    assert [len(list(audit.settings(theirs, {"qwen3.pooling_type": each}))) for each in (code, 0)] == [0, 1]


@pytest.mark.parametrize(
    ("modules", "settings", "words"),
    [
        (["max"], {}, "max pooling"),
        ([("mean", "cls")], {}, "mean and cls pooling"),
        (["mean"], {"include_prompt": False}, "include_prompt"),
        (["lasttoken", ["Dense", 128, 32]], {}, "Dense"),
    ],
)
def test_other_pooling_and_later_modules_are_refused_for_gguf_alone(modules, settings, words, sentence_model):
    opened = convert.open_source("qwen3-embedding", sentence_model(*modules, **settings).source)
    with pytest.raises(convert.ConvertError, match=words):
        convert.plan("qwen3-embedding", opened)


@pytest.mark.parametrize("flags", [{"pooling_mode_max_tokens": True}, {"pooling_mode_cls_token": True}])
def test_older_pooling_flags_that_ask_for_two_modes_are_refused(flags, tmp_path):
    made = Variant.copy("qwen3-embedding", tmp_path / "model")
    made.edit(lambda config: config.update(flags), "1_Pooling/config.json")
    with pytest.raises(convert.ConvertError, match="and lasttoken pooling"):
        plan_of(made)


def test_funasrs_init_param_and_config_are_followed_on_both_sides(tmp_path):
    made, name = Variant.copy("sensevoice", tmp_path / "model"), "ctc.ctc_lo.bias"
    state = made.take()
    made.put(state), made.put(state | {name: torch.full_like(state[name], 7)}, "model.pt.avg10")
    (made.folder / "tuned.yaml").write_text(
        (made.folder / "config.yaml").read_text().replace("lfr_n: 6", "lfr_n: 5")
    )
    made.edit(
        lambda c: c["file_path_metas"].update(init_param="model.pt.avg10", config="tuned.yaml"),
        "configuration.json",
    )
    plan = plan_of(made)
    assert ((plan.checkpoint.tensor(name) == 7).all(), plan.metadata["stt.frontend.lfr_n"]) == (True, 5)
    assert plan.checkpoint.notes[0].startswith("took model.pt.avg10, as its config says, and left model.pt;")
    # Had the converter taken the other file, the reference would not have.
    wrong = convert.open_source("sensevoice", made.weights)
    wrong.saved = dataclasses.replace(wrong.saved, path=made.folder)
    assert [name for name, _ in audit.weights(wrong, loaders.read(wrong))] == [name]


def test_an_older_tokenizer_beside_large_v3_is_refused_with_no_generation_config(checkpoint, tmp_path):
    made, tiny = (
        variants.build("whisper", "mel_bins_128", tmp_path),
        checkpoint("whisper", "openai/whisper-tiny"),
    )
    made.put(made.take() | {variants.TIED["whisper"][0]: torch.zeros(51866, 128, dtype=torch.float16)})
    made.remove("*.json", "*.txt")
    (made.folder / "tokenizer.json").write_text(json.dumps(tiny.side_json("tokenizer.json")))
    with pytest.raises(
        convert.ConvertError, match="tokenizer of a Whisper with 51865 tokens, and this one has 51866"
    ):
        plan_of(made)
