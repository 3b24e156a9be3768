import json
from pathlib import Path

import numpy as np
import pytest

from parity.errors import ParityError
from parity.inputs.clip import Clip
from parity.transcripts import references

CLIPS = {"a": Path("/data/set/a.wav"), "b": Path("/data/set/b c.v2.flac")}
A, B, QUOTED = '"Well, yes', "grüß dich", '"""Well, yes"'


def matched(path, clips=CLIPS):
    return {name: line.text for name, (line,) in references.matched(path, clips).items()}


TABLES = {
    "plain.tsv": f"a.wav\t{A}\n\nb c.v2.flac\t{B}\n",
    "common-voice.tsv": f"client_id\tpath\tsentence\tvotes\n7\ta.mp3\t{A}\t1\n8\tb c.v2.mp3\t{B}\t2\n",
    "excel.csv": f"File Name,Text\nC:\\set\\a.wav,{QUOTED}\nb c.v2.flac,{B}\n",
    "german-excel.csv": f"text;audio\n{QUOTED};a.wav\n{B};b c.v2.flac\n",
    "sep.csv": f"sep=;\nAudio File;Transcript;Speaker\na.wav;{QUOTED};anna\nb c.v2.flac;{B};bo\n",
    "titled.csv": f"Test set, May,,\n# by hand,,\n,,\npath,text,\na.wav,{QUOTED},\n# a note\nb c.v2.flac,{B},\n",
    "other-names.csv": f"Datei,Satz\na.wav,{QUOTED}\nb c.v2.flac,{B}\n",
    "pandas.csv": f",wav,duration,text\n0,a.wav,3000,{QUOTED}\n1,b c.v2.flac,1,{B}\n",
    "coqui.csv": f"audio_file|text|speaker_name\nwavs/a.wav|{A}|anna\nwavs/b c.v2.wav|{B}|bo\n",
    "lj.csv": f"a|{A}.|{A}\nb c.v2|{B}!|{B}\n",
    "fleurs.tsv": f"1\ta.wav\t{A}\twell yes\tw e l l |\t96000\tMALE\n2\tb c.v2.wav\t{B}\tx\tx |\t1\tOTHER\n",
    "nemo.json": json.dumps({"audio_filepath": "/old/a.wav", "text": A}) + f'\n{{"key": "b c.v2", "target": "{B}"}}\n',
    "list.json": json.dumps([{"audio": {"path": "a.wav"}, "sentence": A}, {"id": "b c.v2", "text": B}], indent=1),
    "object.json": json.dumps({"a.wav": A, "../set/b c.v2.flac": B}),
}  # fmt: skip


@pytest.mark.parametrize("name", TABLES)
def test_references_are_read_as_people_save_them(tmp_path, name):
    for encoding, line_end in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")):
        (tmp_path / name).write_bytes(TABLES[name].replace("\n", line_end).encode(encoding))
        assert matched(tmp_path / name) == {"a": A, "b": B}


@pytest.mark.parametrize("content", ["a well, yes\nz no\n", "a.wav  well, yes\n", 'a.wav, "well, yes"\n'])
def test_a_name_and_then_the_rest_of_the_line(tmp_path, content):
    (tmp_path / "text").write_text(content)
    assert matched(tmp_path / "text") == {"a": "well, yes"}


def test_a_text_beside_each_clip(tmp_path):
    clips = {name: tmp_path / name / "audio.wav" for name in "xyz"}
    for name, file in (("x", "audio.txt"), ("y", "audio.wav.txt"), ("z", "README.txt")):
        (tmp_path / name).mkdir()
        (tmp_path / name / file).write_text(f"{name} says,\r\nhello\r\n")
    assert matched(tmp_path, clips) == {"x": "x says, hello", "y": "y says, hello"}
    assert matched(tmp_path / "x" / "audio.txt", {"x": clips["x"]}) == {"x": "x says, hello"}


@pytest.mark.parametrize("given", ["", "text", "wav.scp"])
def test_kaldis_folder(tmp_path, given):
    (tmp_path / "wav.scp").write_text("u1 /old/a.wav\nu2 /old/b c.v2.flac\nu3 sox z.sph -t wav - |\n")
    (tmp_path / "text").write_text(f"u1 {A}\nu2 {B}\nu3 no\n")
    assert matched(tmp_path / given) == {"a": A, "b": B}


def test_a_manifests_times_cut_the_clip(tmp_path):
    clip, path = Clip("a", np.arange(160000, dtype=np.float32), file=CLIPS["a"]), tmp_path / "m.jsonl"

    def parts(*spans):
        path.write_text(
            "\n".join(json.dumps({"audio_filepath": "a.wav", "text": str(each)} | each) for each in spans)
        )
        found = references.parts_of(clip, references.matched(path, CLIPS)["a"], path, 1)
        return [(part.source[0] / 16000, len(part.source) / 16000) for part, _ in found]

    assert parts({"duration": 10.04}) == parts({"offset": 500, "duration": 10}) == [(0, 10)]
    assert parts({"duration": 4}) == [(0, 4)]
    assert parts({"offset": 7}, {"offset": 1, "duration": 2}) == [(1, 2), (7, 3)]
    with pytest.raises(ParityError, match="parts of a"):
        references.of_whole_clips(path, [clip])
    with pytest.raises(ParityError, match="in seconds"):
        parts({"offset": 1000, "duration": 2000})


def test_namesakes_are_told_apart_by_their_folders(tmp_path):
    (tmp_path / "r.tsv").write_text("x/1.wav\tone\ny/1.wav\tother\n")
    clips = {name: Path(f"/data/{name}/1.wav") for name in "xyz"}
    assert matched(tmp_path / "r.tsv", clips) == {"x": "one", "y": "other"}
    (tmp_path / "r.tsv").write_text("1.wav\tone\n")
    with pytest.raises(ParityError, match="could be x or y"):
        matched(tmp_path / "r.tsv", clips)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "no references"),
        ("z.wav\thello\n", "none of the clips"),
        ("a.wav\thello\na.wav\tbye\n", "different texts"),
        ("a.wav\thello\nb.wav\n", "line 2"),
        ("a.wav\t1.5\thello\n", "3 columns"),
        ("a.wav|hello there|anna\n", "which is the text"),
        ("Datei;Satz;Sprecher\na.wav;hello;anna\n", "which is the text"),
        ("file,speaker\na.wav,anna\n", "'speaker' holds no texts"),
        ("a.wav,well, yes\n", "in quotes"),
        ("path,text\na.wav,well, yes\n", "in quotes"),
        ('path,text\na.wav,"well\nb c.v2.flac,yes\n', "not closed"),
        ("path,text,transcript\na.wav,one,other\n", "Rename one"),
        ('{"path": "a.wav", "text": "x"}\n{"path": ', "line 2"),
        ('{"path": "a.wav", "text": null}\n', "'text'"),
        ('{"path": "a.wav", "text": "x", "offset": "soon"}\n', "number of seconds"),
    ],
)
def test_what_cannot_be_read_or_matched_is_refused(tmp_path, content, words):
    (tmp_path / "r").write_text(content)
    with pytest.raises(ParityError, match=words):
        matched(tmp_path / "r")
