"""docs/port-a-new-model.md, followed word for word."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from command_line import parity


def test_the_page_leads_from_a_module_to_a_gate(pytestconfig, tmp_path, monkeypatch):
    page = (pytestconfig.rootpath / "docs/port-a-new-model.md").read_text()
    model, port = re.findall(r"```python\n(.*?)```", page, re.S)
    assert len([line for line in (model + port).splitlines() if line]) < 20
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    Path("model.py").write_text(model)
    Path("port.py").write_text(port)
    commands = [
        shlex.split(line) for line in "".join(re.findall(r"```sh\n(.*?)```", page, re.S)).splitlines()
    ]
    for program, *arguments in commands:
        if program == "parity":
            done = parity(*arguments)
            assert done.status == 0, done.out + done.err
        else:
            subprocess.run([program, *arguments], check=True)

    Path("port.py").write_text(port.replace("1e-5", "1e-6"))
    gate, run = parity("gate"), parity(*next(each for each in commands if each[1] == "run")[1:])
    assert gate.status == 1 and "first bad tap: layers.0" in gate.out
    assert run.status == 1 and "epsilon is 1e-6, not 1e-5" in run.out
