"""The docs' examples run, and their links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT
from tests.telemetry.collector import attributes, collecting

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def programs():
    """Each recipe stands alone. On other pages, an example may build on those above it."""
    for page in PAGES:
        if page.name == "recipes.md":
            yield from (pytest.param(each, id=f"recipe {n}") for n, each in enumerate(examples(page), 1))
        elif examples(page):
            yield pytest.param("\n".join(examples(page)), id=page.name)


@pytest.mark.parametrize("source", list(programs()))
def test_a_pages_examples_run(source):
    Path("example.py").write_text(source)
    done = subprocess.run([sys.executable, "example.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_links_lead_somewhere_and_the_readme_lists_every_page():
    for page in PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
        assert page.name in ("README.md", "index.md") or f"(docs/{page.name})" in PAGES[0].read_text()


def test_the_traced_example_is_one_trace_over_two_runs(monkeypatch):
    with collecting() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        for _ in range(2):
            subprocess.run([sys.executable, ROOT / "docs/examples/traced.py"], check=True)
    assert len({span.trace_id for span in collector.spans}) == 1
    assert {"degraded", "replayed"} <= {attributes(span)["agentguard.outcome"] for span in collector.spans}
