import asyncio
import random

import anyio
import pytest

import agentguard as ag
from agentguard._budgets.scope import current_scope
from agentguard.testing import run
from tests.learning.helpers import HANG, around, call_each, rows, sleeper, warm


def crawler(timeout, **options):
    @ag.step(name="crawl", timeout=timeout, **options)
    async def crawl(pages, pace=1.0, hang_at=None):
        for page in range(pages):
            await anyio.sleep(HANG if page == hang_at else pace)
            ag.heartbeat(page + 1, pages)
        return "done"

    return crawl


def cut_after(work, *args):
    with pytest.raises(ag.BudgetExceeded) as caught:
        run(work, *args)
    return caught.value.elapsed


def test_work_that_keeps_advancing_outlives_its_learned_limit():
    assert run(crawler(ag.learned(10)), 60) == "done"


def test_one_report_near_the_end_is_enough():
    @ag.step(timeout=ag.learned(10))
    async def tool():
        await anyio.sleep(9.5)
        ag.heartbeat(90, 100)
        await anyio.sleep(2)
        return "done"

    assert run(tool) == "done"


def test_progress_never_passes_max_a_parent_or_a_number():
    async def under_a_parent():
        with ag.budget(25):
            await crawler(ag.learned(10))(60)

    assert cut_after(crawler(ag.learned(10, max=30)), 60) == pytest.approx(30)
    assert cut_after(under_a_parent) == pytest.approx(25)
    assert cut_after(crawler(10), 60) == pytest.approx(10)


def test_a_hang_far_from_the_end_does_not_get_the_time_the_work_would_have():
    assert cut_after(crawler(ag.learned(10, max=5000)), 1000, 1.0, 20) == pytest.approx(30)


@pytest.mark.parametrize(
    "report",
    [lambda i: (), lambda i: (0, 100), lambda i: (i,), lambda i: (0, 100 + i), lambda i: (100 + i, 100)],
    ids=["alive", "nothing done", "no end in sight", "only the total grows", "past the total"],
)
def test_reports_of_no_real_progress_earn_nothing(report):
    @ag.step(timeout=ag.learned(10))
    async def tool():
        for i in range(1000):
            ag.heartbeat(*report(i))
            await anyio.sleep(0.3)

    assert cut_after(tool) == pytest.approx(10)


def test_going_over_the_same_ground_again_earns_nothing_more():
    @ag.step(timeout=ag.learned(10))
    async def tool():
        for i in range(1000):
            await anyio.sleep(1)
            ag.heartbeat(1 + i % 3, 100)

    assert cut_after(tool) == pytest.approx(13)


def test_a_second_phase_with_its_own_total_counts():
    @ag.step(timeout=ag.learned(10))
    async def tool():
        for total in (50, 20):
            for done in range(total):
                await anyio.sleep(1)
                ag.heartbeat(done + 1, total)
        return "done"

    assert run(tool) == "done"


@pytest.mark.parametrize("seed", range(20))
def test_whatever_is_reported_the_limit_never_shrinks_or_passes_max(seed):
    rng, limits = random.Random(seed), []
    figures = [None, 0, 1, 2.5, 40, 100, 1e-300, 1e300, float("inf")]

    async def main():
        await warm("stage", count=30)
        with ag.budget(ag.learned(20, max=200), name="stage", optional=True) as stage:
            for _ in range(200):
                ag.heartbeat(rng.choice(figures), rng.choice(figures))
                limits.append(current_scope().seconds)
                assert 0 <= stage.eta.low <= stage.eta.expected <= stage.eta.high
                await anyio.sleep(rng.choice([0, 0.01, 1]))

    run(main)
    assert limits == sorted(limits) and limits[-1] <= 200


def test_progress_may_be_reported_from_a_thread():
    @ag.step(timeout=ag.learned(10))
    async def tool():
        await anyio.sleep(9)
        await asyncio.to_thread(ag.heartbeat, 1, 2)
        await anyio.sleep(9)
        return "done"

    assert run(tool) == "done"


def test_a_total_corrects_an_unknown_size(store):
    @ag.step(timeout=ag.learned(600))
    async def scan(files):
        ag.heartbeat(total=files)
        await anyio.sleep(files / 10)

    async def main():
        await call_each(scan, [round(files) for files in around(100, 150, spread=0.2)])
        await scan(1000)

    run(main)
    assert (rows()[-1].size, rows()[-1].outcome) == (1000, "ok")


def test_a_total_leaves_a_given_size_alone(store):
    run(crawler(ag.learned(10), size=lambda pages: 5000), 3)
    assert rows()[0].size == 5000


@pytest.mark.parametrize("timeout", [ag.learned(100, min=50), 100], ids=["learned sub-steps", "fixed sub-steps"])
def test_slow_sub_steps_extend_the_stage_around_them(timeout):
    part = sleeper("part", timeout=timeout)

    @ag.step(timeout=ag.learned(100))
    async def stage(pace):
        limit = current_scope().seconds
        for _ in range(10):
            await part(pace)
        return limit

    async def main():
        await call_each(stage, around(1, 150, spread=0.05))
        assert await stage(8) < 80

    run(main)


def test_sub_steps_at_their_usual_pace_do_not_keep_an_endless_loop_alive():
    part = sleeper("part", timeout=100)

    @ag.step(timeout=ag.learned(100))
    async def stage(parts):
        for _ in range(parts):
            await part(1)
        return current_scope().seconds

    async def main():
        await call_each(stage, [10] * 150)
        limit = await stage(10)
        with pytest.raises(ag.BudgetExceeded) as caught:
            await stage(10_000)
        assert caught.value.elapsed == pytest.approx(limit, rel=0.1)

    run(main)


def test_the_eta_comes_from_history_and_gives_way_to_the_works_own_pace():
    async def main():
        await warm("stage")
        with ag.budget(ag.learned(600, min=100), name="stage") as stage:
            assert stage.eta.low < stage.eta.expected == pytest.approx(10, rel=0.15)
            await anyio.sleep(4)
            assert stage.eta.expected == pytest.approx(6, rel=0.25)
            for done in range(1, 6):
                ag.heartbeat(done, 10)
                await anyio.sleep(4)
            assert stage.eta.low < stage.eta.expected == pytest.approx(16) and stage.eta.high > 16

    run(main)


def test_the_eta_interval_holds_about_nine_times_in_ten():
    async def main():
        held = []
        for seconds in around(10, 1000, spread=0.4):
            with ag.budget(ag.learned(600, min=600), name="stage") as stage:
                eta = stage.eta
                await anyio.sleep(seconds)
            held.append(eta is not None and eta.low <= seconds <= eta.high)
        assert 0.84 < sum(held[200:]) / 800 < 0.96

    run(main)


def test_there_is_no_eta_without_history_or_progress():
    with ag.budget(ag.learned(60), name="new") as stage:
        assert stage.eta is None


def test_slow_fires_at_twice_the_p95(events):
    async def main():
        await (await warm(timeout=ag.learned(600, min=500)))(100)

    run(main)
    (slow,) = events("slow")
    assert slow.elapsed == pytest.approx(2 * slow.p95) and 10 < slow.p95 < 20


def test_slow_fires_near_the_limit_if_that_comes_first(events):
    run(sleeper(default=10), 9)
    assert [slow.elapsed for slow in events("slow")] == [pytest.approx(8)]


def test_a_steady_tasks_usual_runs_are_not_slow(events):
    async def main():
        await call_each(sleeper(), around(10, 500, spread=0.02))

    run(main)
    assert len(events("slow")) <= 15
