import contextlib

import anyio
import pytest

import agentguard as ag
from agentguard.prediction.history import Table, list_timeouts, mark_false_kill
from agentguard.runs import CallInfo, RunInfo, SessionInfo
from agentguard_dashboard.board import Board
from agentguard_dashboard.run_view import MOST_ALIKE, MOST_BARS
from agentguard_dashboard.timeline import RunClock, bars_of, covered
from tests.dashboard.samples import DAY, audit
from tests.history.helpers import START, record, row


def overview(store, rows, period="all"):
    record(store, rows)
    return Board(store).view("overview", period=period)


def cut(number, seconds, cause="limit", **fields):
    return row(number, duration=seconds, outcome="cancelled" if cause == "parent" else "timeout", cause=cause, **fields)


def test_time_causes_and_actions_are_told_by_stage(store):
    rows = [
        row(0, stage="a", duration=100),
        cut(1, 10, stage="b", action="retry", run_id="r"),
        row(12, stage="b", attempt=2, run_id="r"),
        cut(20, 20, "idle", stage="b", action="fallback", run_id="r"),
        cut(21, 30, "stalled", stage="b", action="fallback", run_id="s"),
        cut(22, 5, "parent", stage="b"),
    ]
    summary = overview(store, rows)
    stages = summary["stages"]
    assert [(each["name"], each["seconds"], each["lost"]) for each in stages["longest"]] == [
        ("a", 100, 0),
        ("b", 66, 60),
    ]
    (stage,) = stages["most_cut"]
    assert stage["causes"] == {"limit": 1, "parent": 1, "idle": 1, "stalled": 1, "pool": 0}
    assert summary["saves"]["retry"] == {"calls": 1, "runs": 1, "tried": 1}
    assert summary["saves"]["fallback"] == {"calls": 2, "runs": 2}
    assert (sum(summary["series"]["timeouts"]), sum(summary["series"]["attempts"])) == (3, 6)


def test_a_false_kill_is_no_hang_and_no_extra_attempt(store):
    record(store, [cut(0, 10), cut(1, 7)])
    mark_false_kill(store, list_timeouts(Table.load(store))[0].id)
    summary = Board(store).view("overview")
    assert (summary["attempts"], summary["lost"], summary["false_kills"]["marked"]) == (2, 10, 1)


def test_a_period_ends_at_the_last_attempt_however_old(store):
    summary = overview(store, [row(0, "old"), row(2 * DAY), row(2 * DAY + 60)], "24h")
    assert (summary["attempts"], summary["end"]) == (2, START + 2 * DAY + 60)
    assert [task["task"] for task in summary["tasks"]] == ["scan"]


def test_a_pool_shows_the_most_slots_held_at_once_and_the_waits(store):
    rows = [row(start, duration=10, pool="gpu", waited=start, load=start / 20) for start in (0, 1, 10, 11)]
    summary = overview(store, [*rows, row(5, duration=10)])
    (pool,) = summary["pools"]
    assert (pool["name"], pool["busiest"], pool["mean_wait"], pool["longest_wait"]) == ("gpu", 2, 5.5, 11)
    assert pool["in_use"] == [1] + [2] * 11
    assert summary["load"]["peak"][-1] == 0.55


def test_predictions_are_judged_on_healthy_runs(store):
    record(store, [*(row(n, duration=n + 1, p50=5, p95=9) for n in range(10)), cut(10, 60, p50=5, p95=9)])
    view = Board(store).view("task", name="scan")
    assert (view["recorded"], view["under_p50"], view["under_p95"]) == (True, 0.5, 0.9)


def test_imported_history_gets_a_band_from_earlier_runs_only(store):
    record(store, [row(n, duration=1 if n < 20 else 50) for n in range(21)])
    view = Board(store).view("task", name="scan")
    assert (view["recorded"], view["points"]["p95"]) == (False, [None] * 10 + [1] * 11)


def call(name, start, seconds, parent=None, session=0):
    return CallInfo(name, parent, name, "", start, seconds, "ok" if seconds else "interrupted", session)


def timeline(sessions, *calls):
    run = RunInfo("run", False, None, None, sessions, calls, {})
    return bars_of(run, RunClock(run))


def test_the_critical_path_is_the_chain_that_the_run_waited_for():
    calls = [call("a", 0, 4), call("b", 0, 6), call("b1", 0, 2, "b"), call("b2", 0, 6, "b"), call("c", 6, 3)]
    bars = timeline([SessionInfo(0, 9, "ok")], *calls, call("d", 4, 4))
    assert [bar.call.name for bar in bars if bar.critical] == ["b", "b2", "c"]
    assert covered((bar.start, bar.end) for bar in bars) == 9


def test_downtime_is_left_out_and_a_call_that_ran_again_spans_what_it_replayed():
    sessions = [SessionInfo(100), SessionInfo(5000, 5003, "ok")]
    bars = timeline(sessions, call("inner", 101, 4, "outer"), call("lost", 102, None), call("outer", 5000, 3, None, 1))
    assert {bar.call.name: (bar.start, bar.end) for bar in bars} == {"inner": (1, 5), "lost": (2, 5), "outer": (1, 8)}


def test_a_resume_counts_what_it_kept_and_a_replay_is_no_resume(store):
    board = Board(store)
    with contextlib.suppress(ValueError):
        anyio.run(lambda: audit(store, report_fails=True))
    assert [run["state"] for run in board.view("runs")["runs"]] == ["failed"]
    for _ in range(2):
        anyio.run(audit, store)
    (run,) = board.view("runs")["runs"]
    assert (run["state"], run["resumes"], run["kept"]) == ("finished", 1, 6)


@pytest.mark.anyio
async def test_a_scan_is_one_lane_with_its_failures_and_longest_calls_below(store):
    @ag.step(idempotent=True)
    async def check(number):
        if number == 321:
            raise ValueError

    async with ag.resumable("long", store=store):
        await ag.scan(check, range(1000))
    view = Board(store).view("run", name="long")
    assert [(bar.get("calls"), bar["depth"]) for bar in view["bars"]] == [(1000, 0)] + [(None, 1)] * MOST_ALIKE
    assert [bar["error_type"] for bar in view["bars"] if bar["outcome"] == "error"] == ["ValueError"]


@pytest.mark.anyio
async def test_a_running_call_has_an_eta_from_its_tasks_history(store):
    record(store, [row(n, "pay", duration=1000 + n) for n in range(101)])

    @ag.step
    async def pay():
        return Board(store).view("run", name="now")["bars"][0]["eta"][1]

    async with ag.resumable("now", store=store):
        assert 1050 <= await pay() < 1200


def test_what_has_no_stage_is_told_by_task(store):
    stages = overview(store, [row(0, "imported", duration=5), row(1, stage="audit")])["stages"]["longest"]
    assert [(stage["name"], stage["is_task"]) for stage in stages] == [("imported", True), ("audit", False)]


@pytest.mark.anyio
async def test_a_long_run_has_a_bounded_timeline(store):
    async def work(): ...

    async with ag.resumable("long", store=store):
        for number in range(200):
            await ag.step(name=f"step{number}", idempotent=True)(work)()
    assert len(Board(store).view("run", name="long")["bars"]) == MOST_BARS
