"""Retries, fallbacks, scans, streams and deadlines, where they meet a run."""

import asyncio
import sqlite3
import time
from contextlib import closing, nullcontext, suppress

import anyio
import pytest

import agentguard as ag
from agentguard.scheduling import Pool
from tests.runs.test_resume import counted
from tests.support import virtual


@pytest.mark.parametrize("in_run", [False, True])
@virtual
async def test_a_task_left_over_from_a_failed_attempt_starts_no_effect(in_run):
    pay, payments = counted(lambda: None, idempotent=False)
    pauses = [0, 10]

    async def quote_then_pay(pause):
        await anyio.sleep(pause)
        await pay()

    @ag.step(idempotent=True)
    async def order():
        task = asyncio.create_task(quote_then_pay(pauses.pop()))
        tasks.append(task)
        if pauses:
            raise ConnectionError
        await task

    tasks = []
    async with ag.resumable("run") if in_run else nullcontext():
        await order()
        with pytest.raises(RuntimeError, match="left over"):
            await tasks[0]
    assert len(payments) == 1


@virtual
async def test_an_effect_that_was_waiting_for_a_slot_is_not_repeated_by_a_retry():
    pool, errors = Pool(1), [ConnectionError()]
    pay, payments = counted(lambda: None, idempotent=False, pool=pool)

    async def look_up():
        if errors:
            raise errors.pop()

    @ag.step(idempotent=True)
    async def order():
        await asyncio.gather(pay(), look_up())

    async with ag.resumable("run"):
        await asyncio.gather(ag.step(anyio.sleep, idempotent=True, pool=pool)(5), order())
    assert len(payments) == 1


@virtual
async def test_a_timestamp_is_noticed_in_a_scanned_effect_and_in_a_fallbacks():
    pay, payments = counted(lambda item, stamp: None, idempotent=False)
    probe = ag.step(anyio.sleep, timeout=1, idempotent=True, attempts=1, fallback=lambda error, stamp: pay(0, 0))
    async with ag.resumable("run"):
        await ag.scan(lambda item: pay(item, 1000), [1, 2])
        await probe(1000)
    async with ag.resumable("run"):
        result = await ag.scan(lambda item: pay(item, 2000), [1, 2, 3])
        with pytest.raises(ag.CheckpointError, match="diverged"):
            await probe(2000)
    assert [item for item, _ in result.failed] == [1, 2]
    assert [item for item, _ in payments] == [1, 2, 0, 3]


@virtual
async def test_every_argument_counts_whatever_its_name():
    @ag.step(idempotent=True)
    async def render(cls, name, /, **fields):
        return cls, name

    for arguments in [("cat", "hello"), ("dog", "hello"), ("dog", "bye")]:
        async with ag.resumable("run"):
            assert await render(*arguments, name="x") == arguments


@virtual
async def test_a_step_can_be_a_fallback():
    @ag.step(idempotent=True)
    async def cheap(error, seconds):
        return "cheap"

    async with ag.resumable("run"):
        assert await ag.step(anyio.sleep, timeout=1, fallback=cheap)(5) == "cheap"


@pytest.mark.parametrize("how", ["streamed", "in a nested run"])
@virtual
async def test_a_fallbacks_value_that_was_sent_replays(how):
    pauses = [0, 60]
    send, sent = counted(lambda text: None, idempotent=False)
    options = {"idempotent": True, "attempts": 1, "timeout": 5, "fallback": lambda error: "template"}

    async def report():
        await anyio.sleep(pauses.pop())
        return "real"

    async def stream():
        yield await report()

    for _ in range(2):
        async with ag.resumable("run"):
            if how == "streamed":
                async for text in ag.step(stream, **options)():
                    await send(text)
            else:
                text = await ag.step(report, **options)()
                async with ag.resumable("inner"):
                    await send(text)
    assert sent == [("template",)]


@virtual
async def test_an_effect_called_wrongly_has_not_started():
    @ag.step
    async def pay(account, amount):
        return amount

    async with ag.resumable("run"):
        with pytest.raises(TypeError, match="amount"):
            await pay("a")
    async with ag.resumable("run"):
        assert await pay("a", 5) == 5


@virtual
async def test_a_scan_knows_of_a_cut_effect_behind_a_budget_and_goes_on_past_that_budgets_expiry():
    pay = ag.step(anyio.sleep, idempotent=False)

    async def handle(limit):
        with ag.budget(limit):
            await pay(100 + limit)

    async with ag.resumable("run"), ag.budget(10):
        result = await ag.scan(handle, [1, 500], concurrency=1)
    assert [type(error) for _, error in result.failed] == [ag.BudgetExceeded, ag.OutcomeUnknown]


def test_a_locked_store_does_not_hold_the_caller():
    async def main():
        with closing(sqlite3.connect("locked.db", isolation_level=None)) as other:
            with pytest.raises(ag.BudgetExceeded), ag.budget(2):
                async with ag.resumable("run", store="sqlite:///locked.db"):
                    other.execute("BEGIN IMMEDIATE")
                    await counted(list)[0]()
            assert other.in_transaction  # It left while the store was still locked.

    asyncio.run(main())


@virtual
async def test_leaving_a_run_after_the_deadline_keeps_the_users_error():
    with pytest.raises(ValueError, match="real bug"), ag.budget(1, optional=True):
        async with ag.resumable("run"):
            with suppress(asyncio.CancelledError):
                await anyio.sleep(5)
            raise ValueError("a real bug")


@pytest.mark.parametrize("saved_first", [False, True])
def test_leaving_a_run_after_the_deadline_keeps_a_late_result(saved_first):
    async def main():
        with ag.budget(1):
            async with ag.resumable("run", store="memory://late"):
                if saved_first:  # The store's answer and the deadline then reach the loop in one turn.
                    asyncio.get_running_loop().call_soon(time.sleep, 1)
                else:
                    time.sleep(1)
                return "done"

    assert asyncio.run(main()) == "done"
