"""What the manual and the source point to is there."""

import os
import re
import runpy
from pathlib import Path

import pytest
from manual_pages import BLOCK, PAGES, ROOT, blocks, our_words, text_of

from parity.cli import parser_of

FOLDERS = ("convert", "dumps", "native", "parity", "scripts", "tests", "examples", "docs", ".ci")
SOURCES = ("", ".py", ".c", ".cpp", ".h", ".yml", ".toml", ".txt")


def links(page):
    """Each as a page and an anchor."""
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", BLOCK.sub("", text_of(page))):
        name, _, anchor = link.partition("#")
        yield os.path.normpath(Path(page).parent / name) if name else page, anchor


def exists(page, anchor):
    if not (anchor and (ROOT / page).is_file()):
        return (ROOT / page).exists()
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", text_of(page)), re.M)
    return anchor in {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES)
def test_each_link_and_path_on_a_page_exists(page):
    paths = re.findall(rf"(?<![\w/.])(?:{'|'.join(FOLDERS[:-1])})/[\w/.-]*\w", text_of(page))
    paths = [each for each in paths if "NAME" not in each and page != "CHANGELOG.md"]
    lost = [each for each in paths if not (ROOT / each).exists()]
    assert lost + [link for link in links(page) if not exists(*link)] == []


def test_every_page_is_reached_from_the_readme():
    reached, waiting = set(), ["README.md"]
    while waiting:
        reached.add(page := waiting.pop())
        waiting += {each for each, _ in links(page) if each in PAGES} - reached
    assert reached == set(PAGES)


def test_each_page_that_the_source_names_exists():
    files = [*ROOT.glob("*.*"), *(each for folder in FOLDERS for each in (ROOT / folder).rglob("*"))]
    texts = (each.read_text(errors="replace") for each in files if each.is_file() and each.suffix in SOURCES)
    named = {each for text in texts for each in re.findall(r"(docs/[\w/-]+\.md)(?:#([\w-]+))?", text)}
    assert named and [each for each in named if not exists(*each)] == []


def test_every_command_on_any_page_parses():
    lines = [
        line
        for page in PAGES
        for each in blocks(page)
        if each.language == "sh"
        for line in each.code.splitlines()
    ]
    commands = list(filter(None, map(our_words, lines)))
    assert commands and [each for each in commands if parser_of(each[0]).parse_known_args(each[1:])[1]] == []


def test_the_list_of_commands_is_that_of_the_declarations():
    script = runpy.run_path(str(ROOT / "scripts/write_commands_page.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), (
        "run scripts/write_commands_page.py"
    )
