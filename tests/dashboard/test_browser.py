"""What the pages show."""

import contextlib
import threading
from pathlib import Path

import anyio
import pytest
from playwright.sync_api import expect

import agentguard as ag
from agentguard._cli import root
from agentguard.prediction import live
from agentguard.prediction.history import import_file
from agentguard.scheduling import Pool
from agentguard.stores import open_store
from tests.dashboard.browsing import apart, browser, card, first_column, page, visit
from tests.dashboard.samples import audit, generate_history, ingest
from tests.history.helpers import START, record, row, write_csv

__all__ = ["browser", "page"]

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
    "capacity": ["Pools", "Slots in use", "Waiting line", "Waiting for a slot", "Load"],
    "runs": ["Runs"],
    "runs?name=audit-2041": ["Stages", "Timeline"],
    "runs?name=ingest-1": ["Plan ingest", "Timeline"],
}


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
    expect(page.get_by_label("Task", exact=True).locator(":checked")).to_have_text("lint")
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


def test_tables_sort_and_say_when_they_are_cut_short(page, publish, store):
    record(store, [row(n, f"task{n}", duration=n + 1) for n in range(230)] + [row(0, "task7", outcome="timeout")] * 3)
    visit(page, publish(store), "limits", "All tasks")
    tasks = card(page, "All tasks")
    expect(tasks).to_contain_text("Showing 200 of 230")
    expect(tasks.locator("tbody tr").first.locator("td").nth(2)).to_have_text("3")
    for heading, first in [
        ("p50", "task229"),
        ("p50", "task0"),
        ("Timeouts", "task7"),
        ("Task", "task0"),
        ("Task", "task229"),
    ]:
        tasks.get_by_role("button", name=heading).click()
        expect(first_column(tasks).first).to_have_text(first)


def test_long_names_do_not_widen_the_page(page, serve, store):
    name = "long" * 150
    record(store, [row(n, name, stage=name, pool=name, limit=99, outcome="ok" if n else "timeout") for n in range(40)])
    record(store, [row(0, name, stage=name, pool=name, outcome="cancelled", cause="pool")])
    with contextlib.suppress(ValueError):
        apart(lambda: audit(store, name[:200], name=name, report_fails=True))
    url = serve(store)
    views = {
        "overview": "Totals",
        "limits": "All tasks",
        "capacity": "Pools",
        "runs": "Runs",
        f"runs?name={name[:200]}": "Timeline",
    }
    for width in (1280, 375):
        page.set_viewport_size({"width": width, "height": 900})
        for view, title in views.items():
            visit(page, url, view, title)
            assert page.evaluate("document.documentElement.scrollWidth") <= width, view


def test_a_verdict_gives_the_value_to_set_and_what_it_would_have_done(page, serve, store):
    record(store, [row(n, duration=5, limit=6) for n in range(50)])
    record(
        store,
        [
            row(50, duration=3600, limit=3600, outcome="timeout"),
            *(row(51 + n, duration=5, limit=3600) for n in range(30)),
        ],
    )
    visit(page, serve(store), "limits", "Task summary")
    expect(card(page, "Task summary")).to_contain_text(
        "Set timeout=8. Over the last 81 attempts that would have saved 59.9 min on 1 hang "
        "and cut none of the 80 healthy runs."
    )


def test_a_pool_shows_its_size_its_line_and_what_expired(page, serve, store):
    pool, release = Pool(4, name="gpu"), threading.Event()

    @ag.step(idempotent=True, pool=pool, timeout=ag.learned(600))
    async def render(number):
        while not release.is_set():
            await anyio.sleep(0.02)

    async def impatient(number):
        with ag.budget(0.2, optional=True):
            await render(number)

    async def crowd():
        async with ag.resumable("crowd", store=store), anyio.create_task_group() as group:
            for number in range(40):
                group.start_soon(render, number)
            while pool.waiting < 36:
                await anyio.sleep(0.01)
            for number in range(40, 64):
                group.start_soon(impatient, number)

    with anyio.from_thread.start_blocking_portal() as portal:
        portal.start_task_soon(crowd)
        try:
            page.goto(serve(store))
            cells = card(page, "Pools").locator("tbody td")
            expect(cells).to_contain_text(["gpu", "4", "4", "36", "24"])
            expect(card(page, "Totals")).to_contain_text("24 timeouts · 24 while waiting for a slot")
        finally:
            release.set()
