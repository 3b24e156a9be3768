"""The manual's pages, and the blocks of code on them."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = sorted(str(each.relative_to(ROOT)) for each in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"(?:^<!-- (.*?) -->\n)?^```(\w*)\n((?s:.*?))^```\n", re.M)


@dataclass
class Block:
    language: str
    code: str
    exempt: bool
    output: str | None = None  # as the page shows it


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    found, end = [], 0
    for match in BLOCK.finditer(text := text_of(page)):
        comment, language, code = match.groups()
        if language == "text" and found and not text[end : match.start()].strip():
            found[-1].output = code
        else:
            found.append(Block(language, code.replace("\\\n", ""), (comment or "").startswith("not run: ")))
        end = match.end()
    return found


def our_words(line):
    """The arguments of `parity`, if the line is a command of ours."""
    if not re.match(r"(\S*bin/)?(parity|convert) ", line):
        return None
    program, *words = shlex.split(line, comments=True)
    return ["convert", *words] if program.endswith("convert") else words
