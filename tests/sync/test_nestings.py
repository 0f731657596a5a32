"""Seeded random nestings of the ways to hand work on, between blocking code and every kind of event loop."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import anyio
import pytest

import agentguard as ag
from agentguard import sync
from agentguard.scheduling import Pool
from tests.support import run_really

ONCE = {"idempotent": True, "attempts": 1, "key": lambda *_: "the only call"}


def only_value(result):
    if result.failed:
        raise result.failed[0][1]
    if result.pending:
        sync.sleep(60)  # A scan stops at the deadline, and leaves the rest to its caller.
    return result.done[0][1]


async def in_scan(inner):
    return only_value(await ag.scan(ag.step(call_async, **ONCE), [inner], reserve=0))


async def in_stream(inner):
    async def stream(inner):
        yield await inner()

    return [item async for item in ag.step(stream, **ONCE)(inner)].pop()


def in_generator(inner):
    def generator(inner):
        yield inner()

    return list(sync.step(generator, **ONCE)(inner)).pop()


def in_thread_pool(inner):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(inner).result()


async def call_async(inner):
    return await inner()


def call(inner):
    return inner()


# For the style of the caller, each way with the style of what it calls.
WAYS = {
    "async": [
        (ag.step(call_async, **ONCE), "async"),
        (ag.step(call_async, isolate="task", **ONCE), "async"),
        (lambda inner: ag.step(call_async, pool=Pool(1), **ONCE)(inner), "async"),
        (in_scan, "async"),
        (in_stream, "async"),
        (ag.step(call, **ONCE), "blocking"),
        (anyio.to_thread.run_sync, "blocking"),
    ],
    "blocking": [
        (sync.step(call, **ONCE), "blocking"),
        (lambda inner: only_value(sync.scan(sync.step(call, **ONCE), [inner], reserve=0)), "blocking"),
        (in_generator, "blocking"),
        (in_thread_pool, "blocking"),
        (sync.step(call_async, **ONCE), "async"),
        (lambda inner: asyncio.run(call_async(inner)), "async"),
        *((partial(run_really, backend), "async") for backend in ("asyncio", "uvloop", "trio")),
    ],
}


def nesting(chance, innermost, style="blocking", depth=4):
    """``innermost`` as a step inside random ways."""
    if not depth:
        return (ag if style == "async" else sync).step(innermost, idempotent=False)
    way, inner_style = chance.choice(WAYS[style])
    return partial(way, nesting(chance, innermost, inner_style, depth - 1))


@pytest.mark.parametrize("seed", range(60))
def test_the_budget_and_the_run_reach_the_innermost_call(seed):
    times_left = []

    def effect():
        ag.spend(tokens=5)
        times_left.append(ag.remaining())
        return "made"

    program = nesting(random.Random(seed), effect)
    for _ in range(2):
        with ag.resumable("run"), ag.budget(500, tokens=100) as scope:
            assert program() == "made"
        assert scope.spent.tokens == 5
    assert len(times_left) == 1 and 300 < times_left[0] <= 500


@pytest.mark.parametrize("seed", range(60, 90))
def test_a_hang_in_the_innermost_call_is_the_outermost_budgets_expiry(seed):
    program = nesting(random.Random(seed), lambda: sync.sleep(600))
    with pytest.raises(ag.BudgetExceeded) as caught, ag.budget(0.05, name="outermost"):
        program()
    assert caught.value.path == "outermost"
