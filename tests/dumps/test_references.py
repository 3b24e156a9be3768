import dataclasses
import functools
import sys
from types import SimpleNamespace
from unittest import mock

import checkpoint_variants
import numpy as np
import pytest
import torch
from command_line import ARCHITECTURES as NAMES
from command_line import SPEECH_ARCHITECTURES, TINY

import convert
import native
from dumps import DumpError
from dumps.architectures import ARCHITECTURES, sanm
from dumps.reference import Pass
from dumps.reference.ops import Activation, Attention, Edit, FrontEnd, Linear, Norm, Residual, Weighted
from dumps.traced.named import NamedModel
from dumps.upstream import TextInput
from dumps.weights import read_all
from parity.inputs import signals
from parity.verdict.limits import distance


@pytest.fixture(scope="module")
def reference(checkpoint):
    return functools.cache(
        lambda arch, model="seeded": NamedModel(ARCHITECTURES[arch], checkpoint(arch, model))
    )


def source(arch, speech):
    return np.arange(3, 40) if isinstance(ARCHITECTURES[arch].input, TextInput) else speech[:37000]


def test_transformers_and_openai_whisper_agree_on_the_same_weights(reference, checkpoint, speech, tmp_path):
    checkpoint_variants.write_openai_pt(checkpoint("whisper", TINY).files[0].parent, tmp_path / "tiny.pt")
    openai = NamedModel(ARCHITECTURES["whisper"], convert.open_source("whisper", tmp_path / "tiny.pt"))
    assert (openai.upstream.library, reference("whisper", TINY).upstream.library) == (
        "openai-whisper",
        "transformers",
    )
    theirs = reference("whisper", TINY).run(Pass(speech))
    ours = openai.run(Pass(speech, given={"mel_in": theirs["mel_in"]}))
    assert list(ours) == list(theirs)
    assert distance(ours.pop("mel_in"), theirs["mel_in"]).tensor < 1e-6  # float32 on both sides
    assert max(distance(value, theirs[name]).tensor for name, value in ours.items()) < 1e-12


@pytest.mark.parametrize("arch", NAMES)
def test_hooks_leave_upstreams_result_as_it_is(reference, checkpoint, speech, arch):
    hooked, plain, x = reference(arch), ARCHITECTURES[arch].load(checkpoint(arch)), source(arch, speech)
    start = hooked.features(x, upstream=False).astype(np.float32) if plain.spec else x
    with torch.no_grad():
        expected = plain.forward(
            read_all(plain.model), torch.tensor(start)[None], ARCHITECTURES[arch].defaults
        ).numpy()
    output = hooked.run(Pass(x, float64=False))[hooked.taps[-1]]
    assert np.array_equal(output, expected.reshape(output.shape))


@pytest.mark.parametrize("arch", NAMES)
def test_each_operation_that_is_guessed_from_shapes_computes_what_upstream_does(reference, speech, arch):
    model, request, kinds = reference(arch), Pass(source(arch, speech)), set()

    def our_own(op, _):
        kinds.add(type(op))
        return op.run()

    edits = [Edit(kind, our_own) for kind in (Weighted, Attention, Activation, Residual)]
    truth, ours = model.run(request), model.run(dataclasses.replace(request, edits=edits))
    assert kinds >= {Linear, Norm, Attention, Activation, Residual}
    assert max(distance(ours[name], truth[name]).tensor for name in truth) < 1e-12


@pytest.mark.parametrize("arch", NAMES)
def test_the_truth_is_float64_in_every_step(reference, speech, arch):
    """A change far below float32's rounding reaches the output, and no larger than itself."""
    model, request = reference(arch), Pass(source(arch, speech))
    truth = model.run(request)
    first, last = model.taps[0], model.taps[-1]
    nudge = 1 + 1e-11 * np.random.default_rng(0).normal(size=truth[first].shape)
    moved = model.run(dataclasses.replace(request, given={first: truth[first] * nudge}))
    for name in set(model.taps) - model.architecture.taps.constants - {first}:
        assert 0 < distance(moved[name], truth[name]).tensor < 1e-9, name
    norm = next(name for name in reversed(model.taps) if "norm" in name or "ln_" in name or name == last)
    assert not np.array_equal(truth[norm], truth[norm].astype(np.float32))


@pytest.mark.parametrize("arch", NAMES)
def test_one_step_alone_gives_what_a_whole_pass_does(reference, speech, arch):
    model, request = reference(arch), Pass(source(arch, speech))
    truth = model.run(request)
    for given in (truth, dict(list(truth.items())[::3])):
        for name in model.taps:
            alone = model.run(dataclasses.replace(request, given=given, only=name))
            assert list(alone) == [name]
            assert distance(alone[name], truth[name]).tensor < 1e-13


@pytest.mark.parametrize("arch", SPEECH_ARCHITECTURES)
@pytest.mark.parametrize(
    "name", ["speech:400", "speech:16159", "silence:9000", "noise:9000", "clipping:9000"]
)
def test_the_recipe_matches_upstreams_front_end(reference, arch, name):
    samples = signals.make(name, None)
    theirs, ours = (reference(arch).features(samples, upstream) for upstream in (True, False))
    assert theirs.shape == ours.shape
    assert distance(theirs, ours).tensor < 1e-5


@pytest.mark.parametrize("frames", [2, 4, 198, 1002, 2998])
@pytest.mark.parametrize("flash", [True, False])
def test_short_whisper_features_match_upstream_with_its_table_cut(reference, gguf_of, speech, frames, flash):
    model = reference("whisper")
    mel = model.features(speech)[:frames]
    expected = model.run(Pass(speech, edits=[Edit(FrontEnd, lambda op, run: torch.tensor(mel))]))["final_out"]
    actual = native.load(gguf_of("whisper"), threads=1, flash=flash).run(features=mel)["final_out"]
    assert actual.shape == expected.shape == (frames // 2, expected.shape[1])
    assert distance(actual, expected).tensor < 5e-6


def test_windowed_attention_differs_only_past_eight_seconds(reference, speech):
    def outputs(samples):
        return [
            reference("qwen3-asr").run(Pass(samples, {"attention": mode}))["proj_out"]
            for mode in ("full", "windowed")
        ]

    assert np.array_equal(*outputs(speech[:128000]))
    assert distance(*outputs(speech)).tensor > 1e-3


@pytest.mark.thinned(every=16)
@pytest.mark.parametrize(("arch", "name"), checkpoint_variants.CASES)
def test_whatever_converts_has_a_reference(arch, name, speech, tmp_path):
    variant = checkpoint_variants.build(arch, name, tmp_path)
    opened = (
        convert.open_source(arch, variant.source, base=variant.base),
        convert.open_source(arch, variant.clean),
    )
    x = source(arch, speech[:9000])
    ours, clean = (NamedModel(ARCHITECTURES[arch], each) for each in opened)
    given = {ours.taps[0]: clean.features(x)[:40]} if arch == "whisper" else {}  # the whole window takes long
    actual, expected = (model.run(Pass(x, given=given)) for model in (ours, clean))
    assert list(actual) == list(expected)
    assert max(distance(actual[tap], expected[tap]).tensor for tap in expected) < 1e-6


@pytest.mark.parametrize("arch", NAMES)
def test_a_missing_weight_is_never_left_at_its_random_value(checkpoint, arch):
    whole = checkpoint(arch)
    lost = next(
        name
        for name in whole.names
        if ".1." in name and not any(part in name for part in ("decoder", "llm", "thinker.model"))
    )
    partial = dataclasses.replace(whole, tensors={k: v for k, v in whole.tensors.items() if k != lost})
    with pytest.raises(DumpError, match=lost.split(".1.")[-1]):
        NamedModel(ARCHITECTURES[arch], partial)


@pytest.mark.parametrize("arch", ["whisper", "qwen3-asr", "funasr-nano"])
def test_a_reference_reads_no_decoder_weight(checkpoint, speech, arch):
    whole = checkpoint(arch)
    names = set()

    def noted(name):
        return dataclasses.replace(whole.tensors[name], read=lambda: names.add(name) or whole.tensor(name))

    watched = dataclasses.replace(whole, tensors={name: noted(name) for name in whole.names})
    model = NamedModel(ARCHITECTURES[arch], watched)
    assert all(len(whole.shape(name)) < 2 for name in names)  # a matrix is read when it is used
    model.run(Pass(speech[:8000]))
    assert len(names) == len(model.upstream.model.state_dict()) < len(whole.names)
    assert all("encoder." in name or "audio_" in name for name in names)


def test_a_missing_reference_package_is_named_with_its_install_command(checkpoint):
    absent = mock.patch.dict(sys.modules, {"funasr.models.sense_voice.model": None})
    with absent, pytest.raises(DumpError, match=r"pip install 'funasr\[knf\]'"):
        NamedModel(ARCHITECTURES["sensevoice"], checkpoint("sensevoice"))


@pytest.mark.parametrize("low_frame_rate", [True, False])
def test_the_decoders_token_count_is_upstreams_at_every_length(checkpoint, tmp_path, low_frame_rate):
    opened = checkpoint("funasr-nano")
    adaptor = opened.config["audio_adaptor_conf"] | {"use_low_frame_rate": low_frame_rate}
    tuned = dataclasses.replace(opened, config=opened.config | {"audio_adaptor_conf": adaptor})
    convert.convert("funasr-nano", tuned, tmp_path / "nano.gguf")
    engine = native.load(tmp_path / "nano.gguf")

    upstream = sanm.funasr("models.fun_asr_nano.model")
    model = SimpleNamespace(use_low_frame_rate=low_frame_rate, feat_permute=False)
    contents = {
        "system": [""],
        "user": [["<|startofspeech|>!!<|endofspeech|>", torch.zeros(1)]],
        "assistant": [""],
    }
    tokenizer, frontend = (
        SimpleNamespace(encode=lambda text: [1]),
        SimpleNamespace(fs=16000, frame_shift=10, lfr_n=6),
    )
    for rows in range(1, 3001):
        features = (torch.zeros(1, rows, 1), torch.tensor([rows]))
        with mock.patch.multiple(
            upstream,
            load_audio_text_image_video=lambda *a, **k: None,
            extract_fbank=lambda *a, features=features, **k: features,
        ):
            batch = upstream.FunASRNano.data_load_speech(model, contents, tokenizer, frontend, meta_data={})
        assert engine.decoder_tokens(rows) == int(batch["fake_token_len"]), rows
