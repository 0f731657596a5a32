"""The page keeps up with the store, without taking anything from the person who is using it."""

import contextlib
import threading

import pytest
from playwright.sync_api import expect

from agentguard.stores import open_store
from tests.dashboard.browsing import apart, browser, card, first_column, page, refresh, visit
from tests.dashboard.samples import audit
from tests.history.helpers import Meddled, record, row
from tests.stores.servers import free_port, postgres_url, redis_url, running_redis, s3_url

__all__ = ["browser", "page", "postgres_url", "redis_url", "s3_url"]


@pytest.fixture
def limits(page, serve, store):
    record(store, [row(n, f"task{n}", duration=n + 1) for n in range(40)])
    visit(page, serve(store), "limits", "All tasks")


def test_it_refreshes_while_the_search_box_is_in_use(page, store, limits):
    box = page.get_by_label("Find a task")
    box.press_sequentially("task39")
    record(store, [row(50, "task390", duration=0.1)])
    expect(first_column(card(page, "All tasks"))).to_have_text(["task39", "task390"])
    expect(box).to_be_focused()
    page.keyboard.type("0")
    expect(first_column(card(page, "All tasks"))).to_have_text(["task390"])


def test_selection_and_focus_stay_with_a_row_that_moves(page, store, limits):
    link = card(page, "All tasks").get_by_role("link", name="task39")
    link.focus()
    link.evaluate("link => getSelection().selectAllChildren(link.firstChild)")
    record(store, [row(50, "task39", duration=0.1)] * 100)
    expect(first_column(card(page, "All tasks")).last).to_have_text("task39")
    expect(link).to_be_focused()
    assert page.evaluate("getSelection().toString()") == "task39"


def test_the_picker_and_the_tabs_keep_the_focus(page, limits):
    picker = page.get_by_label("Task", exact=True)
    picker.focus()
    for name, seconds in (("task4", "5"), ("task5", "6")):
        page.keyboard.press("ArrowDown")
        expect(card(page, "Task summary").locator("b").nth(1)).to_have_text(f"{seconds} s")
        expect(picker.locator(":checked")).to_have_text(name)
    for name, title in (("24 h", "All tasks"), ("Overview", "Totals")):
        page.get_by_role("link", name=name).press("Enter")
        expect(page.get_by_role("link", name=name)).to_have_attribute("aria-current", "page")
        expect(card(page, title)).to_be_visible()
        expect(page.get_by_role("link", name=name)).to_be_focused()


def test_back_keeps_the_scroll_position(page, limits):
    page.get_by_role("link", name="Overview").click()
    link = card(page, "Ten worst tasks").get_by_role("link", name="task31")
    link.scroll_into_view_if_needed()
    position = page.evaluate("scrollY")
    link.click()
    expect(card(page, "Task summary")).to_be_in_viewport()
    page.go_back()
    expect(link).to_be_in_viewport()
    assert page.evaluate("scrollY") == position > 0


@pytest.mark.parametrize("kind", ["redis_url", "s3_url", "postgres_url"])
def test_each_kind_of_store_is_shown(page, serve, request, kind):
    url = request.getfixturevalue(kind)
    store = open_store(url)
    with contextlib.suppress(ValueError):
        apart(lambda: audit(store, report_fails=True))
    visit(page, serve(store, url), "", "Runs that need a person")
    expect(card(page, "Ten worst tasks")).to_contain_text("lint")
    page.get_by_role("link", name="audit-2041").click()
    expect(card(page, "Run summary")).to_contain_text("ValueError")
    apart(audit, store)
    refresh(page)
    expect(card(page, "Run summary")).to_contain_text("finished")


def test_a_store_that_goes_away_is_told_and_the_page_recovers(page, serve, program):
    program("redis-server")
    port = free_port()
    store = open_store(f"redis://127.0.0.1:{port}/0?timeout=0.2")
    with running_redis(port=port):
        record(store, [row(0, "before")])
        visit(page, serve(store), "", "Totals")
    refresh(page)
    expect(page.get_by_role("alert")).to_contain_text("The store cannot be read")
    expect(page.get_by_role("status")).to_contain_text("Not updated since")
    expect(card(page, "Ten worst tasks")).to_contain_text("before")
    page.get_by_role("link", name="Runs", exact=True).click()
    expect(page.locator("main")).to_contain_text("as soon as it can be read")
    with running_redis(port=port):
        refresh(page)
        expect(card(page, "Runs")).to_contain_text("No runs yet")
        expect(page.get_by_role("status")).to_have_text("Live")
        expect(page.locator("#problem")).to_be_hidden()
        page.goto("about:blank")
    store.close()
    page.problems = [problem for problem in page.problems if "503" not in problem]


def test_a_store_that_hangs_is_not_called_live(page, serve, store):
    record(store, [row(0)])
    answering = threading.Event()
    answering.set()
    page.clock.install()
    visit(page, serve(Meddled(store, before_blob_keys=lambda _: answering.wait())), "", "Totals")
    answering.clear()
    page.evaluate("void update()")
    page.clock.run_for(10_000)
    expect(page.get_by_role("status")).to_contain_text("Not updated since")
    answering.set()
    expect(page.get_by_role("status")).to_contain_text("Live")
