import asyncio
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

import agentguard as ag
from agentguard_celery import RemoteError
from agentguard_celery.stops import Stops
from tests.support import eventually, run_really


def test_a_task_continues_the_budget_and_trace_with_queue_time_charged_despite_a_skewed_clock(deploy, spans):
    with deploy() as tasks:
        with ag.budget(0.2) as short:
            late = tasks.look.delay()
        with ag.budget(100, name="caller"):
            chained = (tasks.look.s() | tasks.look.s()).delay()
        unlimited = tasks.look.delay()
        eventually(lambda: short.remaining == 0)
        tasks.start_worker(TEST_CLOCK_AHEAD="3600")
        left, traceparent = chained.get(60)
        assert 30 < left < 99.8
        assert int(traceparent.split("-")[1], 16) == spans()[0].context.trace_id
        assert unlimited.get(60) == [float("inf"), None]
        with pytest.raises(ag.BudgetExceeded):
            late.get(60)
        assert tasks.log() == ["look"] * 3


@pytest.mark.parametrize("name", ["order", "blocking_order"])
def test_a_redelivered_task_resumes(tasks, name):
    assert getattr(tasks, name).delay().get(60) == "shipped"
    assert tasks.log() == ["pay", "crash"]


def test_a_remote_step_passes_on_errors_and_is_stopped_at_the_deadline(tasks, monkeypatch):
    # The caller's request to stop would race with the worker's own deadline, which is what is tested here.
    monkeypatch.setattr(Stops, "request", lambda stops, keys: None)
    misbehave = tasks.guard.remote(tasks.misbehave)

    async def main():
        with pytest.raises(RemoteError, match="Peculiar: odd"):
            await misbehave("raise")
        with pytest.raises(RemoteError, match="Ignore"):
            await misbehave("ignore")
        with pytest.raises(ag.BudgetExceeded) as caught, ag.budget(1, name="caller"):
            await misbehave("hang")
        assert caught.value.path == "caller"

    asyncio.run(main())
    eventually(lambda: any(line.startswith("failure BudgetExceeded") for line in tasks.log()))
    assert {"stopped", "failure Peculiar('odd')"} <= set(tasks.log())


def test_a_cancelled_caller_stops_the_worker(tasks):
    async def main():
        call = asyncio.create_task(tasks.guard.remote(tasks.misbehave)("hang"))
        await asyncio.to_thread(eventually, lambda: "started" in tasks.log())
        call.cancel()
        await asyncio.wait([call])

    asyncio.run(main())
    eventually(lambda: tasks.log() == ["started", "stopped"])


def test_a_call_that_was_stopped_is_not_retried(deploy):
    async def main():
        call = asyncio.create_task(tasks.guard.remote(tasks.never_give_up)())
        await asyncio.to_thread(eventually, lambda: "started" in tasks.log())
        call.cancel()
        await asyncio.wait([call])

    with deploy() as tasks:
        tasks.start_worker("-P", "solo")
        asyncio.run(main())
        eventually(lambda: "retried" in tasks.log())
        tasks.look.delay().get(60)
        assert tasks.log() == ["started", "retried", "look"]


def test_a_call_that_is_cancelled_in_the_queue_never_starts(deploy):
    async def main():
        call = asyncio.create_task(tasks.guard.remote(tasks.misbehave)("hang"))
        await asyncio.to_thread(eventually, lambda: redis.Redis.from_url(tasks.URL).llen(str(tasks.FOLDER)))
        call.cancel()
        await asyncio.wait([call])

    with deploy() as tasks:
        asyncio.run(main())
        tasks.start_worker("-P", "solo")
        tasks.look.delay().get(60)
        assert tasks.log() == ["look"]


@pytest.mark.parametrize("whose", ["the caller's", "the worker's"])
def test_cancelling_a_run_stops_both_sides(tasks, whose):
    async def call():
        async with ag.resumable("caller"):
            await tasks.guard.remote(tasks.misbehave)("hang")

    async def main():
        calling = asyncio.create_task(call())
        await asyncio.to_thread(eventually, lambda: "started" in tasks.log())
        if whose == "the caller's":
            ag.runs.cancel("caller")
        else:
            ag.runs.cancel(ag.runs.list_runs(state="running", store=tasks.URL)[0].run_id, store=tasks.URL)
        with pytest.raises(ag.RunCancelled):
            await calling

    asyncio.run(main())
    eventually(lambda: "stopped" in tasks.log() and (whose == "the caller's" or len(tasks.log()) == 3))


@pytest.mark.parametrize("remote", [False, True])
def test_a_parked_task_holds_no_worker_and_goes_on_after_its_signal(tasks, remote):
    def approve():
        [run] = eventually(lambda: [r for r in ag.runs.list_runs(state="waiting", store=tasks.URL) if not r.owner])
        ag.runs.signal(run.run_id, "approval", "granted", store=tasks.URL)

    with ThreadPoolExecutor() as threads:
        threads.submit(approve)
        answer = asyncio.run(tasks.guard.remote(tasks.approve)()) if remote else tasks.approve.delay().get(60)
    assert (answer, len(tasks.log())) == ("granted", 1)


def test_heartbeats_keep_the_caller_waiting_and_bring_progress_and_partial_results(tasks):
    async def main():
        with pytest.raises(ag.BudgetExceeded) as caught, ag.budget(60, idle=1.5):
            await tasks.guard.remote(tasks.crawl)(30, 20)
        return caught.value

    error = asyncio.run(main())
    assert (error.reason, error.partial) == ("idle", ("page", 20))


def test_a_remote_call_spends_within_a_share_of_the_callers_cap_over_all_its_retries(tasks):
    buy = tasks.guard.remote(tasks.buy)

    async def main():
        with ag.budget(dollars=7) as scope:
            assert (await buy(2), scope.spent.dollars) == ("bought", 2)
            with pytest.raises(ag.SpendExceeded) as caught:
                await buy(3)
            assert (caught.value.unit, caught.value.limit, scope.spent.dollars) == ("dollars", 2.5, 4)

    asyncio.run(main())


def test_spending_that_cannot_come_back_is_warned_of_once(tasks, caplog):
    tasks.buy.delay(1).get(60)
    with ag.budget(dollars=7):
        assert [tasks.buy.delay(1).get(60) for _ in range(2)] == ["bought"] * 2
    assert caplog.text.count("Celery task 'buy', sent without guard.remote(), reports no spending") == 1


@pytest.mark.parametrize("backend", ["rpc://", "db+sqlite:///{}/results.db", "file://{}"])
def test_remote_calls_work_on_other_result_backends(deploy, backend, tmp_path):
    with deploy(backend.format(tmp_path)) as tasks:
        tasks.start_worker("-P", "solo")

        async def main():
            with ag.budget(90):
                return await ag.scan(tasks.guard.remote(tasks.square_task), range(16))

        result = run_really("trio", main)
        assert [square.root for _, square in result.done] == [*range(13), 14, 15]
        assert repr(result.failed) == "[(13, ValueError('unlucky'))]"


def test_a_scan_on_two_workers_one_killed_midway_equals_one_on_this_machine(deploy, tmp_path):
    async def kill_whoever_has_item_ten():
        while not (lines := [line for line in tasks.log() if line.startswith("square 10 ")]):
            await asyncio.sleep(0.02)
        os.killpg(int(lines[0].split()[2]), signal.SIGKILL)
        (tmp_path / "hang").unlink()

    async def spread():
        killer = asyncio.create_task(kill_whoever_has_item_ten())
        async with ag.resumable("squares"), ag.budget(120):
            result = await ag.scan(tasks.guard.remote(tasks.square_task), range(40))
        await killer
        return result

    with deploy() as tasks:
        tasks.start_worker(), tasks.start_worker()
        (tmp_path / "hang").touch()
        there = asyncio.run(spread())
    assert sum(line.startswith("square 10 ") for line in tasks.log()) == 2
    here = asyncio.run(ag.scan(tasks.square, range(40)))
    assert (there.done, there.pending, len(there.done)) == (here.done, [], 39)
    assert repr(there.failed) == repr(here.failed)
