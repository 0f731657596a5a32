import asyncio
import inspect
import math

import anyio
import pytest
from opentelemetry import trace

import agentguard as ag
from tests.support import on_virtual_backends, run_virtually, virtual


async def ticks(*pauses):
    for index, pause in enumerate(pauses):
        await anyio.sleep(pause)
        yield index


async def collect(stream, items=None):
    items = [] if items is None else items
    async for item in stream:
        items.append(item)
    return items


@on_virtual_backends
@pytest.mark.parametrize(
    ("pauses", "items", "reason", "limit"),
    [([9], [], "idle", 5), ([4, 1, 3], [0, 1], "idle", 2), ([4, *[1.5] * 9], [0, 1, 2, 3], "deadline", 9)],
)
def test_limits_on_the_first_item_between_items_and_in_total(backend, pauses, items, reason, limit):
    stream, seen = ag.step(ticks, first_item=5, idle=2, timeout=9), []
    assert inspect.isasyncgenfunction(stream)
    with pytest.raises(ag.BudgetExceeded) as caught:
        run_virtually(backend, lambda: collect(stream(*pauses), seen))
    assert (seen, caught.value.reason, caught.value.limit) == (items, reason, limit)


@virtual
async def test_keep_alives_pass_the_idle_limit_and_meet_the_total():
    @ag.step(idle=1, timeout=10)
    async def alive():
        while True:
            await anyio.sleep(0.5)
            ag.heartbeat()
        yield

    with pytest.raises(ag.BudgetExceeded) as caught:
        await collect(alive())
    assert (caught.value.reason, anyio.current_time()) == ("deadline", 10)


@virtual
async def test_a_slow_consumer_is_not_idleness_and_sees_no_deadline_or_span(spans):
    async for _ in ag.step(ticks, idle=1, timeout=60)(0, 0, 0):
        assert ag.remaining() == anyio.current_effective_deadline() == math.inf
        assert not trace.get_current_span().is_recording()
        await anyio.sleep(5)
    assert [span.attributes["agentguard.outcome"] for span in spans()] == ["ok"]


@virtual
async def test_a_stream_left_early_can_be_closed_by_another_task(spans):
    closed = []

    @ag.step(timeout=5)
    async def endless():
        try:
            while True:
                yield 1
        finally:
            await anyio.sleep(0.1)
            closed.append(True)

    stream = endless()
    async for _ in stream:
        break
    await asyncio.create_task(stream.aclose())
    await anyio.sleep(60)
    (span,) = spans()
    assert closed == [True]
    assert span.status.status_code is trace.StatusCode.UNSET


@on_virtual_backends
def test_a_scope_held_across_a_yield_does_not_reach_the_consumer(backend):
    @ag.step
    async def guarded():
        with ag.budget(1, optional=True):
            yield "first"
            yield "never"
        yield "after"

    async def main():
        items = []
        async for item in guarded():
            items.append(item)
            await anyio.sleep(5)
        return items

    assert run_virtually(backend, main) == ["first", "after"]


@virtual
async def test_the_consumers_budget_ends_the_generator():
    with pytest.raises(ag.BudgetExceeded) as caught, ag.budget(3, name="run"):
        await collect(ag.step(ticks)(1, 60))
    assert (caught.value.path, anyio.current_time(), len(asyncio.all_tasks())) == ("run", 3, 1)


@virtual
async def test_a_stream_is_retried_only_before_its_first_item_and_then_falls_back():
    calls = []

    @ag.step(idempotent=True, fallback=lambda error: iter("yz"))
    async def flaky():
        calls.append(1)
        if len(calls) > 1:
            yield "x"
        raise ConnectionError

    assert (await collect(flaky()), len(calls)) == (["x", "y", "z"], 2)


@virtual
async def test_a_finished_stream_replays():
    stream = ag.step(ticks, idempotent=True)
    for _ in range(2):
        async with ag.resumable("stream"):
            assert await collect(stream(1, 1)) == [0, 1]
    assert anyio.current_time() == 2
