from pathlib import Path

import pytest

from parity.errors import ParityError
from parity.studies.transcripts.references import matched

CLIPS = {"a": Path("/data/set/a.wav"), "b": Path("/data/set/b c.v2.flac")}
A, B = '"Well, yes', "grüß dich"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.tsv", f"a.wav\t{A}\r\n\r\nb c.v2.flac\t{B}\r\n"),
        ("common-voice.tsv", f"client_id\tpath\tsentence\tvotes\n7\ta.mp3\t{A}\t1\n8\tb c.v2.mp3\t{B}\t2\n"),
        ("excel.csv", f'\ufeffFile Name,Text\nC:\\set\\a.wav,"""Well, yes"\nb c.v2.flac,{B}\n'),
        ("german-excel.csv", f'text;audio\n"""Well, yes";a.wav\n{B};b c.v2.flac\n'),
        ("lj.csv", f"a|1|{A}\nb c.v2|2|{B}\n"),
        ("utf16.txt", f"a\t{A}\nb c.v2\t{B}\n".encode("utf-16")),
        ("nemo.json", '{"audio_filepath": "/old/a.wav", "text": "\\"Well, yes"}\n' f'{{"key": "b c.v2", "target": "{B}"}}\n'),
        ("list.json", '[{"audio": {"path": "a.wav"}, "sentence": "\\"Well, yes"},\n' f'{{"id": "b c.v2", "text": "{B}"}}]'),
        ("object.json", f'{{"a.wav": "\\"Well, yes", "../set/b c.v2.flac": "{B}"}}'),
    ],
)  # fmt: skip
def test_references_are_read_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    assert matched(tmp_path / name, CLIPS) == {"a": A, "b": B}


@pytest.mark.parametrize("content", ["a well, yes\nz no\n", "a.wav well, yes\n", "a.wav,well, yes\n"])
def test_a_name_and_then_the_rest_of_the_line(tmp_path, content):
    (tmp_path / "text").write_text(content)
    assert matched(tmp_path / "text", CLIPS) == {"a": "well, yes"}


def test_namesakes_are_told_apart_by_their_folders(tmp_path):
    (tmp_path / "r.tsv").write_text("x/1.wav\tone\ny/1.wav\tother\n")
    clips = {name: Path(f"/data/{name}/1.wav") for name in "xyz"}
    assert matched(tmp_path / "r.tsv", clips) == {"x": "one", "y": "other"}


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "no references"),
        ("z.wav\thello\n", "none of the clips"),
        ("a.wav\thello\na.wav\tbye\n", "different texts"),
        ("a.wav\thello\nb.wav\n", "line 2"),
        ("a.wav\t1.5\thello\n", "3 columns"),
        ('{"path": "a.wav", "text": "x"}\n{"path": ', "line 2"),
        ('{"path": "a.wav", "text": null}\n', "'text'"),
    ],
)
def test_what_cannot_be_read_or_matched_is_refused(tmp_path, content, words):
    (tmp_path / "r").write_text(content)
    with pytest.raises(ParityError, match=words):
        matched(tmp_path / "r", CLIPS)
