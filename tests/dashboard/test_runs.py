"""Runs that need a person: finding them, and going on with them."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import anyio
import pytest
from playwright.sync_api import expect

import agentguard as ag
from agentguard.runs import inspect_run
from agentguard.scheduling import Plan
from agentguard_dashboard.board import Board
from agentguard_dashboard.next_steps import store_argument
from tests.dashboard.browsing import apart, browser, card, first_column, page, refresh, visit

__all__ = ["browser", "page"]

AWKWARD = "-order 41; it's $HOME"


@ag.step(timeout=0.05)
async def pay():
    await anyio.sleep_forever()


async def order(store, run_id=AWKWARD):
    with contextlib.suppress(ag.BudgetExceeded):
        async with ag.resumable(run_id, store=store):
            await pay()


def paste(line):
    Path("elsewhere").mkdir(exist_ok=True)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(line, shell=True, check=True, cwd="elsewhere", env=os.environ | {"PATH": path})


def test_an_old_run_that_needs_a_person_leads_and_is_found(page, serve, store):
    async def fill():
        await order(store, "old-order")
        for number in range(230):
            async with ag.resumable(f"newer-{number}", store=store):
                pass

    apart(fill)
    visit(page, serve(store), "", "Runs that need a person")
    expect(page.locator("main > *").first).to_contain_text("old-order")
    page.get_by_role("link", name="unsettled 1").click()
    expect(first_column(card(page, "Runs"))).to_have_text(["old-order"])
    page.get_by_role("link", name="all 231").click()
    expect(card(page, "Runs")).to_contain_text("Showing 200 of 231")
    page.get_by_label("Find a run").fill("NEWER-0")
    expect(first_column(card(page, "Runs"))).to_have_text(["newer-0"])


def test_the_settle_command_works_as_shown_and_the_resume_is_counted(page, serve, shared):
    apart(order, shared)
    visit(page, serve(shared), "", "Runs that need a person")
    page.get_by_role("link", name=AWKWARD).click()
    expect(card(page, "Run summary")).to_contain_text("Why it stopped: the outcome of an effect is unknown")
    expect(card(page, "How to go on")).to_contain_text(inspect_run(AWKWARD, store=shared).unsettled[0].idempotency_key)
    paste(card(page, "How to go on").locator("pre code").first.inner_text())
    refresh(page)
    expect(card(page, "Run summary")).to_contain_text("interrupted")
    apart(order, shared)
    refresh(page)
    expect(card(page, "Run summary")).to_contain_text("Resumes11 call")


def test_the_signal_and_cancel_commands_work_as_shown(shared):
    async def approval():
        async with ag.resumable(AWKWARD, store=shared):
            await ag.wait_for("the boss", park=True)

    apart(approval)
    (step,) = Board(shared).view("run", name=AWKWARD)["next_steps"]
    states = []
    for command in step["commands"]:
        paste(command["line"])
        states.append(inspect_run(AWKWARD, store=shared).state)
    assert states == ["interrupted", "cancelled"]


@pytest.mark.parametrize(
    "url", ["redis://:hunter2@host", "postgresql://me:hunter2@host/db", "postgresql://host/db?password=hunter2"]
)
def test_a_command_never_holds_a_password(url):
    assert store_argument(url, "redis://host").startswith('--store "${AGENTGUARD_STORE')


def test_a_command_keeps_the_stores_user_and_options():
    url = "postgresql://me@host:5432/db?sslmode=require&schema=a"
    assert store_argument(url, "postgresql://host:5432/db") == f"--store '{url}'"


def test_a_scan_whose_calls_all_failed_is_drawn_so(store):
    @ag.step(idempotent=True)
    async def check(number):
        raise ValueError

    async def scan():
        async with ag.resumable("scan", store=store):
            await ag.scan(check, range(40))

    apart(scan)
    view = Board(store).view("run", name="scan")
    assert (view["state"], view["bars"][0]["outcome"], view["bars"][0]["outcomes"]) == (
        "incomplete",
        "error",
        {"error": 40},
    )


def test_budgets_with_no_step_an_error_outside_steps_and_spend_are_shown(page, serve, store):
    async def work():
        async with ag.resumable("nightly", store=store):
            with ag.budget(0.05, name="warm up", optional=True):
                await anyio.sleep_forever()
            with ag.budget(60, name="render", dollars=2):
                ag.spend(tokens=1200, dollars=0.25)
                raise KeyError("hunter2")

    with contextlib.suppress(KeyError):
        apart(work)
    visit(page, serve(store), "runs?name=nightly", "Stages")
    expect(card(page, "Run summary")).to_contain_text("Why it stopped: KeyError")
    warm_up, render = card(page, "Stages").locator(".lane:not(.ruler)").all_inner_texts()
    assert "warm up" in warm_up and "timeout" in warm_up and "render" in render and "KeyError" in render
    expect(card(page, "Spend").locator("tbody td")).to_have_text(["render", "1,200", "$0.25 of $2.00"])
    visit(page, serve(store), "runs", "Runs")
    expect(card(page, "Runs")).to_contain_text("$0.25")
    report = json.dumps(Board(store).report("all"))
    assert "KeyError" in report and "hunter2" not in report


def test_a_resumed_plan_counts_each_node_once(store):
    failures = [ValueError()]

    @ag.step(idempotent=True)
    async def fetch():
        await anyio.sleep(0.05)

    @ag.step(idempotent=True, attempts=1)
    async def summarise():
        if failures:
            raise failures.pop()

    async def digest():
        plan = Plan("digest")
        plan.add("sales", lambda: fetch())
        plan.add("report", lambda: summarise(), after="sales")
        async with ag.resumable("monday", store=store):
            await plan.run()

    apart(digest)
    apart(digest)
    board = Board(store)
    view = board.view("run", name="monday")
    assert (view["state"], view["resumes"], view["kept"]) == ("finished", 1, 1)
    assert [bar["name"] for bar in view["bars"] if not bar["depth"]] == ["sales", "report"]
    assert [stage["name"] for stage in view["stages"]] == [""]
    names = [stage["name"] for stage in board.view("overview")["stages"]["longest"]]
    assert sorted(names) == ["digest.report", "digest.sales"]
