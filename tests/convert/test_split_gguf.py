"""Valid GGUF files that `convert` does not write: split, nested and big-endian ones, from the gguf package."""

import gguf
import numpy as np
import pytest

import convert
import native
from convert.formats import registry
from convert.formats.gguf_reader import GgufFile
from convert.verify import verify
from parity.subjects.file import ModelFile

ARCH, TOKENS = "qwen3-embedding", np.arange(5)
READERS = pytest.mark.parametrize(
    ("read", "error"), [(GgufFile, convert.ConvertError), (native.load, native.EngineError)]
)


def rewrite(source, target, nested=None, **options):
    file = GgufFile(source)
    writer = gguf.GGUFWriter(target, file.metadata.pop("general.architecture"), **options)
    if nested:
        writer.add_array("general.nested", nested)
    for key, value in file.metadata.items():
        kind = gguf.GGUFValueType[file.value_types[key].removesuffix("[]").upper()]
        writer.add_key_value(key, value, *([gguf.GGUFValueType.ARRAY] * isinstance(value, list)), kind)
    for name in file.tensors:
        writer.add_tensor(name, file.values(name))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return sorted(target.parent.glob("*.gguf"))


@pytest.mark.parametrize(
    "options",
    [
        {"split_max_tensors": 20},
        {"split_max_tensors": 30, "small_first_shard": True},
        {"nested": [[1, 2], [3]]},
    ],
    ids=str,
)
def test_it_is_the_same_model_to_both_readers(options, checkpoint, gguf_of, tmp_path):
    first, *others = rewrite(gguf_of(ARCH), tmp_path / "m.gguf", **options)
    assert (len(others), GgufFile(first).metadata.get("general.nested")) == (
        0 if "nested" in options else 2,
        options.get("nested"),
    )
    found = verify(ARCH, checkpoint(ARCH), first)
    assert (found.checked, found.problems, found.trusted) == (46, [], [])
    actual, expected = (native.load(path, threads=1).run(tokens=TOKENS) for path in (first, gguf_of(ARCH)))
    np.testing.assert_array_equal(actual["hidden_states"], expected["hidden_states"])


def test_a_change_in_a_later_part_changes_the_files_digest(gguf_of, tmp_path):
    first, _, last = rewrite(gguf_of(ARCH), tmp_path / "m.gguf", split_max_tensors=20)
    before = ModelFile(registry.of_file(ARCH, first), first).digest
    last.write_bytes(last.read_bytes()[:-4] + b"abcd")
    assert ModelFile(registry.of_file(ARCH, first), first).digest != before


@READERS
def test_a_missing_part_and_a_later_one_are_named(read, error, gguf_of, tmp_path):
    first, second, last = rewrite(gguf_of(ARCH), tmp_path / "m.gguf", split_max_tensors=20)
    with pytest.raises(error, match=r"one of 3 parts\. Pass \w+-00001-of-00003\.gguf"):
        read(second)
    last.unlink()
    with pytest.raises(error, match=f"{last.name} is missing"):
        read(first)


@READERS
def test_a_big_endian_file_is_not_called_damaged(read, error, gguf_of, tmp_path):
    (path,) = rewrite(gguf_of(ARCH), tmp_path / "m.gguf", endianess=gguf.GGUFEndian.BIG)
    with pytest.raises(error, match="is a GGUF for big-endian machines"):
        read(path)
