"""What a pool costs: python -m benchmarks.pools [crowd] [cancel] [shared]

`shared` starts Redis and PostgreSQL, so it needs both installed.
"""

import argparse
import asyncio
import contextlib
import functools
import itertools
import multiprocessing
import os
import random
import tempfile
import time
from statistics import median, quantiles

import anyio

import agentguard as ag
from agentguard.scheduling import Pool
from benchmarks.scheduling import cpu_seconds, line, table, virtually
from tests.stores.servers import running_postgres, running_redis

TIMEOUT = 10_000_000


def pooled(rng, timeout=lambda: ag.budget(TIMEOUT)):
    pool = Pool(8)

    async def use():
        with timeout():
            async with pool.slot(priority=rng.randint(0, 2), expected=rng.uniform(1, 100)):
                await asyncio.sleep(10)

    return use


def with_fail_after(rng):
    semaphore = asyncio.Semaphore(8)

    async def use():
        rng.randint(0, 2), rng.uniform(1, 100)
        with anyio.fail_after(TIMEOUT):
            async with semaphore:
                await asyncio.sleep(10)

    return use


def with_asyncio_timeout(rng, slots=8):
    semaphore = asyncio.Semaphore(slots)

    async def use():
        rng.randint(0, 2), rng.uniform(1, 100)
        async with asyncio.timeout(TIMEOUT), semaphore:
            await asyncio.sleep(10)

    return use


def as_step(rng):
    return functools.partial(ag.step(asyncio.sleep, pool=Pool(8), timeout=TIMEOUT), 10)


def without_timeout(rng):
    return pooled(rng, contextlib.nullcontext)


async def gather_crowd(contender, leave, count):
    rng = random.Random(5)
    use = contender(rng)
    tasks = [asyncio.create_task(use()) for _ in range(count)]
    await asyncio.sleep(1)
    if leave:
        for task in rng.sample(tasks, count):
            task.cancel()
    await asyncio.wait(tasks)


def measure(contender, count, *, leave=False):
    return virtually(cpu_seconds, functools.partial(gather_crowd, contender, leave), count)


def crowd():
    contenders = {
        "asyncio.Semaphore under anyio.fail_after": with_fail_after,
        "asyncio.Semaphore under asyncio.timeout": with_asyncio_timeout,
        "pool.slot()": without_timeout,
        "pool.slot() in a budget": pooled,
        "a step with pool= and timeout=, and its history": as_step,
    }
    rounds = [[measure(contender, 30_000)[0] for contender in contenders.values()] for _ in range(3)]
    best = [min(times) for times in zip(*rounds, strict=True)]
    table("30,000 waiters", "CPU", "÷ the first", "÷ the second")
    for name, seconds in zip(contenders, best, strict=True):
        line(name, f"{seconds:.2f} s", *(f"{seconds / peer:.2f}" for peer in best[:2]))


def cancel():
    table("100,000 cancelled", "CPU", "A tenth of them", "Ratio", "Without the collector")
    unlimited = functools.partial(with_asyncio_timeout, slots=10**6)
    for name, contender in (("waiters in a pool", without_timeout), ("tasks that queue for nothing", unlimited)):
        large, small = (min(measure(contender, size, leave=True) for _ in range(2)) for size in (100_000, 10_000))
        ratios = (f"{big / little:.1f}" for big, little in zip(large, small, strict=True))
        line(name, f"{large[0]:.2f} s", f"{small[0]:.3f} s", *ratios)


async def take_turns(url, seconds):
    """When each slot was got and given back. The pauses make sure that the next holder is another process."""
    pool, times, end = Pool(1, name="handover", store=url), [], time.monotonic() + seconds
    while (asked := time.monotonic()) < end:
        async with pool.slot():
            got = time.monotonic()
            await asyncio.sleep(0.02)
            times.append((got, time.monotonic(), asked, os.getpid()))
        await asyncio.sleep(0.03)
    return times


def run_turns(url):
    return asyncio.run(take_turns(url, 5))


async def uncontended(url, calls=300):
    pool, began = Pool(8, name="alone", store=url), time.perf_counter()
    for _ in range(calls):
        async with pool.slot():
            pass
    return (time.perf_counter() - began) / calls


def shared():
    table("Store", "Handovers among 8 processes", "Median", "p99", "A free slot, taken and given back")
    with tempfile.TemporaryDirectory(dir=".") as folder, running_redis() as redis, running_postgres() as postgres:
        urls = {
            "SQLite": f"sqlite:///{folder}/pools.db",
            "Redis": f"redis://127.0.0.1:{redis}/0",
            "PostgreSQL": postgres.url,
        }
        for name, url in urls.items():
            with multiprocessing.get_context("spawn").Pool(8) as processes:
                times = sorted(each for found in processes.map(run_turns, [url] * 8, 1) for each in found)
            pairs = itertools.pairwise(times)
            gaps = [
                got - freed for (_, freed, _, one), (got, _, asked, other) in pairs if asked < freed and one != other
            ]
            figures = median(gaps), quantiles(gaps, n=100)[-1], asyncio.run(uncontended(url))
            line(name, len(gaps), *(f"{seconds * 1000:.1f} ms" for seconds in figures))


PARTS = {"crowd": crowd, "cancel": cancel, "shared": shared}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parts = parser.parse_args().parts
    if unknown := set(parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    for part in parts or PARTS:
        PARTS[part]()


if __name__ == "__main__":
    main()
