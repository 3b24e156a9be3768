import shutil
from types import SimpleNamespace

import pytest
import safetensors.numpy
import soundfile
from gates import CASE, ENGINE, Project
from port import Port

from parity.cli import main
from parity.gates import freeze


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


@pytest.fixture
def engine(monkeypatch):
    """The NumPy port as the command `PORT`, run in this process to spare its start. Set how it goes wrong."""
    state = SimpleNamespace(mistakes=[], how={}, only=None, when=lambda samples: True)

    def run(words, timeout, cwd):
        samples = soundfile.read(words[2], dtype="float32")[0]
        taps = Port(words[1]).taps(
            samples, *state.mistakes[: None if state.when(samples) else 1], **state.how
        )
        safetensors.numpy.save_file({name: taps[name] for name in state.only or taps}, words[3])

    monkeypatch.setattr("parity.engines.command.run_program", run)
    return state


@pytest.fixture
def computed(monkeypatch):
    """The length of each input whose truth `freeze` computes."""
    lengths, real = [], freeze.frozen_window

    def noting(passes, precisions):
        lengths.append(len(passes.request.source))
        return real(passes, precisions)

    monkeypatch.setattr(freeze, "frozen_window", noting)
    return lengths
