"""The page in Chromium. Any script error, blocked resource or request to another place fails the test."""

import contextlib
import threading
from pathlib import Path

import anyio
import pytest
from playwright.sync_api import expect, sync_playwright

from agentguard._cli import root
from agentguard.prediction import live
from agentguard.prediction.history import import_file
from agentguard.stores import open_store
from tests.dashboard.samples import audit, generate_history, ingest
from tests.history.helpers import START, record, row, write_csv

MARKUP = '</script><img src=x onerror="window.hacked=1"><b>&amp;\' $data'
CHINESE = "扫描依赖项"
CARDS = {
    "overview": [
        "Timeout rate",
        "Time lost to hangs",
        "Time by stage",
        "Causes by stage",
        "Ten worst tasks",
        "False kills",
    ],
    "limits": ["Predicted against actual", "Accuracy", "Daily median", "Drift", "Model", "All tasks"],
    "capacity": ["Pools", "Slots in use", "Waiting for a slot", "Load"],
    "runs": ["Runs"],
    "runs?name=audit-2041": ["Stages", "Timeline"],
    "runs?name=ingest-1": ["Plan ingest", "Timeline"],
}

expect.set_options(timeout=90_000)


def apart(function, *arguments):
    """Playwright keeps an event loop running in this thread."""
    with anyio.from_thread.start_blocking_portal() as portal:
        portal.call(function, *arguments)


@pytest.fixture(scope="module")
def browser(program):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"))


@pytest.fixture
def page(browser, serve):
    """It asks for ``serve`` so as to close before the server does."""
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    page.set_default_timeout(90_000)
    page.problems, page.requests_made = [], []
    page.on("pageerror", lambda error: page.problems.append(str(error)))
    page.on("console", lambda message: message.type == "error" and page.problems.append(message.text))
    page.on("request", lambda request: page.requests_made.append(request.url))
    yield page
    page.close()
    assert page.problems == []
    assert all(url.startswith(("http://127.0.0.1:", "file:", "data:")) for url in page.requests_made)


@pytest.fixture(scope="module")
def busy():
    store = open_store("memory://dashboard-sample")
    generate_history(store)
    with contextlib.suppress(ValueError):
        apart(lambda: audit(store, report_fails=True))
    apart(audit, store)
    apart(ingest, store)
    return store


def write_report(store):
    root.main(["report", "--out", "report.html", "--store", store.url], standalone_mode=False)
    return Path("report.html").resolve().as_uri()


@pytest.fixture(params=["live", "report"])
def publish(request, serve):
    return serve if request.param == "live" else write_report


def card(page, title):
    return page.get_by_role("region", name=title, exact=True)


def visit(page, url, view, title):
    page.goto(f"{url}#{view}")
    expect(card(page, title)).to_be_visible()
    expect(page.locator("main")).to_have_attribute("aria-busy", "false")
    expect(page.locator("#problem")).to_be_hidden()


def test_every_view_is_drawn_and_fits_wide_and_narrow(page, publish, busy):
    url = publish(busy)
    for width in (1280, 375):
        page.set_viewport_size({"width": width, "height": 900})
        for view, titles in CARDS.items():
            visit(page, url, view, titles[0])
            assert [card(page, title).count() for title in titles] == [1] * len(titles)
            assert all(chart.locator(".point").count() for chart in page.locator(".chart").all())
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert not any(word in page.inner_text("main") for word in ("NaN", "undefined", "null", "Infinity"))
    if url.startswith("file:"):
        assert not [request for request in page.requests_made if not request.startswith((url, "data:"))]


def test_the_first_page_answers_the_operators_questions(page, serve, busy):
    visit(page, serve(busy), "", "Timeout rate")
    expect(card(page, "Where did the time go?")).to_contain_text("audit/review took")
    expect(card(page, "What was done about it?")).to_contain_text("by a retry")
    expect(card(page, "What saved the work")).to_contain_text("of 1 resumed; 6 calls")
    expect(card(page, "Are the limits right?")).to_contain_text("Too tight: check_dependencies")
    card(page, "Are the limits right?").get_by_role("link", name="ask_model").click()
    expect(card(page, "Task summary")).to_contain_text("drifting")
    page.get_by_label("Task", exact=True).select_option("check_dependencies")
    expect(card(page, "Task summary")).to_contain_text("too tight")
    page.get_by_label("Find a task").fill("LIN")
    expect(card(page, "All tasks").locator("tbody a")).to_have_text(["lint"])
    card(page, "All tasks").get_by_role("link").click()
    expect(page.get_by_label("Task", exact=True)).to_have_value("lint")
    page.get_by_role("link", name="24 h").click()
    expect(card(page, "Task summary").locator("b").first).to_have_text("5")  # only the real run is that recent


def test_markup_and_chinese_show_as_text(page, publish, store):
    import_file(store, write_csv("runs.csv", [(START + n, name, n) for n in range(30) for name in (MARKUP, CHINESE)]))
    record(store, [row(0, "file\udcff", stage=MARKUP, pool=MARKUP, outcome="timeout")])
    apart(lambda: audit(store, MARKUP, name=CHINESE))
    url = publish(store)
    for name in (MARKUP, CHINESE):
        visit(page, url, "overview", "Ten worst tasks")
        expect(card(page, "Time by stage")).to_contain_text(MARKUP)
        card(page, "Ten worst tasks").get_by_role("link", name=name, exact=True).click()
        expect(page.get_by_label("Task", exact=True).locator(":checked")).to_have_text(name)
    card(page, "All tasks").get_by_role("link", name="file").click()
    expect(card(page, "Task summary")).to_contain_text("1 timed out")
    visit(page, url, "capacity", "Pools")
    expect(card(page, "Slots in use")).to_contain_text(MARKUP)
    visit(page, url, "runs", "Runs")
    page.get_by_role("link", name=MARKUP).click()
    expect(page.locator("h1")).to_have_text(MARKUP)
    expect(card(page, "Timeline").locator(".critical").first).to_contain_text(CHINESE)
    assert page.evaluate("window.hacked ?? document.images.length") == 0


def test_an_empty_store_says_how_to_get_data_in_and_fills_by_itself(page, serve, store):
    page.goto(serve(store))
    expect(page.locator("main")).to_contain_text("agentguard history import FILE")
    record(store, [row(0, "first", duration=0)])
    expect(card(page, "Ten worst tasks")).to_contain_text("first")
    page.get_by_role("link", name="Limits").click()
    expect(card(page, "Model")).to_contain_text("No model")
    assert "NaN" not in page.inner_text("main")


def test_a_running_plan_shows_its_eta_and_then_how_it_ended(page, serve, store):
    gate = threading.Event()
    with anyio.from_thread.start_blocking_portal() as portal:
        running = portal.start_task_soon(lambda: ingest(store, gate=gate.is_set))
        try:
            page.goto(serve(store) + "#runs")
            page.get_by_role("link", name="ingest-1").click()
            plan = card(page, "Plan ingest")
            expect(plan).to_contain_text("2 done · 1 failed · 1 running · 1 pending")
            expect(plan).to_contain_text("90% within")
        finally:
            gate.set()
        running.result()
    expect(plan).to_contain_text("4 done · 1 failed")
    expect(plan.locator(".critical .label > bdi")).to_have_text(["fetch", "embed", "report"])


def test_the_models_age_is_shown(page, serve, store):
    generate_history(store, calls=3000)
    assert live.update_model(store).outcome == "trained"
    visit(page, serve(store), "limits", "Model")
    expect(card(page, "Model")).to_contain_text("trained 20")
