"""A new engine is this file, and a line in parity/engines/registry.py."""

import pytest
from command_line import parity, seeded

import native
import parity as api
from dumps import Dump
from parity.engines.base import Engine, EngineInfo
from parity.engines.registry import ENGINES
from parity.flags import Flag


class Amplified(Engine):
    """Our engine in this process, with a flag of its own."""

    name, formats = "amplified", ("llama-cpp",)
    flags = (Flag("gain", "scale the output", float, 1.0),)

    def open(self):
        self._encoder = native.load(self.task.path, threads=1)
        return EngineInfo(self.name)

    def run(self, sources, *, tapped=True):
        (ids,) = sources
        taps = self._encoder.run(tokens=ids, taps=self._encoder.taps)
        return [Dump(taps | {"hidden_states": taps["hidden_states"] * self.settings["gain"]})]


@pytest.fixture(autouse=True)
def registered():
    ENGINES.append(Amplified)
    yield
    ENGINES.remove(Amplified)


def test_it_is_judged_by_name_with_its_own_flag():
    flags = ("qwen3-embedding", "--signal", "tokens:9", "--engine", "amplified")
    assert seeded(*flags).status == 0
    outcome = seeded(*flags, "--gain", 1.01)
    assert outcome.failing == ["hidden_states"] and "--gain 1.01" in outcome.report["command"]
    assert "--gain" in parity("run", "--help").out


def test_its_flag_and_its_format_are_checked():
    assert seeded("qwen3-embedding", "--gain", 2).refused("--gain does not apply")
    assert seeded("qwen3-embedding", "--engine", "amplified", "--threads", 2).refused("--threads")
    assert seeded("whisper", "--engine", "amplified").refused("does not run whisper")
    with pytest.raises(api.ParityError, match="gain is 'loud'"):
        api.run(arch="qwen3-embedding", engine="amplified", gain="loud")


def test_it_is_gated(tmp_path):
    case = '[[case]]\nname = "a"\narch = "qwen3-embedding"\nmodel = "seeded"\nengine = "amplified"\n'
    (tmp_path / "parity.toml").write_text(case)
    assert parity("freeze", tmp_path).status == 0 and api.gate(tmp_path).passed
    (tmp_path / "parity.toml").write_text(case + "gain = 1.01")
    assert api.gate(tmp_path).first_bad == "hidden_states"
