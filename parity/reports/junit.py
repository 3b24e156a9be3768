"""The report for CI servers: JUnit XML with one test for each case."""

from collections.abc import Iterable
from xml.etree import ElementTree

from parity.reports import summary
from parity.reports.findings import told
from parity.reports.format import printable, table
from parity.verdict.result import Case, Judgement, Problem


def _text(lines: Iterable[str]) -> str:
    """XML cannot hold control characters, not even escaped."""
    return "\n".join(map(printable, lines))


def render(report: Judgement) -> str:
    # A suite of no tests would read as green.
    cases = report.cases or [Case("parity", problems=[Problem("parity", "nothing was judged")])]
    counts = {
        "tests": str(len(cases)),
        "failures": str(sum(case.failed for case in cases)),
        "errors": str(sum(case.verdict == "inconclusive" for case in cases)),
        "time": f"{sum(case.seconds for case in cases):.3f}",
    }
    root = ElementTree.Element("testsuites", counts, name="ggml-parity")
    suite = ElementTree.SubElement(root, "testsuite", counts, name="ggml-parity", skipped="0")
    properties = ElementTree.SubElement(suite, "properties")
    facts = {"command": report.command, **summary.report_facts(report), **report.provenance}
    for name, value in facts.items():
        ElementTree.SubElement(properties, "property", name=printable(name), value=printable(value))

    notes = [f"note: {note}" for note in report.notes]
    seen: dict[str, int] = {}
    for case in cases:
        # Servers merge tests of one name, and may hide a failure.
        seen[case.name] = seen.get(case.name, 0) + 1
        name = case.name + (f" #{seen[case.name]}" if seen[case.name] > 1 else "")
        test = ElementTree.SubElement(
            suite, "testcase", classname="parity", name=printable(name), time=f"{case.seconds:.3f}"
        )
        if not case.passed:
            kind, message = "failure" if case.failed else "error", printable(summary.one_line(case))
            failure = ElementTree.SubElement(test, kind, message=message, type="parity")
            failure.text = _text([*told(case), *summary.next_step(report, case), *notes])
        header, *rows = summary.taps(case, report.detailed)
        taps = table([header, *rows], "<<".ljust(len(header), ">")) if rows else []
        remarks = summary.remarks(case, report.detailed)
        ElementTree.SubElement(test, "system-out").text = _text([*notes, *remarks, *taps])
    ElementTree.indent(root)
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + ElementTree.tostring(root, "unicode") + "\n"
