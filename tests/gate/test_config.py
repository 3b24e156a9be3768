from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from parity.cli import main
from parity.errors import ParityError
from parity.gates.config import Accepted, Entry, select
from parity.settings.job import Job

CASE = '[[case]]\nname = "a"\narch = "whisper"\n'


@pytest.fixture
def loaded(tmp_path):
    def write_and_load(text, encoding="utf-8"):
        (tmp_path / "parity.toml").write_bytes(text.encode(encoding))
        return select(tmp_path / "parity.toml", {}).entries

    return write_and_load


def test_keys_are_the_flags_of_run(loaded):
    keys = 'gguf = "m.gguf"\naudio = "a.wav"\nthreads = 2\nflash = false\ndevice-id = 0\nsweep = false\n'
    (entry,) = loaded(CASE + keys + 'accept = { tap = "conv1_out", reason = "tanh GELU" }')
    assert entry.job.settings == {
        "arch": "whisper",
        "file": Path("m.gguf"),
        "audio": (Path("a.wav"),),
        "threads": 2,
        "flash": False,
    }
    assert entry.accept == Accepted("conv1_out", "tanh GELU")


def test_shared_keys_go_to_the_cases_that_they_apply_to_and_lists_make_cases(loaded, tmp_path):
    shared = "[defaults]\nmodel = 'seeded'\naudio = 'a.wav'\ntimeout = 9\ntype = ['f16', 'q8_0']\nkernels = 'stock'\n"
    text = "[[case]]\nname = 't'\narch = 'qwen3-embedding'\nmodel = 'mine'\nfile = 't.gguf'\ndump = 'd'\n"
    found = {
        each.name: each.job.settings
        for each in loaded(shared + CASE + "engine = ['native', 'transcribe-cpp']\n" + text)
    }
    assert list(found) == [
        "a-f16-native",
        "a-f16-transcribe-cpp",
        "a-q8_0-native",
        "a-q8_0-transcribe-cpp",
        "t",
    ]
    common = {"arch": "whisper", "model": "seeded", "audio": (Path("a.wav"),), "timeout": 9}
    assert found["a-f16-native"] == common | {"type": "f16", "engine": "native", "kernels": "stock"}
    assert found["a-q8_0-transcribe-cpp"] == common | {"type": "q8_0", "engine": "transcribe-cpp"}
    assert found["t"] == {
        "arch": "qwen3-embedding",
        "model": "mine",
        "file": Path("t.gguf"),
        "dump": Path("d"),
    }
    assert [each.name for each in select(tmp_path, {"case": "a"}).entries] == list(found)[:4]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(loaded, encoding):
    assert loaded(CASE.replace("\n", "\r\n"), encoding) == loaded(CASE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no cases"),
        ("case = []", "has no cases"),
        ("[[cases]]", "nearest valid key is 'case'"),
        ("[case]\nname = 'a'", r"\[\[case\]\]"),
        ("version = 2\n" + CASE, "Upgrade"),
        ("[[case]\n", "not valid TOML.*line 1"),
        ("[[case]]\narch = 'whisper'", "case 1 needs a name"),
        ("[[case]]\nname = 'a'", "is no arch"),
        (CASE + CASE.replace('"a"', '"A"'), "two cases are named 'A'"),
        (CASE + "audoi = []", "case 'a': unknown key 'audoi'; the nearest valid key is 'audio'"),
        (CASE + "threads = '2'", "threads is '2'.*\n.*whole number"),
        (CASE + "threads = true", "wrong type"),
        (CASE + "threads = 0", "from 1 to"),
        (CASE + "flash = 'no'", "true or false"),
        (CASE + "audio = [1]", "text in quotes, or a list"),
        (CASE + "audio = []", "empty list"),
        (CASE + "gguf = ''", "Fill it in"),
        (CASE + "type = 'q9'", "one of .*q8_0"),
        (CASE + "text = 'hello'", "case 'a': text does not apply"),
        (CASE + "type = []", "empty list"),
        (CASE + "type = ['f16', 'f16']", "two cases are named 'a-f16'"),
        (CASE + "type = ['q9']", "case 'a-q9': type is 'q9'"),
        ("[[defaults]]\n" + CASE, r"Write \[defaults\]"),
        ("[defaults]\naudoi = 'a'\n" + CASE, "nearest valid key is 'audio'"),
        ("[defaults]\ntext = 'a'\n" + CASE, "text, under .defaults., applies to no case"),
        (CASE + "sweep = true", "cannot be frozen"),
        (CASE + "accept = 'conv1_out'", "written reason"),
        (CASE + "accept = { tap = 'conv1_out', reason = ' ' }", "written reason"),
        (CASE + "accept = { tap = 'conv1_out', reasons = 'x' }", "nearest valid key is 'reason'"),
    ],
)
def test_a_wrong_file_is_refused_with_its_cause(loaded, text, message):
    with pytest.raises(ParityError, match=message):
        loaded(text)


@given(
    st.lists(
        st.text(min_size=1) | st.sampled_from(["..", "../a", "/a", "a/b", "a_b", "x" * 999]), unique=True
    )
)
def test_every_name_gets_its_own_file_inside_the_goldens_folder(names):
    paths = {Entry(Path("ci/parity.toml"), name, Job.of({"arch": "whisper"}), None).golden for name in names}
    assert len(paths) == len(names)
    assert all(path.parent == Path("ci/parity.goldens") and len(path.name) < 128 for path in paths)


def test_an_unknown_case_or_a_missing_file_exits_2(tmp_path, capsys):
    assert main(["gate", str(tmp_path)]) == 2
    assert "parity init" in capsys.readouterr().err
    (tmp_path / "parity.toml").write_text(CASE)
    assert main(["gate", str(tmp_path), "--case", "b"]) == 2
    assert "has no case 'b'" in capsys.readouterr().err


def test_init_writes_paths_relative_to_its_file_and_never_overwrites(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ci").mkdir()
    Path("tuned").mkdir()
    flags = ["--model", "tuned", "--gguf", "my.gguf", "--audio", 'say "你好".wav', "--no-flash"]
    assert main(["init", "ci/parity.toml", *flags]) == 0
    assert main(["init", "ci/parity.toml"]) == 2
    (entry,) = select(Path("ci/parity.toml"), {}).entries
    assert entry.name == "my"
    assert entry.job.settings == {
        "arch": "whisper",
        "model": "../tuned",
        "file": Path("../my.gguf"),
        "audio": (Path('../say "你好".wav'),),
        "flash": False,
    }
