"""Read history from JUnit XML: each test case that ran is a run."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from xml.parsers import expat

from agentguard._history.files import cells
from agentguard._history.files.source import LARGEST_DOCUMENT, Repeats, Source
from agentguard._history.files.spelling import Dates, Numbers
from agentguard._history.rows import HistoryRow

DEEPEST = 100

_TIMED_OUT = re.compile(r"timed ?out|^(\w+: )?timeout\b|(exceeded|test) timeout", re.IGNORECASE)
# XML forbids these, but runners leave terminal colours in captured output.
_CONTROLS = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]|&#(27|x1[bB]);")


@dataclass(slots=True, eq=False)
class _Element:
    tag: str
    line: int
    attributes: dict[str, str]
    suite: "_Element | None"
    """The nearest element around it that has a timestamp."""
    outcome: str = "ok"


def read_junit(source: Source, repeats: Repeats) -> Iterator[HistoryRow]:
    cases = _cases(source)
    ran = [case for case in cases if case.outcome != "skipped" and case.attributes.get("time", "").strip()]
    source.left_out(len(cases) - len(ran), "of its tests, which were skipped or have no time")

    def stamp(case: _Element) -> str:
        return case.attributes.get("timestamp") or (case.suite.attributes["timestamp"] if case.suite else "")

    dates = Dates(source.file, lambda: map(stamp, ran))
    # Surefire writes 1,234.5 or 0,123, by its locale; where only the like of 1,234 occurs, it is no whole number.
    times = [case.attributes["time"].strip() for case in ran]
    numbers = Numbers(source.file, lambda: times, "." if any("." in time for time in times) else ",")
    if not all(map(stamp, ran)):
        source.file.notes.append("tests that have no timestamp are dated by the file's modification time")
    modified = os.path.getmtime(source.location)
    clocks: dict[_Element | None, tuple[float, int]] = {}
    for case, time in zip(ran, times, strict=True):
        name, group = case.attributes.get("name", "").strip(), case.attributes.get("classname", "").strip()
        task = cells.tidy(name if group in ("", name) else f"{group}.{name}")
        field, spelled = "time", time
        try:
            duration = cells.seconds(numbers.plain(time))
            field, spelled = "timestamp", stamp(case)
            # A suite's cases are taken to have run one after another.
            timed_by = case if case.attributes.get("timestamp") else case.suite
            start, place = clocks.get(timed_by) or (dates.read(spelled.strip()) if spelled else modified, 0)
            field, spelled = "name", name
            if not name:
                raise ValueError("it is required")
        except ValueError as error:
            raise ValueError(f"line {case.line}: the {field} of a test is {spelled[:60]!r}: {error}") from None
        clocks[timed_by] = start + duration, place + 1
        if repeats.is_first((start, place, task, duration)):
            yield HistoryRow(start, task, duration, case.outcome)


def _cases(source: Source) -> list[_Element]:
    with source.text() as text:
        document = text.read(LARGEST_DOCUMENT + 1)
    if len(document) > LARGEST_DOCUMENT:
        raise ValueError(f"an XML file may have {LARGEST_DOCUMENT >> 20} MiB")
    content = document.lstrip("\ufeff \t\r\n")
    skipped_lines = document.count("\n", 0, len(document) - len(content))
    parser = expat.ParserCreate()
    cases: list[_Element] = []
    around: list[_Element] = []

    def start(tag: str, attributes: dict[str, str]) -> None:
        tag, parent = tag.rpartition(":")[2], around[-1] if around else None
        if parent is None and tag not in ("testsuites", "testsuite"):
            raise ValueError(f"it is XML with the root <{tag[:40]}>, not JUnit XML; JMeter can save its results as CSV")
        if len(around) >= DEEPEST:
            raise ValueError(f"the XML is nested more than {DEEPEST} levels deep")
        suite = parent and (parent if parent.attributes.get("timestamp") else parent.suite)
        around.append(_Element(tag, skipped_lines + parser.CurrentLineNumber, attributes, suite))
        if tag == "testcase":
            cases.append(around[-1])
            if attributes.get("status") in ("notrun", "disabled", "skipped"):
                around[-1].outcome = "skipped"
        elif parent and tag == "skipped":
            parent.outcome = "skipped"
        elif parent and tag in ("failure", "error") and parent.outcome == "ok":
            cut = re.search("timeout|timedout", attributes.get("type", ""), re.IGNORECASE)
            parent.outcome = "timeout" if cut or _TIMED_OUT.search(attributes.get("message", "")[:200]) else "error"

    def refuse_entity(*_: object) -> None:
        raise ValueError("the XML declares entities, which JUnit XML does not use")

    parser.StartElementHandler, parser.EndElementHandler = start, lambda tag: around.pop()
    parser.EntityDeclHandler = refuse_entity
    try:
        parser.Parse(_CONTROLS.sub("", content), True)
    except expat.ExpatError as error:
        problem = expat.ErrorString(error.code)
        raise ValueError(f"line {skipped_lines + error.lineno}: it is not valid XML ({problem})") from None
    return cases
