"""Pools that are shared through a store. Two objects of one name share as two processes do."""

import asyncio
import contextvars
import itertools
import random
import time
from pathlib import Path

import anyio
import pytest

import agentguard as ag
from agentguard._scheduling.shared_state import LEASE, RECOVERY, Claim, SharedState, Want
from agentguard.scheduling import Pool
from agentguard.stores import open_store
from tests.stores import servers
from tests.stores.servers import free_port, postgres_url, redis_url  # noqa: F401
from tests.support import eventually, on_real_backends, run_really, start_script

HOLDER = """
    import asyncio, os, sys, time
    from agentguard.scheduling import Pool

    pool = Pool(3, name="gpus", store=sys.argv[1], rate=(20, 0.25))
    log = os.open("log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    async def work():
        while True:
            async with pool.slot():
                os.write(log, f"{time.monotonic()} {os.getpid()} 1\\n".encode())
                await asyncio.sleep(0.02)
                os.write(log, f"{time.monotonic()} {os.getpid()} -1\\n".encode())

    async def main():
        await asyncio.gather(work(), work())

    asyncio.run(main())
"""


@pytest.fixture(params=["sqlite", "redis", "postgres"])
def url(request):
    return "sqlite:///shared.db" if request.param == "sqlite" else request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def twins(request):
    return lambda *args, **options: [
        Pool(*args, name=request.node.name, store="memory://pools", **options) for _ in range(2)
    ]


async def hold(pool, seconds=0, log=None, label=None, **options):
    async with pool.slot(**options):
        if log is not None:
            log.append(label)
        await anyio.sleep(seconds)


def logged():
    lines = Path("log").read_text().splitlines() if Path("log").exists() else []
    return [(float(at), int(pid), int(change)) for at, pid, change in map(str.split, lines)]


def test_processes_that_are_killed_at_random_never_pass_the_slots_or_the_rate(url):
    rng, killed_at = random.Random(1), {}
    first = start_script(HOLDER, url)
    processes = [first, *(type(first)(first.args) for _ in range(7))]
    try:
        eventually(lambda: len({pid for _, pid, _ in logged()}) == 8)
        for process in rng.sample(processes, 6):
            count = len(logged())
            eventually(lambda: len(logged()) > count + 20 and logged()[-1][1:] == (process.pid, 1))  # noqa: B023
            killed_at[process.pid] = time.monotonic()
            process.kill()
        count = len(logged())
        eventually(lambda: len(logged()) > count + 40)
    finally:
        for process in processes:
            process.kill()
            process.communicate()
    held = dict.fromkeys((process.pid for process in processes), 0)
    peaks = []
    for at, pid, change in sorted(logged()):
        held[pid] += change
        peaks.append(sum(count for each, count in held.items() if at < killed_at.get(each, at + 1)))
    starts = sorted(at for at, _, change in logged() if change == 1)
    assert max(peaks) == 3
    assert min(later - earlier for earlier, later in zip(starts, starts[20:], strict=False)) >= 0.25


def test_a_store_tells_its_watchers_of_a_swap_and_refuses_a_stale_one(url):
    limits, name = open_store(url).shared_limits(), "it's a/näme %s"
    assert limits.read(name) == (None, pytest.approx(time.time(), abs=60))
    changes = limits.watch(name)
    assert next(changes)
    assert limits.swap(name, None, b"one", announce=True) and next(changes)
    assert not limits.swap(name, None, b"two", announce=True)
    assert not limits.swap(name, b"stale", b"two", announce=True)
    assert limits.swap(name, b"one", b"two", announce=False) and limits.read(name).data == b"two"
    changes.close()


@on_real_backends
def test_steps_in_two_pools_of_one_name_share_the_slots(twins, backend):
    inside, peaks = set(), []

    async def work(item):
        inside.add(item)
        peaks.append(len(inside))
        await anyio.sleep(0.01)
        inside.remove(item)

    async def main():
        async with anyio.create_task_group() as group:
            for pool, items in zip(twins(3), (range(10), range(10, 20)), strict=True):
                group.start_soon(ag.scan, ag.step(work, pool=pool), items)

    run_really(backend, main)
    assert (max(peaks), len(peaks)) == (3, 20)


def test_priority_and_turns_hold_across_processes(twins):
    (here, there), log = twins(1), []
    limits = open_store("memory://pools").shared_limits()

    def wants():
        return sum(len(claim.wants) for claim in SharedState.load("", limits.read(here.name).data).claims.values())

    async def main():
        outside = contextvars.copy_context()
        work = [(here, "big", 0)] * 8 + [(there, "small", 0)] * 2 + [(there, "urgent", 1)]
        async with here.slot(tenant="big"):
            calls = [hold(pool, 0.01, log, tenant, tenant=tenant, priority=rank) for pool, tenant, rank in work]
            tasks = [asyncio.create_task(call, context=outside.copy()) for call in calls]
            await asyncio.to_thread(eventually, lambda: wants() == 3)
        await asyncio.gather(*tasks)

    asyncio.run(main())
    assert log[0] == "urgent" and log[1:5] in (["big", "small"] * 2, ["small", "big"] * 2)


def test_reserved_slots_and_lending_and_a_waiter_that_gives_up(twins):
    here, there = twins(2, reserved=1, rate=(100, 1))

    async def main():
        async with here.slot():
            await hold(here)
            with pytest.raises(ag.BudgetExceeded), ag.budget(0.1):
                await hold(there)
            await hold(there, priority=1)
        await hold(there)

    asyncio.run(main())
    assert (here.in_use, there.in_use, there.waiting) == (0, 0, 0)


def test_waiters_hear_that_the_store_cannot_be_reached():
    pool = Pool(1, name="gpus", store=f"redis://127.0.0.1:{free_port()}/0?timeout=0.1")
    with pytest.raises(ag.StoreError, match="pool 'gpus' cannot give a slot"):
        asyncio.run(hold(pool))
    assert pool.waiting == 0


def test_s3_is_refused_by_name():
    with pytest.raises(ag.StoreError, match=f"s3://{servers.BUCKET}.* cannot share a pool"):
        Pool(1, name="gpus", store=f"s3://{servers.BUCKET}/prefix")


def exchange(state, me, now, held=0, wants=()):
    state.drop_the_dead(now, lambda owner: False)
    state.update(me, Claim(me, 1, 1, None, held, held, wants=list(wants)), now)
    return state.divide(me, now).grants


WANT = [Want(0, None, 1, False)]


def test_the_slots_of_a_silent_machine_come_back_after_its_lease():
    state = SharedState()
    assert exchange(state, "silent", 0, wants=WANT)
    served = next(now for now in itertools.count(1) if exchange(state, "other", now, wants=WANT))
    assert served == LEASE + 1


def test_holders_get_one_chance_to_report_after_an_outage():
    state = SharedState()
    exchange(state, "holder", 0, held=1)
    assert not exchange(state, "other", 60, wants=WANT)
    exchange(state, "other", 60)
    assert exchange(state, "other", 61 + RECOVERY, wants=WANT)


def test_low_priority_that_has_aged_is_served_beside_another_process_s_urgent_work():
    state, served = SharedState(), []
    wants = {"urgent": [Want(1, None, 2, False)], "old": [Want(-1, None, 2, True)]}
    for _ in range(8):
        for me in wants:
            state.update(me, Claim(me, 1, 1, None, wants=wants[me]), 0)
        served += [me for me in wants if state.divide(me, 0).grants]
    assert served == ["urgent", "urgent", "urgent", "old"] * 2


@pytest.mark.parametrize(("data", "message"), [(b'{"format": 2}', "format 2"), (b"\xff", "damaged")])
def test_a_record_that_cannot_be_read_is_an_error(data, message):
    open_store("sqlite:///shared.db").shared_limits().swap("gpus", None, data, announce=False)
    with pytest.raises(ag.CorruptData, match=message):
        asyncio.run(hold(Pool(1, name="gpus", store="sqlite:///shared.db")))
