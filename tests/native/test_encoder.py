"""What the engine promises whatever the weights. Agreement with upstream is tested in tests/parity."""

import functools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal
from tiny_models import ARCHS, SPEECH, batch_of, distance, input_of, tiny, whisper

import native
from convert.formats.weight_types import ALL_TYPES
from native import measure

KERNELS = ("tuned", "stock")
LENGTHS = (1, 4.37, 4.37, 11)


@pytest.mark.parametrize(
    ("arch", "aliases"),
    [
        ("whisper", {"block0_out": "block_0_out", "block_last_out": "block_1_out"}),
        ("qwen3-asr", {"block_last_out": "block_1_out"}),
        (
            "sensevoice",
            {f"encoders_{at}": f"encoders_{i}_out" for i, at in enumerate(["first", "mid", "last"])},
        ),
        ("sensevoice", {"tp_encoders_first": "tp_encoders_0_out", "tp_encoders_mid": "tp_encoders_1_out"}),
        ("funasr-nano", {"adaptor.enc_in": "tp_norm_out", "tp_encoders_last": "tp_encoders_1_out"}),
    ],
)
def test_an_alias_gives_its_tap_under_the_name_asked_for(encoder_of, arch, aliases):
    result = encoder_of(arch).run(**input_of(arch, 1), taps=[*aliases, *aliases.values()])
    for alias, name in aliases.items():
        assert_array_equal(result[alias], result[name])


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("arch", ARCHS)
def test_a_tap_is_the_same_alone_as_among_all(encoder_of, arch, kernels):
    encoder, given = encoder_of(arch, kernels=kernels), input_of(arch, 1.3)
    everything = encoder.run(**given, taps=encoder.taps)
    assert tuple(everything) == encoder.taps
    assert_equal(encoder.run(**given), {encoder.taps[-1]: everything[encoder.taps[-1]]})
    for name, tensor in everything.items():
        assert tensor.dtype == np.float32
        assert np.isfinite(tensor).all()
        assert_array_equal(encoder.run(**given, taps=[name])[name], tensor)


@pytest.mark.parametrize("arch", SPEECH)
def test_features_start_where_the_front_end_stops(encoder_of, arch):
    encoder = encoder_of(arch)
    first, last = encoder.taps[0], encoder.taps[-1]
    result = encoder.run(**input_of(arch, 2), taps=[first, last])
    assert_array_equal(encoder.run(features=np.asfortranarray(result[first]))[last], result[last])


@pytest.mark.parametrize("type", ["f32", "q8_0"])
@pytest.mark.parametrize("flash", [True, False])
@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("arch", ARCHS)
def test_an_utterance_is_bit_identical_in_a_batch(encoder_of, arch, kernels, flash, type):
    encoder = encoder_of(arch, type, kernels=kernels, flash=flash)
    batch = encoder.run_batch(**batch_of(arch, LENGTHS), taps=encoder.taps)
    singles = [
        encoder.run(**input_of(arch, seconds, i), taps=encoder.taps) for i, seconds in enumerate(LENGTHS)
    ]
    assert_equal(batch, singles)


@pytest.mark.parametrize("kernels", KERNELS)
def test_whisper_batches_features_of_any_even_length(encoder_of, kernels):
    encoder = encoder_of("whisper", kernels=kernels)
    features = [np.random.default_rng(frames).standard_normal((frames, 20)) for frames in (2, 300, 38)]
    batch = encoder.run_batch(features=features)
    assert [len(result["final_out"]) for result in batch] == [1, 150, 19]
    assert_equal(batch, [encoder.run(features=each) for each in features])


@pytest.mark.parametrize("type", ["f32", "q8_0"])
@pytest.mark.parametrize("arch", ARCHS)
def test_results_do_not_depend_on_the_thread_count(encoder_of, arch, type):
    one, three = (encoder_of(arch, type, threads).run(**input_of(arch, 11)) for threads in (1, 3))
    assert_equal(one, three)


def test_python_threads_can_share_an_encoder(encoder_of):
    encoder = encoder_of("sensevoice")
    inputs = [input_of("sensevoice", 0.5 + i % 3, seed=i) for i in range(24)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda given: encoder.run(**given), inputs))
    assert_equal(together, [encoder.run(**given) for given in inputs])


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("arch", ARCHS)
def test_a_reused_graph_keeps_nothing_of_the_last_input(encoder_of, arch, kernels):
    encoder = encoder_of(arch, kernels=kernels)
    first, second = (encoder.run(**input_of(arch, 1, seed)) for seed in (0, 1))
    assert_equal(second, encoder_of(arch, kernels=kernels).run(**input_of(arch, 1, 1)))
    assert distance(*first.values(), *second.values()) > 1e-3


def assert_tuned_kernels_agree_with_ggml(model, given, type, isa, folder):
    tuned = native.load(model.write(folder / "stored.gguf", type), threads=1)
    widened = model.write(folder / "widened.gguf", type, widen=True)
    expected = native.load(widened, threads=1, kernels="stock", flash=False).run(**given, taps=tuned.taps)
    error = max(
        distance(actual, expected[name]) for name, actual in tuned.run(**given, taps=tuned.taps).items()
    )
    integers = (2e-5, 1.5e-3) if isa == "avx2" else (2e-4, 3e-2)  # of 16 bits, or of 8
    least, most = {"f32": (0, 2e-6), "bf16": (5e-4, 1e-2), "q8": integers}[tuned.precision]
    assert least < error < most
    assert tuned.kernels == f"tuned ({isa})"


@pytest.mark.parametrize("isa", measure.instruction_sets())
@pytest.mark.parametrize("type", ["f32", "f16", "bf16", "q8_0", "q4_0"])
@pytest.mark.parametrize("arch", ARCHS)
def test_tuned_kernels_agree_with_ggml_at_the_precision_they_declare(arch, type, isa, tmp_path, monkeypatch):
    monkeypatch.setenv("GGML_PARITY_ISA", isa)
    assert_tuned_kernels_agree_with_ggml(tiny(arch), input_of(arch, 2.3), type, isa, tmp_path)


@functools.cache
def random_blocks(type):
    """Blocks of random bytes, of those whose weights are about as large as a layer's."""
    blocks = np.random.default_rng(0).integers(
        256, size=(4000, gguf.GGML_QUANT_SIZES[type][1]), dtype=np.uint8
    )
    with np.errstate(all="ignore"):
        sizes = np.abs(gguf.dequantize(blocks, type)).max(axis=1)
    return blocks[(sizes > 0.01) & (sizes < 0.1)]


@pytest.mark.parametrize("isa", measure.instruction_sets())
@pytest.mark.parametrize("type", [*ALL_TYPES[3:], "iq4_nl", "iq2_xs", "tq2_0"])
def test_tuned_kernels_read_every_bit_of_a_block_as_gguf_does(type, isa, tmp_path, monkeypatch):
    def quantize(values, stored):
        count = values.size // gguf.GGML_QUANT_SIZES[stored][0]
        return np.random.default_rng(0).choice(random_blocks(stored), count).reshape(len(values), -1)

    monkeypatch.setenv("GGML_PARITY_ISA", isa)
    monkeypatch.setattr(gguf, "quantize", quantize)
    model = whisper(width=256, heads=4, hidden=768, layers=1, positions=20)
    assert_tuned_kernels_agree_with_ggml(model, input_of("whisper", 0.3), type, isa, tmp_path)


@pytest.mark.parametrize(
    ("type", "precision"), [("f32", "f32"), ("f16", "f16"), ("bf16", "bf16"), ("q8_0", "q8")]
)
def test_stock_products_declare_that_they_round_to_the_weights_type(encoder_of, type, precision):
    encoder = encoder_of("whisper", type, kernels="stock")
    assert (encoder.precision, encoder.kernels, encoder.cpu_fallbacks) == (precision, "stock", {})


def test_whisper_runs_long_audio_window_by_window(encoder_of):
    encoder = encoder_of("whisper")
    window, samples = encoder.window_samples, input_of("whisper", 6.1)["samples"]
    pieces = [encoder.run(samples[start : start + window])["final_out"] for start in (0, window, 2 * window)]
    assert window == 48000
    assert_array_equal(encoder.run(samples)["final_out"], np.concatenate(pieces))


@pytest.mark.parametrize(
    ("samples", "frames", "chunks", "rows"),
    [(1, 50, 1, 7), (16000, 100, 1, 13), (16160, 101, 2, 14), (176000, 1100, 11, 143)],
)
def test_qwen3_asr_pads_to_whole_chunks_and_drops_the_padding(encoder_of, samples, frames, chunks, rows):
    result = encoder_of("qwen3-asr").run(np.ones(samples), taps=["mel_in", "subsample_out", "proj_out"])
    assert [tensor.shape for tensor in result.values()] == [(frames, 28), (chunks, 13, 96), (rows, 50)]


@pytest.mark.parametrize("kernels", KERNELS)
def test_windowed_attention_treats_each_eight_seconds_alone(encoder_of, kernels):
    encoder = encoder_of("qwen3-asr", kernels=kernels)
    mel = np.random.default_rng(0).standard_normal((1737, 28))
    windows = [encoder.run(features=mel[start : start + 800])["proj_out"] for start in (0, 800, 1600)]
    assert_array_equal(encoder.run(features=mel, attention="windowed")["proj_out"], np.concatenate(windows))
    assert distance(encoder.run(features=mel)["proj_out"], np.concatenate(windows)) > 1e-3


@pytest.mark.parametrize(
    ("options", "rows"), [({}, [0, 1, 2, 15]), ({"language": "yue", "itn": True}, [7, 1, 2, 14])]
)
def test_sensevoice_options_choose_the_prefix_rows(encoder_of, options, rows):
    result = encoder_of("sensevoice").run(np.ones(400), taps=["input_with_prefix", "frontend_out"], **options)
    prefix = tiny("sensevoice").tensors["enc.embed.weight"][rows]
    assert_array_equal(result["input_with_prefix"], np.concatenate([prefix, result["frontend_out"]]))


@pytest.mark.parametrize("kernels", KERNELS)
def test_log_probabilities_stay_finite_however_unlikely(kernels, tmp_path):
    model = tiny("sensevoice")
    model.tensors["ctc.head.weight"] *= 1000
    encoder = native.load(model.write(tmp_path / "sure.gguf"), threads=1, kernels=kernels)
    logits, log_probs = encoder.run(
        **input_of("sensevoice", 1), taps=["ctc_logits", "ctc_log_probs"]
    ).values()
    assert log_probs.min() < -1000
    assert (
        distance(log_probs, logits - np.logaddexp.reduce(logits.astype(float), axis=1, keepdims=True)) < 2e-7
    )


@pytest.mark.parametrize("kernels", KERNELS)
def test_sanm_shift_moves_the_filter_towards_the_past(kernels, tmp_path):
    shifted, centred = tiny("funasr-nano"), tiny("funasr-nano")
    shifted.set("stt.funasr_nano.encoder", sanm_shift=2)
    centred.set("stt.funasr_nano.encoder", kernel_size=15)
    for name in [name for name in centred.tensors if "fsmn" in name]:
        centred.tensors[name] = np.pad(centred.tensors[name], [(0, 0), (0, 0), (0, 4)])
    actual, expected = (
        native.load(model.write(tmp_path / "model.gguf"), threads=1, kernels=kernels).run(
            **input_of("funasr-nano", 2)
        )
        for model in (shifted, centred)
    )
    assert distance(*actual.values(), *expected.values()) < 2e-6


def test_the_adaptor_joins_rows_and_pads_each_utterance_with_zeros(tmp_path):
    model = tiny("funasr-nano", joined=3)
    encoder = native.load(model.write(tmp_path / "joined.gguf"))
    for result in encoder.run_batch(
        **batch_of("funasr-nano", (1, 0.5)), taps=["tp_norm_out", "adaptor.linear1.out"]
    ):
        rows, actual = result.values()
        joined = np.pad(rows, [(0, -len(rows) % 3), (0, 0)]).reshape(-1, 3 * 96).astype(float)
        expected = joined @ model.tensors["adaptor.linear1.weight"].T + model.tensors["adaptor.linear1.bias"]
        assert len(rows) % 3 != 0
        assert distance(actual, expected) < 1e-6


@pytest.mark.parametrize(("low_frame_rate", "tokens"), [(True, [0, 1, 1, 2, 23]), (False, [0, 1, 8, 9, 183])])
def test_decoder_tokens_follow_the_files_frame_rate(low_frame_rate, tokens, tmp_path):
    model = tiny("funasr-nano")
    model.set("stt.funasr_nano.adaptor", use_low_frame_rate=low_frame_rate)
    encoder = native.load(model.write(tmp_path / "model.gguf"))
    assert [encoder.decoder_tokens(rows) for rows in (0, 1, 8, 9, 183)] == tokens


def test_tuned_and_stock_profiles_count_the_same_work(encoder_of):
    tuned, stock = (encoder_of("whisper", kernels=each).profile(**input_of("whisper", 1)) for each in KERNELS)
    assert {"front end", "convolution", "product", "attention"} < {row.operation for row in tuned}
    assert sum(row.flops for row in tuned) == sum(row.flops for row in stock) > 0
    assert all(row.seconds > 0 for row in tuned)


def test_the_cpu_is_always_a_device():
    (cpu,) = (device for device in native.devices() if device.kind == "cpu")
    assert cpu.total_bytes > 0
    assert measure.fma_peak(1) > 0


def test_importing_the_engine_brings_in_no_framework():
    code = "import sys, native; print(*{'torch', 'transformers', 'gguf', 'ggml', 'onnxruntime'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
