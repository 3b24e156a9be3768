import json

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import dumps
from dumps import Dump, DumpError
from dumps.architectures import ARCHITECTURES, recognise
from dumps.taps import conform, rename

VALUES = {"b": np.arange(6, dtype=np.float32).reshape(2, 3), "a": np.ones((1, 4), np.float32)}


def write_transcribe(folder, tensors):
    for name, value in tensors.items():
        value.tofile(folder / f"{name}.f32")
        (folder / f"{name}.json").write_text(json.dumps({"shape": value.shape}))
    (folder / "transcript.json").write_text("{}")


def write_npy(folder, tensors):
    for name, value in tensors.items():
        np.save(folder / f"{name}.npy", value)


def write_npz(path, tensors):
    with path.open("wb") as file:
        np.savez_compressed(file, **tensors)


FILES = {
    "ours": lambda path, tensors: path.write_bytes(Dump(tensors).to_bytes()),
    "safetensors": lambda path, tensors: safetensors.numpy.save_file(tensors, path),
    "npz": write_npz,
}
FOLDERS = {"npy": write_npy, "transcribe": write_transcribe}


@given(
    st.dictionaries(st.text("abc._0", min_size=1), arrays(np.float32, array_shapes(max_dims=3)), min_size=1)
)
def test_a_dump_keeps_its_values_order_and_manifest(tmp_path_factory, tensors):
    path = tmp_path_factory.getbasetemp() / "round-trip"
    path.write_bytes(Dump(tensors, {"arch": "whisper"}).to_bytes())
    loaded = dumps.load(path)
    assert loaded.manifest == {"arch": "whisper", "version": 3, "order": list(tensors)}
    assert list(loaded.tensors) == list(tensors)
    assert all(np.array_equal(loaded.tensors[k], v, equal_nan=True) for k, v in tensors.items())


@pytest.mark.parametrize("kind", [*FILES, *FOLDERS])
def test_every_form_is_read_whatever_its_name(tmp_path, kind):
    path = tmp_path / "dump.bin"
    if kind in FOLDERS:
        path.mkdir()
    (FILES | FOLDERS)[kind](path, VALUES)
    assert {k: v.tolist() for k, v in dumps.load(path).tensors.items()} == {
        k: v.tolist() for k, v in VALUES.items()
    }


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_other_float_types_are_read(tmp_path, dtype):
    safetensors.numpy.save_file({"b": VALUES["b"].astype(dtype)}, tmp_path / "d")
    assert dumps.load(tmp_path / "d").tensors["b"].tolist() == VALUES["b"].tolist()


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        ('{"version": 4}', "Upgrade"),
        ("{", "damaged"),
        ('{"version": 1, "order": 3}', "damaged"),
        ("[]", "damaged"),
    ],
)
def test_a_newer_or_damaged_manifest_is_refused(tmp_path, manifest, message):
    safetensors.numpy.save_file(VALUES, tmp_path / "d", {"ggml_parity": manifest})
    with pytest.raises(DumpError, match=message):
        dumps.load(tmp_path / "d")


def test_pickled_arrays_are_never_loaded(tmp_path):
    write_npy(tmp_path, {"a": np.array([{}], object)})
    with pytest.raises(DumpError, match=r"a\.npy"):
        dumps.load(tmp_path)


def test_raw_floats_must_fill_their_shape(tmp_path):
    write_transcribe(tmp_path, VALUES)
    (tmp_path / "b.f32").write_bytes(b"\0" * 20)
    with pytest.raises(DumpError, match=r"b\.f32 holds 20 bytes"):
        dumps.load(tmp_path)


@pytest.mark.parametrize("kind", [*FILES, *FOLDERS])
def test_mutated_files_load_or_are_refused(tmp_path, kind):
    path = tmp_path if kind in FOLDERS else tmp_path / "dump"
    (FILES | FOLDERS)[kind](path, VALUES)
    random, refusals = np.random.default_rng(0), 0
    for file in sorted(tmp_path.iterdir()):
        whole = file.read_bytes()
        for _ in range(150):
            data = bytearray(whole[: random.integers(len(whole)) + 1] if random.random() < 0.2 else whole)
            data[random.integers(len(data))] = random.integers(256)
            file.write_bytes(data)
            try:
                dumps.load(path)
            except DumpError:
                refusals += 1
        file.write_bytes(whole)
    assert refusals > 20


def test_aliases_name_the_first_middle_and_last_block():
    table = ARCHITECTURES["funasr-nano"].taps
    names = (
        [f"encoders_{n}_out" for n in range(49)]
        + [f"tp_encoders_{n}_out" for n in range(20)]
        + ["tp_norm_out"]
    )
    assert table.aliases(names) == {
        **{
            f"encoders_{place}": f"encoders_{n}_out" for place, n in [("first", 0), ("mid", 24), ("last", 48)]
        },
        **{
            f"tp_encoders_{place}": f"tp_encoders_{n}_out"
            for place, n in [("first", 0), ("mid", 10), ("last", 19)]
        },
        "adaptor.enc_in": "tp_norm_out",
    }


def test_taps_are_ordered_by_execution_and_not_by_spelling():
    order = ["mel_in", "embed_out", "block_2_out", "block_10_out", "block_last_out", "final_out"]
    assert ARCHITECTURES["whisper"].taps.ordered([*sorted(order), "other"]) == order


def test_an_architecture_is_recognised_only_when_its_names_tell():
    value = np.zeros((2, 2))
    assert recognise([("enc.block.0.out", value), ("enc.final", value)]).name == "whisper"
    assert recognise([("block_0_out", value)]) is None


def test_map_rules_carry_block_numbers():
    assert rename(["l12", "x"], ["l{n}=block_{n}_out"]) == {"l12": "block_12_out", "x": "x"}
    with pytest.raises(DumpError, match="matches no tensor"):
        rename(["x"], ["y=final_out"])


@pytest.mark.parametrize(
    ("given_shape", "shape", "result", "transposed"),
    [
        ((1, 5, 3), (5, 3), (5, 3), False),
        ((3,), (1, 3), (1, 3), False),
        ((1, 3, 5), (5, 3), (5, 3), True),
        ((4, 4), (4, 4), (4, 4), False),
        ((2, 5, 3), (5, 3), (2, 5, 3), False),
        ((15,), (5, 3), (15,), False),
        ((1, 3), (5, 3), (1, 3), False),
        ((6, 3), (5, 3), (6, 3), False),
    ],
)
def test_shapes_are_never_cropped_broadcast_or_guessed(given_shape, shape, result, transposed):
    value, flipped = conform(np.zeros(given_shape), shape)
    assert (value.shape, flipped) == (result, transposed)
