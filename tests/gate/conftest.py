import shutil

import pytest
import soundfile
from gates import CASE, ENGINE, Project

from parity.cli import main


@pytest.fixture(scope="session")
def frozen(tmp_path_factory, gguf_of, speech):
    folder = tmp_path_factory.mktemp("frozen")
    shutil.copy(gguf_of("qwen3-asr"), folder / "model.gguf")
    soundfile.write(folder / "a.wav", speech[:40_000], 16_000)
    (folder / "engine.py").write_text(ENGINE)
    Project(folder, None).write(CASE)
    assert main(["freeze", str(folder)]) == 0
    return folder


@pytest.fixture
def project(frozen, tmp_path, capsys):
    return Project(shutil.copytree(frozen, tmp_path / "moved"), capsys)
