"""The ONNX export, its table, and the ONNX Runtime engine."""

import shutil
import struct

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers

import convert
import native.onnx
from convert.formats import onnx_writer
from convert.formats.embedding_table import verify as verify_table
from native import EngineError
from native.onnx_providers import CPU, CUDA, TENSORRT

ARCH = "qwen3-embedding"
IDS = [5, 200, 17, 17, 0, 295, 31]


@pytest.fixture(scope="module")
def exported(checkpoint, tmp_path_factory):
    return convert.convert(ARCH, checkpoint(ARCH), tmp_path_factory.mktemp("modèle 模型") / "é.onnx").files[0]


@pytest.fixture
def copied(exported, tmp_path):
    return shutil.copytree(exported.parent, tmp_path / "copy") / exported.name


def upstream(opened, ids, dtype):
    model = transformers.AutoModel.from_pretrained(opened.files[0].parent, dtype=dtype)
    modules = {"embed_out": model.embed_tokens, "hidden_states": model.norm}
    modules |= {f"block_{index}_out": layer for index, layer in enumerate(model.layers)}
    values = {}
    for name, module in modules.items():
        module.register_forward_hook(
            lambda _, __, out, name=name: values.update({name: out[0].double().numpy()})
        )
    with torch.no_grad():
        model(torch.tensor(ids)[None], use_cache=False)
    return values


def assert_matches_upstream(encoder, opened, length):
    ids = np.random.default_rng(length).integers(0, opened.config["vocab_size"], length)
    truth, floor = (upstream(opened, ids, dtype) for dtype in (torch.float64, torch.float32))
    actual = encoder.run(ids, encoder.taps)
    assert list(actual) == list(truth)
    for name, expected in truth.items():
        assert (actual[name].shape, actual[name].dtype) == (expected.shape, np.float32)
        assert np.linalg.norm(actual[name] - expected) <= 10 * np.linalg.norm(floor[name] - expected), name
    np.testing.assert_array_equal(encoder.forward(ids), actual["hidden_states"])


@pytest.mark.parametrize("length", [1, 7, 512])
def test_one_export_matches_upstream_at_every_tap_and_length(length, exported, checkpoint):
    before = exported.read_bytes()
    assert_matches_upstream(native.onnx.load(exported), checkpoint(ARCH), length)
    assert exported.read_bytes() == before


@pytest.mark.slow
def test_a_full_size_export_has_external_data_and_matches_upstream(checkpoint, tmp_path):
    opened = checkpoint(ARCH, "seeded-full")
    model, table, data = convert.convert(ARCH, opened, tmp_path / "m.onnx").files
    assert (table.stat().st_size, data.name) == (621_236_232, "m.onnx.data")
    assert_matches_upstream(native.onnx.load(model), opened, 7)


def test_the_file_is_valid_onnx_with_one_input_and_one_output(exported, checkpoint, tmp_path):
    onnx.checker.check_model(str(exported), full_check=True)
    session = onnxruntime.InferenceSession(str(exported))
    assert [(x.name, x.type, x.shape) for x in (*session.get_inputs(), *session.get_outputs())] == [
        ("input_ids", "tensor(int64)", [1, "S"]),
        ("hidden_states", "tensor(float)", [1, "S", 128]),
    ]
    assert (
        session.get_modelmeta().custom_metadata_map["ggml_parity.source_sha256"] == checkpoint(ARCH).digest()
    )
    assert (
        convert.convert(ARCH, checkpoint(ARCH), tmp_path / "m.onnx").files[0].read_bytes()
        == exported.read_bytes()
    )


def test_external_data_gives_the_same_values_and_can_be_tapped(exported, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_writer, "INLINE_BYTES", 0)
    files = convert.convert(ARCH, checkpoint(ARCH), tmp_path / "é.onnx").files
    assert [path.name for path in files] == ["é.onnx", "embed_tokens.bin", "é.onnx.data"]
    taps = ["block_1_out", "hidden_states"]
    np.testing.assert_equal(
        native.onnx.load(files[0]).run(IDS, taps), native.onnx.load(exported).run(IDS, taps)
    )
    files[2].unlink()
    with pytest.raises(EngineError, match=r"onnx\.data"):
        native.onnx.load(files[0])


def test_a_failed_export_replaces_none_of_its_files(checkpoint, copied, monkeypatch):
    before = {path: path.stat().st_ino for path in copied.parent.iterdir()}
    monkeypatch.setattr(
        onnx_writer.embedding_table, "write", lambda *_: (copied.parent / "absent").read_bytes()
    )
    with pytest.raises(convert.ConvertError, match="cannot write"):
        convert.convert(ARCH, checkpoint(ARCH), copied)
    assert {path: path.stat().st_ino for path in copied.parent.iterdir()} == before


@pytest.mark.parametrize(
    ("arch", "type", "cause"), [("whisper", None, "only qwen3-embedding"), (ARCH, "f16", "f32 alone")]
)
def test_what_onnx_is_not_written_for_is_refused(arch, type, cause, checkpoint, tmp_path):
    with pytest.raises(convert.ConvertError, match=cause):
        convert.convert(arch, checkpoint(arch), tmp_path / "m.onnx", type=type)


def test_the_table_is_the_embedding_and_unknown_ids_give_zeros(exported, checkpoint):
    rows, table = (
        checkpoint(ARCH).tensor("embed_tokens.weight").astype("<f4"),
        exported.with_name("embed_tokens.bin"),
    )
    assert table.read_bytes() == struct.pack("<II", *rows.shape) + rows.tobytes()
    assert verify_table(checkpoint(ARCH), table) == []
    encoder, zeros = native.onnx.load(exported), np.zeros(128)
    found = encoder.lookup([0, -1, len(rows) - 1, len(rows), 2**70])
    np.testing.assert_array_equal(found, [rows[0], zeros, rows[-1], zeros, zeros])
    assert (encoder.table_problem, found.dtype, encoder.lookup([]).shape) == (None, np.float32, (0, 128))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: None, "is missing"),
        (lambda data: b"", "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + bytes(4), "damaged"),
        (lambda data: struct.pack("<II", 2, 3) + bytes(24), "rows of 3 values"),
    ],
)
def test_a_bad_table_turns_lookup_off_and_leaves_forward(damage, cause, copied, checkpoint):
    table = copied.with_name("embed_tokens.bin")
    content = damage(table.read_bytes())
    table.unlink() if content is None else table.write_bytes(content)
    encoder = native.onnx.load(copied)
    assert cause in encoder.table_problem
    with pytest.raises(EngineError, match=cause):
        encoder.lookup([1])
    assert encoder.forward(IDS).shape == (7, 128)
    assert [problem.name for problem in verify_table(checkpoint(ARCH), table)] == [table.name]


def test_one_wrong_value_in_the_table_is_located(copied, checkpoint):
    table = copied.with_name("embed_tokens.bin")
    table.write_bytes(table.read_bytes()[:-4] + struct.pack("<f", 0.5))
    (problem,) = verify_table(checkpoint(ARCH), table)
    assert "row 297, column 127 is 0.5" in problem.message


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        ([], "no token ids"),
        ([-1], "vocabulary"),
        ([298], "ids up to 298"),
        ([0.5], "integers"),
        ([[1]], "flat"),
    ],
)
def test_bad_ids_are_refused(ids, cause, exported):
    with pytest.raises(EngineError, match=cause):
        native.onnx.load(exported).forward(ids)


def test_a_missing_or_damaged_model_is_refused(copied):
    copied.write_bytes(copied.read_bytes()[:100_000])
    with pytest.raises(EngineError, match="cannot load"):
        native.onnx.load(copied)
    with pytest.raises(EngineError, match="is not a file"):
        native.onnx.load(copied.with_name("absent.onnx"))


def foreign(path, body, output):
    text = f"""<ir_version: 8, opset_import: ["" : 18]>
        g (int32[1, N] tokens, int64[1, N] attention_mask) => ({output} y) <float[3, 2] table = {{0, 1, 2, 3, 4, 5}}>
        {{ rows = Gather(table, tokens) {body} }}"""
    onnx.save(onnx.parser.parse_model(text), path)
    return native.onnx.load(path)


def test_a_foreign_export_is_run_by_its_own_names(tmp_path):
    encoder = foreign(tmp_path / "m.onnx", "y = Neg(rows)", "float[1, N, 2]")
    assert encoder.taps == ("hidden_states",)
    np.testing.assert_array_equal(encoder.forward([2, 0]), [[-4, -5], [0, -1]])
    with pytest.raises(EngineError, match="no tap block_0_out"):
        encoder.run([0], ["block_0_out"])


def test_a_pooled_output_is_not_taken_for_hidden_states(tmp_path):
    body = "axes = Constant<value_ints = [1]>() y = ReduceMean<keepdims = 0>(rows, axes)"
    with pytest.raises(EngineError, match="unpooled"):
        foreign(tmp_path / "m.onnx", body, "float[1, 2]").forward([1])


@pytest.fixture
def gpu_runtime(monkeypatch):
    """A runtime that offers every provider and computes on the CPU. `faults` says how one fails."""
    real = onnxruntime.InferenceSession

    class Session:
        faults, started, preloaded = {}, [], []

        def __init__(self, model, settings, providers, enable_fallback=True):
            assert not enable_fallback
            assert self.preloaded or providers[0][0] == CPU
            self.started.append((settings, providers))
            self.names = [name for name, _ in providers if self.faults.get(name) != "dropped"]
            if self.faults.get(self.names[0]) == "start":
                raise RuntimeError("no device")
            self.inner = real(model, settings, [CPU])
            self.get_inputs, self.get_outputs = self.inner.get_inputs, self.inner.get_outputs

        def get_providers(self):
            return self.names

        def run(self, *arguments):
            if self.faults.get(self.names[0]) == "run":
                raise RuntimeError("engine build failed")
            return self.inner.run(*arguments)

    monkeypatch.setattr(
        onnxruntime, "preload_dlls", lambda: Session.preloaded.append(print("Failed to load"))
    )
    monkeypatch.setattr(onnxruntime, "InferenceSession", Session)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU, CUDA, TENSORRT])
    return Session


def test_tensorrt_comes_first_with_its_stated_options(gpu_runtime, exported):
    encoder = native.onnx.load(exported, device_id=3)
    ((settings, providers),) = gpu_runtime.started
    assert (encoder.provider, encoder.skipped) == (TENSORRT, {})
    assert [name for name, _ in providers] == [TENSORRT, CUDA, CPU]
    tensorrt, cuda = providers[0][1], providers[1][1]
    assert (tensorrt["device_id"], cuda["device_id"], tensorrt["trt_fp16_enable"]) == ("3", "3", "False")
    assert tensorrt["trt_max_workspace_size"] == str(2**31)
    assert tensorrt["trt_engine_cache_path"].startswith(f"{exported}.trt-")
    assert settings.intra_op_num_threads == 1
    assert settings.graph_optimization_level == onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL


def test_tensorrt_builds_one_engine_for_a_range_of_lengths_and_a_wider_one_past_it(
    gpu_runtime, exported, capsys
):
    encoder = native.onnx.load(exported)
    for length in (7, 2048, 2049, 19, 2050):
        assert len(encoder.forward([5] * length)) == length
    encoder.run(IDS, encoder.taps)
    options = [providers[0][1] for _, providers in gpu_runtime.started]
    assert [each["trt_profile_max_shapes"] for each in options] == [
        f"input_ids:1x{n}" for n in (2048, 4096, 4096)
    ]
    assert {each["trt_profile_min_shapes"] for each in options} == {"input_ids:1x1"}
    assert len({each["trt_engine_cache_path"] for each in options}) == 3
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("fault", "why"), [("start", "no device"), ("run", "build failed"), ("dropped", "could not load")]
)
def test_each_provider_that_fails_is_passed_over_with_its_reason(fault, why, gpu_runtime, exported):
    gpu_runtime.faults[TENSORRT] = fault
    encoder = native.onnx.load(exported)
    assert (encoder.provider, list(encoder.skipped)) == (CUDA, [TENSORRT])
    assert why in encoder.skipped[TENSORRT]
    gpu_runtime.faults[CUDA] = fault
    encoder = native.onnx.load(exported)
    assert (encoder.provider, list(encoder.skipped)) == (CPU, [TENSORRT, CUDA])
    with pytest.raises(EngineError, match=why):
        native.onnx.load(exported, provider="cuda")


def test_a_provider_that_the_build_lacks_is_skipped_or_refused(exported, monkeypatch):
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [CPU])
    assert "not in this build" in native.onnx.load(exported).skipped[CUDA]
    assert native.onnx.load(exported, provider="cpu").skipped == {}
    with pytest.raises(EngineError, match="not in this build"):
        native.onnx.load(exported, provider="tensorrt")
    with pytest.raises(EngineError, match="no provider 'tpu'"):
        native.onnx.load(exported, provider="tpu")
