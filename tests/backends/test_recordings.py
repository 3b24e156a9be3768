"""A recording is judged as its program is, on any machine."""

import json
import os
import resource
import zlib

import pytest
from backends.small_model import FAULTS, TYPES
from command_line import parity, reported
from hypothesis import example, given, settings
from hypothesis import strategies as st

from parity import ParityError, kernels

# A recording has 16 rows of each node, and cannot be run again with other stops.
SAMPLED = [
    each for each in FAULTS if each[2] == "wrong" and each[0] not in ("one-wrong-row", "nan-when-large")
]


def recorded(command, path, *flags):
    outcome = parity("record", "--capture", command, "-o", path, *flags)
    assert outcome.status == 0, outcome.err
    assert "parts of the program's input" in outcome.out
    return path


@pytest.fixture(scope="module")
def honest(model):
    return recorded(model.command("q4_0"), model.folder / "honest.recording")


@pytest.mark.parametrize("type", TYPES)
@pytest.mark.parametrize("way", [(), (5, "scheduler")])
def test_it_holds_every_node_and_refers_to_the_weights(model, tmp_path, type, way):
    path = recorded(model.command(type, *way), tmp_path / "r")
    assert parity("kernels", path).refused(path, f"{type}.bin", "--file")
    live = kernels(capture=model.command(type, *way)).to_dict()
    report = reported("kernels", path, "--file", model.weights(type)).report
    assert report["verdict"] == "pass"
    assert [report[key] for key in ("nodes", "graphs", "devices")] == [
        live["nodes"],
        {**live["graphs"], "run": 4 if way else 1},
        live["devices"],
    ]
    assert model.weights(type).read_bytes()[-4096:] not in path.read_bytes()


@pytest.mark.thinned(every=4)
@pytest.mark.parametrize(("fault", "node", "kind"), SAMPLED)
def test_a_fault_is_given_its_node(model, tmp_path, fault, node, kind):
    path = recorded(model.faulty(fault, node, "q4_0"), tmp_path / "r")
    assert (
        kernels(recording=path, file=model.weights("q4_0")).found.kernels.findings[0].node.tensor.name == node
    )


def test_nan_outside_the_sample_is_no_pass(model):
    outcome = parity("kernels", recorded(model.faulty("nan-when-large", "gelu"), model.folder / "nan"))
    assert outcome.status == 2 and "the first NaN that was kept is in" in outcome.out


def test_two_heads_of_large_keys_are_kept_and_judged(model, tmp_path):
    path = recorded(model.command("wide"), tmp_path / "r")
    assert kernels(recording=path)
    assert path.stat().st_size < 6e6  # the inputs are 4.3 MB, and all keys and values as much again
    path = recorded(model.faulty("scale-dropped", "flash", "wide"), path)
    assert [each["op"] for each in kernels(recording=path).to_dict()["findings"]] == ["FLASH_ATTN_EXT"]


def test_the_second_pass_shows_a_wrong_fusion(model):
    path = recorded(model.faulty("lost-tail", "gained"), model.folder / "fused.recording")
    assert [each["kind"] for each in kernels(recording=path).to_dict()["findings"]] == ["fused"]


def test_one_pass_alone_is_inconclusive(honest):
    data = honest.read_bytes()
    (path := honest.with_name("half")).write_bytes(data[: data.index(b'["pass",2')])
    outcome = parity("kernels", path)
    assert outcome.status == 2 and "GGML_PARITY_RECORD_PASS=2" in outcome.out.splitlines()[-1]


@pytest.mark.parametrize(
    ("fault", "node"), [("lost-tail", "bias"), ("view-offset-ignored", "store"), ("rope-pairs", "rope")]
)
@pytest.mark.parametrize("from_a_recording", [False, True])
def test_a_bad_node_fails_alone_with_no_model_file(model, tmp_path, fault, node, from_a_recording):
    command, alone = model.faulty(fault, node), tmp_path / "node"
    subject = [recorded(command, model.folder / "bad")] if from_a_recording else ["--capture", command]
    outcome = parity("kernels", *subject, "--bad-node", alone)
    assert outcome.status == 1 and "parts of the program's input" in outcome.err
    found = kernels(recording=alone).found.kernels
    assert (found.count, found.findings[0].node.tensor.name) == (1, node)
    assert alone.stat().st_size < 200_000


def test_its_graphs_run_again_on_our_own_ggml(model, tmp_path):
    path = recorded(model.faulty("lost-tail", "qkv"), model.folder / "again.recording")
    assert not kernels(recording=path, bad_node=tmp_path / "node")
    again = kernels(recording=path, device="cpu").to_dict()
    assert (again["verdict"], again["devices"]) == ("pass", {"CPU": 30})
    assert kernels(recording=tmp_path / "node", device="cpu").to_dict()["devices"] == {"CPU": 1}
    assert parity("kernels", path, "--device", "abacus").refused("abacus", "CPU")


def test_a_custom_node_is_never_built(honest):
    path = edited(
        honest, lambda line: ["node", "CUSTOM", *line[2:]] if line[:2] == ["node", "NORM"] else line
    )
    assert parity("kernels", path, "--device", "cpu").refused(path, "CUSTOM")
    assert parity("kernels", path).out.splitlines()[-1].startswith("INCONCLUSIVE: 1 node cannot be computed")


def test_a_gap_in_it_is_no_pass(honest):
    data = honest.read_bytes()
    tensors = [json.loads(each) for each in data[: data.index(b'["bytes"')].splitlines()[4:]]
    (number,) = (n for n, each in enumerate(tensors) if each[3] == "mask")
    path = edited(honest, lambda line: None if line[:2] == ["holds", number] else line)
    with pytest.raises(ParityError, match="2 nodes cannot be computed"):
        kernels(recording=path)


def test_what_cannot_be_recorded_leaves_no_file(model, tmp_path):
    assert parity("record", "--capture", "true", "-o", tmp_path / "r").refused(
        "no ggml graph", "ggml_parity_record.h"
    )
    assert parity("record", "--capture", "false", "-o", tmp_path / "r").status == 1
    assert parity("record", "-o", tmp_path / "r").refused("--capture")
    assert parity("record", "--capture", model.command(), "-o", model.weights("f16")).refused("model file")
    assert not list(tmp_path.iterdir())


def test_each_way_that_a_file_is_wrong_has_its_message(honest, model, tmp_path):
    data, path = honest.read_bytes(), honest.with_name("wrong")
    at = data.index(b"\n", data.index(b'["bytes"')) + 2
    for content, said in [
        (b"", "is no recording"),
        (data.replace(b'recording",1', b'recording",2'), "version 2"),
        (data[: len(data) // 2], "is damaged"),
        (data.replace(b'"qkv"', b'"qkw"'), "wrong checksum"),
        (data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], "wrong checksum"),
    ]:
        path.write_bytes(content)
        assert parity("kernels", path).refused(path, said)
    (other := tmp_path / "other.bin").write_bytes(bytes(model.weights("q4_0").stat().st_size))
    assert parity("kernels", honest, "--file", other).refused(other, "is not the file")


def edited(source, change):
    """A copy whose checksums are right again. `change` gives each line anew, or None to drop it."""
    out, moved, crc = bytearray(), {}, 0
    with source.open("rb") as file:
        while text := file.readline():
            line = json.loads(text)
            data = file.read(line[1]) if line[0] == "bytes" else b""
            line[5:6] = [moved[line[5]]] if line[0] == "holds" and line[4] < 0 else line[5:6]
            if line := [*line[:2], crc] if line[0] == "end" else line if data else change(line):
                out += (text := json.dumps(line, separators=(",", ":")).encode() + b"\n")
                crc = 0 if line[0] == "end" else zlib.crc32(text, crc)
                moved[file.tell() - len(data)] = len(out) if data else moved.get(file.tell())
                out += data
    (path := source.with_name("edited")).write_bytes(out)
    return path


@pytest.fixture(scope="module")
def little_memory():
    """So that a field which asks for gigabytes is refused, and is not only slow."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    with open("/proc/self/statm") as file:  # noqa: PTH123
        used = int(file.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (2 << 30), before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


ODD = st.sampled_from(
    [
        -2,
        -1,
        0,
        1,
        2,
        3,
        7,
        64,
        4096,
        2**31 - 1,
        2**40,
        2**63,
        1.5,
        None,
        [],
        "",
        "ROPE",
        "q8_0",
        "i32",
        "../x",
    ]
)


@settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES", 25)))
@given(
    st.sampled_from(["node", "node", "leaf", "holds", "ran", "model", "graph"]),
    st.integers(0, 42),
    st.integers(0, 42),
    ODD,
)
@example("graph", 0, 1, 2**31 - 1)
def test_no_field_makes_the_reader_crash(honest, little_memory, kind, which, place, value):
    lines = []

    def change(line):
        lines.extend([line] * (line[0] == kind))
        chosen = line[0] == kind and len(lines) - 1 == which * (kind not in ("model", "graph"))
        return [value if chosen and n == place % len(line) else each for n, each in enumerate(line)]

    outcome = parity("kernels", edited(honest, change))
    assert "Traceback" not in outcome.err and "memory" not in outcome.err, outcome.err
    assert outcome.out or outcome.refused("edited")
