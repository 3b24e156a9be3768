"""docs/port-a-new-model.md, followed word for word."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from command_line import parity


@pytest.mark.skipif(sys.platform != "linux", reason="a program is captured")
def test_the_page_leads_from_a_module_to_a_gate(pytestconfig, tmp_path, monkeypatch):
    page = (pytestconfig.rootpath / "docs/port-a-new-model.md").read_text()
    shutil.copytree(pytestconfig.rootpath / "examples/port", tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    listing, build, judging, gating = re.findall(r"```sh\n(.*?)```", page, re.S)
    subprocess.run(["sh", "-ec", build], check=True)
    for line in (listing + judging + gating).splitlines():
        done = parity(*shlex.split(line)[1:])
        assert done.status == 0, done.out + done.err

    source = Path("port.cpp").read_text()
    place = f"port.cpp:{source[: source.index('1e-5f')].count(chr(10)) + 1}"
    Path("port.cpp").write_text(source.replace("1e-5f", "1e-6f"))
    subprocess.run(["sh", "-ec", build], check=True)
    gate, run = parity("gate"), parity(*shlex.split(judging)[1:])
    assert gate.status == 1 and place in gate.out
    assert run.status == 1 and "epsilon is 1e-6" in run.out and place in run.out
