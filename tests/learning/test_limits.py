import math
import os
import random
import threading
from http import HTTPMethod
from pathlib import Path

import anyio
import pytest

import agentguard as ag
from agentguard import sync
from agentguard._budgets.protocols import Work
from agentguard._learning.live import forecast
from agentguard.budgets import current_budget
from agentguard.prediction import live
from agentguard.testing import run
from tests.learning.helpers import HANG, around, call_each, rows, seed, sleeper, steady_rows, warm


def test_the_default_serves_until_there_is_evidence_and_then_a_hang_is_cut_early():
    async def main():
        assert await sleeper(default=600)(10) == 600
        tool = await warm(default=600)
        with pytest.raises(ag.BudgetExceeded, match="learned limit") as caught:
            await tool(HANG)
        assert 11 < caught.value.elapsed < 60
        assert live.state().tier("tool") == "profile"
        assert live.state().tier("unheard of") == "default"

    run(main)


def test_a_named_budget_learns_as_a_step_does():
    async def main():
        for seconds in around(10, 150):
            with ag.budget(ag.learned(600), name="stage", optional=True):
                await anyio.sleep(seconds)
        async with ag.budget(ag.learned(600), name="stage") as stage:
            assert 11 < stage.remaining < 60

    run(main)


def test_a_learned_limit_stays_between_min_and_max():
    async def main():
        assert await (await warm("quick", 0.01, timeout=ag.learned(60, min=5)))(0) == 5
        assert await (await warm("slow", 9, timeout=ag.learned(10, max=10)))(0) == 10

    run(main)


def test_a_step_that_needs_half_as_much_again_gets_it_on_its_retry(store):
    async def main():
        tool = await warm(idempotent=True)
        needed = 1.5 * await tool(10)
        return needed, await tool(needed)

    needed, second_limit = run(main)
    cut, finished = rows()[-2:]
    assert second_limit > needed
    assert (cut.outcome, cut.cause, cut.action, cut.attempt) == ("timeout", "limit", "retry", 1)
    assert cut.duration == pytest.approx(cut.limit) and cut.duration < needed
    assert (finished.outcome, finished.attempt, finished.duration) == ("ok", 2, pytest.approx(needed))


def test_a_prediction_beyond_the_time_left_warns_with_both_figures(events):
    async def main():
        tool = await warm()
        with ag.budget(3, optional=True):
            await tool(10)

    run(main)
    (risk,) = events("sla_risk")
    assert (risk.expected, risk.remaining) == (pytest.approx(10, rel=0.2), 3)


def test_a_parents_expiry_is_not_the_steps_own_duration(store):
    async def main():
        tool = await warm()
        before = await tool(10)
        for _ in range(200):
            with ag.budget(0.5, name="hurry", optional=True):
                await tool(10)
        assert await tool(10) == pytest.approx(before, rel=0.15)

    run(main)
    cut = rows(task="tool")[-2]
    assert (cut.outcome, cut.cause, cut.stage) == ("cancelled", "parent", "hurry")


def test_neither_a_replay_nor_the_wait_between_two_lives_of_a_run_is_learned(store):
    tool = sleeper(idempotent=True)

    async def main():
        for _ in range(2):
            async with ag.resumable("approval"):
                await tool(10)
            await anyio.sleep(60)

    run(main)
    assert [(row.duration, row.run_id) for row in rows()] == [(pytest.approx(10), "approval")]


def test_a_row_holds_all_that_was_known(store):
    tool = sleeper(
        size=lambda seconds: 7, tenant=lambda seconds: "shop", features=lambda seconds: {"region": "eu"}, priority=2
    )

    async def main():
        await call_each(tool, around(10, 100))
        live.set_queue_depth("pool", 0.25)
        with ag.budget(1000, name="audit"):
            return await tool(9)

    limit = run(main)
    *earlier, row = rows()
    assert row.started_at == pytest.approx(earlier[-1].started_at + earlier[-1].duration, abs=0.01)
    assert (row.task, row.tenant, row.size, row.features, row.priority) == ("tool", "shop", 7, {"region": "eu"}, 2)
    assert (row.duration, row.outcome, row.limit, row.stage) == (pytest.approx(9), "ok", limit, "audit")
    assert (row.load, row.source, row.p50) == (0.25, "profile", pytest.approx(10, rel=0.2))
    assert row.p50 < row.p95 < limit
    assert (earlier[0].source, earlier[0].p50) == ("default", None)


@pytest.mark.parametrize(
    "hints",
    [
        {"features": lambda seconds: None},
        {"features": lambda seconds: {"folder": Path("src"), "status": HTTPMethod.GET}},
        {"features": lambda seconds: 1 / 0},
        {"tenant": lambda seconds: 1 / 0},
    ],
    ids=["no features", "features that are objects", "features raises", "tenant raises"],
)
def test_a_size_counts_whatever_becomes_of_the_other_hints(hints):
    tool = sleeper(default=600, size=lambda seconds: seconds * 1000, **hints)

    async def main():
        await call_each(tool, [2, 100] * 100)
        return await tool(2), await tool(100)

    for_small, for_large = run(main)
    assert for_small < 20 and for_large > 100


def test_a_sudden_doubling_is_followed():
    async def main():
        tool = await warm(idempotent=True)
        assert await call_each(tool, around(20, 100, seed=1)) == 0
        assert await call_each(tool.with_options(attempts=1), around(20, 200, seed=2)) <= 4

    run(main)


def test_a_tool_that_hangs_one_time_in_five_keeps_a_short_limit():
    async def main():
        tool, rng = sleeper(default=300), random.Random(0)
        await call_each(tool, [HANG if rng.random() < 0.2 else seconds for seconds in around(10, 1000)])
        assert sorted([await tool(seconds) for seconds in around(9, 9)])[4] < 60

    run(main)


def test_history_of_fixed_limits_is_there_for_predictions():
    ag.configure(history=True)

    async def main():
        assert forecast(Work("tool")) is None
        await warm(timeout=500)
        assert forecast(Work("tool")).p50 == pytest.approx(10, rel=0.15)
        assert forecast(Work("tool")).count == 150
        assert await sleeper(default=500)(10) < 60

    run(main)


def test_rows_recorded_before_and_during_the_first_reading_count_once():
    ag.configure(history=True)

    async def main():
        await warm(timeout=500, count=40)
        assert forecast(Work("tool")).count == 40
        live.refresh()
        assert forecast(Work("tool")).count == 40

    run(main)


def test_the_first_call_of_a_process_is_served_from_stored_history(store):
    seed(steady_rows("tool", 10))
    assert 11 < run(sleeper(default=600), 10) < 60


def test_a_plain_budget_with_no_loop_is_served_from_stored_history(store):
    seed(steady_rows("stage", 10))
    live.refresh()
    with ag.budget(ag.learned(600), name="stage") as stage:
        assert 11 < stage.remaining < 90


def test_virtual_time_leaves_the_real_history_alone():
    @ag.step
    def in_a_thread():
        with ag.budget(ag.learned(60), name="inner"):
            pass

    async def main():
        await warm(count=20)
        await in_a_thread()
        assert set(live.state().tiers) == {"tool", "inner"}

    run(main)
    assert live.flush()
    assert os.listdir() == []


def test_shadow_mode_enforces_only_max_and_records_what_would_have_been_cut(store):
    async def main():
        tool = await warm(default=60)
        ag.configure(shadow=True)
        assert await tool(200) == 600
        await tool(10)
        with pytest.raises(ag.BudgetExceeded) as caught:
            await tool(HANG)
        assert caught.value.elapsed == pytest.approx(600)

    run(main)
    spared, usual, hung = rows()[-3:]
    assert (spared.outcome, spared.cause, spared.duration) == ("ok", "shadow", pytest.approx(200))
    assert 11 < spared.limit < 60
    assert (usual.cause, hung.outcome) == ("", "timeout")


def test_shadow_mode_counts_the_time_that_progress_would_have_earned(store):
    @ag.step(timeout=ag.learned(10))
    async def crawl(first_report):
        await anyio.sleep(first_report)
        for page in range(30):
            ag.heartbeat(page, 30)
            await anyio.sleep(1)

    ag.configure(shadow=True)
    run(crawl, 0)
    run(crawl.with_options(name="late"), 11)
    assert [row.cause for row in rows()] == ["", "shadow"]


def test_a_max_of_infinity_is_no_limit_in_shadow_mode():
    ag.configure(shadow=True)

    @ag.step(timeout=ag.learned(10, max=math.inf))
    async def tool():
        await anyio.sleep(1000)
        return current_budget().remaining

    assert run(tool) == math.inf


def test_a_brief_task_is_learned_from_a_sample_and_still_followed_when_it_slows_down(store):
    async def main():
        tool = await warm(seconds=0.001, count=2000)
        assert (await tool(0.001), forecast(Work("tool")).count) == (1, pytest.approx(2000, abs=32))
        assert await call_each(tool, around(0.9, 100)) <= 2
        assert forecast(Work("tool")).p50 == pytest.approx(0.9, rel=0.2)

    run(main)
    assert len(rows()) == 2101


@pytest.mark.parametrize("isolate", [None, "inline"])
def test_a_blocking_step_is_served_from_history_and_adds_to_it(store, isolate):
    seed(steady_rows("tool", 10))
    tool = sync.step(ag.remaining, name="tool", timeout=ag.learned(600), isolate=isolate)
    assert 11 < tool() < 90
    assert (len(rows()), rows()[-1].source) == (151, "profile")


def test_a_blocking_call_that_hangs_is_cut_at_its_learned_limit_and_retried(store):
    seed(steady_rows("tool", 0.01))
    released, waits = threading.Event(), [0, None]
    tool = sync.step(lambda: released.wait(waits.pop()), name="tool", timeout=ag.learned(600, min=0.2), idempotent=True)
    assert tool() is False
    released.set()
    assert [(row.outcome, row.attempt) for row in rows()[-2:]] == [("timeout", 1), ("ok", 2)]
