import asyncio
import contextvars
import functools
import gc
import random
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import agentguard as ag
from agentguard._budgets.protocols import Work
from agentguard._history.pools import pool_states
from agentguard._history.writer import history_for
from agentguard._learning import live
from agentguard._runtime.loop import running_loop
from agentguard._scheduling.pool_queue import Ticket
from agentguard.scheduling import Pool
from agentguard.stores import open_store
from tests.scheduling.helpers import nap, timed
from tests.support import (
    eventually,
    on_real_backends,
    on_virtual_backends,
    run_really,
    run_script,
    run_virtually,
    virtual,
)


async def hold(pool, seconds, label=None, log=None, task=None, **options):
    async with pool.slot(task, **options):
        await nap(seconds, label, log)


def is_idle(pool):
    return (pool.in_use, pool.waiting) == (0, 0)


@on_real_backends
def test_steps_scans_and_blocks_share_the_slots(backend):
    pool, inside, peaks = Pool(3), set(), []

    async def work(item):
        inside.add(item)
        peaks.append(len(inside))
        await anyio.sleep(0.002)
        inside.remove(item)

    async def block():
        async with pool.slot():
            await work("block")

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(block)
            group.start_soon(ag.step(work, pool=pool), "step")
            return await ag.scan(ag.step(work), range(30), pool=pool)

    assert run_really(backend, main).complete
    assert (max(peaks), len(peaks), is_idle(pool)) == (3, 32, True)


@virtual
async def test_priority_goes_first_then_the_shortest_then_the_earliest():
    pool, log = Pool(1), []
    waiters = [("holder", 0, 1), ("low", -1, 0.1), ("long", 0, 9), ("short", 0, 1), ("short too", 0, 0.99)]
    waiters += [("high", 1, 9), ("higher", 2, 20)]
    await asyncio.gather(*(hold(pool, 1, label, log, priority=rank, expected=time) for label, rank, time in waiters))
    assert log == ["holder", "higher", "high", "short", "short too", "long", "low"]


@virtual
async def test_the_order_is_learned_and_waiting_is_not_part_of_it():
    pool, log = Pool(1), []
    slow = ag.step(nap, name="slow", pool=pool)
    for _ in range(2):
        log.clear()
        await asyncio.gather(hold(pool, 30), slow(5, "slow", log), hold(pool, 1, "quick", log, "quick"))
    assert log == ["quick", "slow"]
    assert [live.forecast(Work(task)).p50 for task in ("quick", "slow")] == pytest.approx([1, 5], rel=0.3)


@virtual
async def test_tenants_of_one_priority_take_turns_whatever_the_length_of_their_work():
    pool, log = Pool(1), []
    step = ag.step(nap, pool=pool, tenant=lambda seconds, tenant, log: tenant)
    big = asyncio.gather(*(step(1, "big", log) for _ in range(6)))
    await anyio.sleep(1.5)
    small = [hold(pool, 5, tenant, log, tenant=tenant, expected=5) for tenant in ("a", "b", "a")]
    await asyncio.gather(big, *small, hold(pool, 1, "urgent", log, tenant="big", priority=1))
    assert log == ["big", "big", "urgent", "a", "b", "big", "a", "big", "big", "big"]


@on_virtual_backends
def test_a_rate_spaces_the_starts_in_the_order_of_the_queue(backend):
    pool, starts = Pool(10, rate=(2, 60)), []

    async def call(label, priority):
        async with pool.slot(priority=priority):
            starts.append((label, round(anyio.current_time() - began)))

    async def main():
        nonlocal began
        began = anyio.current_time()
        async with anyio.create_task_group() as group:
            for _ in range(4):
                group.start_soon(call, "usual", 0)
            await anyio.sleep(30)
            assert pool.expected_wait() == 90
            group.start_soon(call, "urgent", 1)

    for _ in range(2):  # The second loop's clock starts afresh.
        began = starts.clear()
        run_virtually(backend, main)
        assert sorted(starts) == [("urgent", 60), ("usual", 0), ("usual", 0), ("usual", 60), ("usual", 120)]


@virtual
async def test_a_call_on_a_lent_slot_counts_against_the_rate():
    pool = Pool(1, rate=(1, 10))
    async with pool.slot():
        assert (await timed(asyncio.gather(hold(pool, 1), hold(pool, 1))))[1] == pytest.approx(21)


def test_a_rate_holds_across_loops_and_outlives_the_loop_that_first_waited_for_it():
    pool, starts = Pool(8, rate=(2, 0.1)), []

    async def main(calls):
        with anyio.move_on_after(30 if calls else 0.01):
            for _ in range(calls or 3):
                async with pool.slot():
                    starts.append(time.monotonic())

    run_really("asyncio", functools.partial(main, 0))
    with ThreadPoolExecutor() as threads:
        list(threads.map(run_really, ["asyncio", "uvloop", "trio"], [functools.partial(main, 2)] * 3))
    assert len(starts) >= 8 and starts[-1] - starts[0] > 0.29


def test_history_shows_the_waiting_line_and_the_calls_that_expired_in_it():
    pool, store = Pool(1, name="gpus"), open_store()
    step = ag.step(nap, pool=pool)

    async def main():
        calls = [asyncio.create_task(step(600)) for _ in range(3)]
        await asyncio.to_thread(eventually, lambda: [each.waiting for each in pool_states(store)] == [2])
        with pytest.raises(ag.BudgetExceeded), ag.budget(0.01):
            await step(1)
        for call in calls[::-1]:
            call.cancel()

    asyncio.run(main())
    history_for(store).flush()
    assert [row.pool for row in history_for(store).recent(10) if row.cause == "pool"] == ["gpus"]


def test_blocking_code_waits_for_a_slot_within_its_budget():
    pool = Pool(1)

    def use(seconds):
        with ag.budget(seconds), pool.slot():
            return pool.in_use

    with ThreadPoolExecutor() as threads:
        with pool.slot():
            with pytest.raises(ag.BudgetExceeded):
                contextvars.Context().run(use, 0.01)
            waiter = threads.submit(contextvars.Context().run, use, 60)
            eventually(lambda: pool.waiting)
            assert use(60) == 1  # On the slot that this thread holds.
        assert (waiter.result(), is_idle(pool)) == (1, True)


def test_a_forked_child_has_none_of_its_parents_holders():
    source = """
        import asyncio, os, threading
        from agentguard.scheduling import Pool
        pool, taken = Pool(1), threading.Event()
        async def hold(seconds):
            async with pool.slot():
                taken.set()
                await asyncio.sleep(seconds)
        threading.Thread(target=asyncio.run, args=[hold(600)], daemon=True).start()
        taken.wait()
        if os.fork() == 0:
            asyncio.run(asyncio.wait_for(hold(0), 20))
            print("served", flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_script(source) == (0, "served\n")


@pytest.mark.parametrize("options", [{"expected": 50}, {"expected": 1, "priority": -5}])
@virtual
async def test_nothing_starves(options):
    pool = Pool(1, ageing=30)

    async def flood():
        while True:
            await hold(pool, 1, expected=1, priority=1)

    floods = [asyncio.create_task(flood()) for _ in range(3)]
    await anyio.sleep(0.5)
    assert 30 < (await timed(hold(pool, 0, **options)))[1] < 32
    for task in floods:
        task.cancel()


@virtual
async def test_an_aged_backlog_does_not_hold_up_urgent_work():
    pool = Pool(2, ageing=5)
    backlog = asyncio.gather(*(hold(pool, 1, expected=1) for _ in range(400)))
    await anyio.sleep(50)
    assert (await timed(hold(pool, 0, priority=1)))[1] <= 2
    await backlog


@virtual
async def test_reserved_slots_are_for_high_priority_only():
    pool = Pool(3, reserved=1)
    ordinary = asyncio.gather(*(hold(pool, 10) for _ in range(4)))
    await anyio.sleep(1)
    assert (pool.in_use, pool.waiting, (await timed(hold(pool, 0, priority=1)))[1]) == (2, 2, 0)
    await ordinary


@pytest.mark.parametrize(("priority", "slots"), [(0, 4), (-1, 2)])
@virtual
async def test_a_deep_queue_is_load_under_which_low_priority_gets_fewer_slots(priority, slots):
    pool = Pool(4)
    work = asyncio.gather(*(hold(pool, 1, priority=priority) for _ in range(200)))
    await anyio.sleep(2.5)
    assert (pool.in_use, live.load() > 0.95) == (slots, True)
    await work
    assert live.load() == 0


def test_low_priority_gets_its_slots_back_when_the_load_falls(monkeypatch):
    pool, load = Pool(2), [1.0]
    monkeypatch.setattr(live, "load", lambda: load[0])

    async def main():
        async with pool.slot(priority=-1):
            other = asyncio.create_task(hold(pool, 0, priority=-1), context=outside)
            await anyio.sleep(0.01)
            assert pool.waiting == 1
            load[0] = 0.0
            await asyncio.wait_for(other, 30)

    outside = contextvars.copy_context()
    asyncio.run(main())


@on_virtual_backends
def test_waiting_counts_against_the_budget_but_not_the_step(backend):
    pool = Pool(1)
    step = ag.step(nap, timeout=2, pool=pool)

    async def main():
        async with anyio.create_task_group() as group:
            group.start_soon(hold, pool, 100)
            await anyio.sleep(1)
            for wait in (lambda: step(1), lambda: hold(pool, 1)):
                with pytest.raises(ag.BudgetExceeded, match="outer"), ag.budget(30, name="outer"):
                    await wait()
                assert pool.waiting == 0
            return await step(1, "done")

    assert (run_virtually(backend, main), is_idle(pool)) == ("done", True)


@virtual
async def test_a_loose_task_waits_no_longer_than_its_inherited_deadline():
    pool = Pool(1)
    holder = asyncio.create_task(hold(pool, 100))
    with ag.budget(5):
        waiter = asyncio.create_task(hold(pool, 1))
    with pytest.raises(ag.BudgetExceeded):
        await waiter
    assert anyio.current_time() == pytest.approx(5)
    await holder


@pytest.mark.parametrize("cancel_first", [True, False])
@virtual
async def test_a_grant_that_races_a_cancellation_goes_to_the_next(cancel_first):
    pool, log = Pool(1), []
    ticket = await asyncio.create_task(pool.acquire(Work("")))
    first, second = (asyncio.create_task(hold(pool, 1, label, log)) for label in ("first", "second"))
    await anyio.sleep(1)
    if cancel_first:
        first.cancel()
    pool.release(ticket)
    first.cancel()
    await second
    pool.release(ticket)
    assert (log, is_idle(pool)) == (["second"], True)


@virtual
async def test_waiters_that_left_are_let_go_while_the_pool_stays_full():
    pool = Pool(1)
    holder = asyncio.create_task(hold(pool, 100))
    waiters = [asyncio.create_task(hold(pool, 1)) for _ in range(100)]
    await anyio.sleep(1)
    left = weakref.WeakSet(each for each in gc.get_objects() if type(each) is Ticket and each.loop is running_loop())
    assert len(left) == 101
    for waiter in waiters:
        waiter.cancel()
    await asyncio.wait(waiters)
    del waiters, waiter
    await anyio.sleep(1)
    gc.collect()
    assert len(left) == 1
    await holder


@on_virtual_backends
def test_a_holder_lends_its_slot_to_the_steps_inside_it(backend):
    pool, leaves, peaks = Pool(2), [], []

    @ag.step(pool=pool)
    async def tree(depth):
        if depth:
            return sum(value for _, value in (await ag.scan(tree, [depth - 1] * 3)).done)
        leaves.append(None)
        peaks.append(len(leaves))
        await anyio.sleep(1)
        leaves.pop()
        return 1

    async def main():
        with ag.budget(1000):
            return (await ag.scan(tree, [2, 2, 2])).done

    assert run_virtually(backend, main) == [(2, 9)] * 3
    assert (max(peaks), is_idle(pool)) == (2, True)


@virtual
async def test_a_lent_slot_is_in_use_until_its_borrower_ends():
    pool = Pool(1)
    async with pool.slot():
        async with pool.slot():
            children = [asyncio.create_task(hold(pool, 10)) for _ in range(2)]
            await anyio.sleep(1)
        await children[1]  # It now borrows from the outer holder.
        late = asyncio.create_task(hold(pool, 10))
        await anyio.sleep(1)
    assert (await timed(hold(pool, 0)))[1] == pytest.approx(9)
    await late
    assert is_idle(pool)


def test_threads_with_their_own_loops_share_a_pool():
    pool, inside, peaks = Pool(2), [], []

    async def main():
        for _ in range(30):
            async with pool.slot():
                inside.append(None)
                peaks.append(len(inside))
                await anyio.sleep(0.001)
                inside.pop()

    for backend in ("asyncio", "asyncio", "uvloop", "trio"):
        threading.Thread(target=run_really, args=(backend, main), daemon=True).start()
    eventually(lambda: len(peaks) == 120 and is_idle(pool))
    assert max(peaks) <= 2


@pytest.mark.parametrize("seed", range(20))
@on_virtual_backends
def test_random_use_never_loses_a_slot_or_hangs(backend, seed):
    rng = random.Random(seed)
    rate = rng.choice([None, (3, 2)])
    pool = Pool(rng.randint(2, 4), reserved=rng.randint(0, 1), ageing=rng.choice([0, 2, 60]), rate=rate)

    async def use(depth):
        await anyio.sleep(rng.randint(0, 3))
        with anyio.move_on_after(rng.choice([0, 1, 2, 3, 5, None])):  # Whole seconds, so that they tie with grants.
            async with (
                pool.slot(priority=rng.randint(-1, 1), expected=rng.random(), tenant=rng.choice("abc")),
                anyio.create_task_group() as inner,
            ):
                assert 0 < pool.in_use <= pool.slots
                for _ in range(rng.randint(0, depth)):
                    inner.start_soon(use, depth - 1)
                await anyio.sleep(rng.randint(0, 2))

    async def main():
        with anyio.fail_after(10_000):
            async with anyio.create_task_group() as group:
                for _ in range(30):
                    group.start_soon(use, 3)

    run_virtually(backend, main)
    assert is_idle(pool)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slots": 0}, "slots"),
        ({"slots": 2, "reserved": 2}, "reserved"),
        ({"slots": 1, "ageing": -1}, "ageing"),
        ({"slots": 1, "rate": (0, 1)}, "rate's calls"),
        ({"slots": 1, "rate": (1, float("nan"))}, "rate's seconds"),
        ({"slots": 1, "rate": 5}, "rate must be a pair"),
        ({"slots": 1, "store": "memory://"}, "needs a name"),
    ],
)
def test_a_bad_option_is_refused_at_once(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Pool(**options)


@virtual
async def test_a_scan_gives_its_pool_to_a_partial_and_never_strips_a_decorator():
    step = ag.step(nap)
    result, seconds = await timed(ag.scan(functools.partial(step, 1), ["a", "b"], pool=Pool(1)))
    assert (result.done, seconds) == ([("a", "a"), ("b", "b")], pytest.approx(2))
    with pytest.raises(TypeError, match="give the pool to the @step"):
        await ag.scan(functools.wraps(step)(lambda item: step(item)), [1], pool=Pool(1))
