"""Questions to a page in a real browser."""

import json
import os
import re
import shutil
import subprocess
from html import unescape

import pytest

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --allow-file-access-from-files --enable-logging=stderr --dump-dom"""
# The report runs untouched in a frame, under its own content policy, and the page around it asks the questions.
AROUND = """<iframe src="report.html" width="%d" height="800"></iframe><pre id="answer"></pre><script>
onload = () => {
  const page = frames[0].document, all = (query) => [...page.querySelectorAll(query)];
  const texts = (query) => all(query).map((node) => node.textContent);
  answer.textContent = JSON.stringify((() => { %s })());
};</script>"""


def asked_of(page, script, folder, width=1100, flags=()):
    if not CHROMIUM:
        pytest.skip("chromium is not on PATH")
    (folder / "report.html").write_text(page, encoding="utf-8")
    (folder / "around.html").write_text(AROUND % (width, script))
    command = [CHROMIUM, *FLAGS.split(), *flags, f"--user-data-dir={folder / 'profile'}"]
    command += ["--no-sandbox"] * (os.geteuid() == 0)
    done = subprocess.run(
        [*command, (folder / "around.html").as_uri()], capture_output=True, text=True, timeout=120
    )
    assert "CONSOLE" not in done.stderr  # a script's error, or anything that the policy refused
    return json.loads(unescape(re.search(r'<pre id="answer">(.*?)</pre>', done.stdout, re.S)[1]))
