import json
from importlib import resources
from xml.etree import ElementTree

import jsonschema
import pytest
from junitparser import JUnitXml
from markdown_it import MarkdownIt

from parity.commands.publish import publish
from parity.reports import junit, markdown
from parity.reports.files import RENDERERS, ReportFiles
from parity.reports.format import printable
from parity.verdict.result import Judgement

SCHEMA = json.loads((resources.files("parity.reports") / "report.schema.json").read_text())


def test_json_fits_the_published_schema_which_names_every_key(failing):
    document = json.loads(RENDERERS["json"](failing))
    jsonschema.validate(document, SCHEMA)
    case = document["cases"][1]
    assert set(document) == set(SCHEMA["properties"])
    assert set(case) == set(SCHEMA["$defs"]["case"]["properties"])
    assert set(case["tensors"][0]) == set(SCHEMA["$defs"]["tensor"]["properties"])
    case["tensors"][0]["status"] = "fine"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(document, SCHEMA)


@pytest.mark.parametrize("name", RENDERERS)
def test_every_format_gives_the_tap_the_cause_the_crash_and_the_notes(failing, name):
    content = RENDERERS[name](failing)
    for said in ("block_1_out", "LayerNorm epsilon is 1e-12, not 1e-5", "was killed", "seeded weights"):
        assert said in content
    assert "seeded weights" in RENDERERS[name](Judgement(failing.cases[:1], notes=failing.notes))


def test_junit_has_one_test_for_each_case(failing):
    (suite,) = JUnitXml.fromstring(junit.render(failing).encode())
    assert (suite.tests, suite.failures) == (3, 2)
    assert {test.name: [result.message for result in test.result] for test in suite} == {
        "good.wav": [],
        "bad.wav": ["first bad tap block_1_out: LayerNorm epsilon is 1e-12, not 1e-5 (error 0.02 -> 3e-7)"],
        "crashed": ["engine: was killed"],
    }


def test_junit_is_red_when_nothing_was_judged():
    assert JUnitXml.fromstring(junit.render(Judgement([])).encode()).failures == 1


def test_users_text_stays_text_in_junit(marked_up):
    root = ElementTree.fromstring(junit.render(marked_up).encode())
    name = printable(marked_up.command)
    assert [test.get("name") for test in root.iter("testcase")] == [name, f"{name} #2"]
    assert root.find(".//b") is None


def test_users_text_stays_text_in_markdown(marked_up):
    def structure(report):
        blocks = MarkdownIt("commonmark").enable("table").parse(markdown.render(report))
        return [token for block in blocks for token in (block, *(block.children or ()))]

    tokens = structure(marked_up)
    holders = [token for token in tokens if "mine" in token.content and token.type != "inline"]
    assert {token.type for token in holders} == {"code_inline", "fence"}
    assert all(printable(marked_up.command) in token.content for token in holders)


def test_markdown_fits_a_job_summary_and_keeps_the_failure(case_of, failing):
    content = markdown.render(Judgement([case_of("long", 80)] * 400 + failing.cases))
    assert len(content.encode()) < 2**20
    assert "LayerNorm epsilon" in content


def test_the_job_summary_is_appended_to_and_cannot_change_the_verdict(failing, tmp_path, monkeypatch, caplog):
    caplog.set_level("INFO", "parity")
    summary = tmp_path / "summary.md"
    summary.write_text("earlier")
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(summary))
    assert publish(failing, ReportFiles({})) == 1
    assert summary.read_text() == "earlier\n" + markdown.render(failing)
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path))
    assert publish(Judgement(failing.cases[:1]), ReportFiles({})) == 0
    assert "warning: cannot append" in caplog.text
