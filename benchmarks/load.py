"""Under load: live budgets, a million steps, eight processes on one store. python -m benchmarks.load"""

import asyncio
import contextlib
import gc
import multiprocessing
import time
import tracemalloc
from concurrent.futures import ProcessPoolExecutor

import anyio
import psutil

import agentguard as ag
from agentguard import runs
from agentguard.prediction import live
from benchmarks.durable import our_run
from benchmarks.timing import alone

LIVE = 100_000
SCOPES = {"ag.budget": ag.budget, "anyio.fail_after": anyio.fail_after}


async def bytes_each(name):
    """Beyond the task that holds it."""

    async def total(scope):
        release = asyncio.Event()

        async def hold():
            with scope(3600):
                await release.wait()

        gc.collect()
        before = tracemalloc.get_traced_memory()[0]
        tasks = [asyncio.create_task(hold()) for _ in range(LIVE)]
        await asyncio.sleep(0)
        used = tracemalloc.get_traced_memory()[0] - before
        release.set()
        await asyncio.gather(*tasks)
        return used

    tracemalloc.start()
    bare = await total(contextlib.nullcontext)
    return (await total(SCOPES[name]) - bare) / LIVE


async def lateness(name, spread=20):
    """All are live at once, and their deadlines fall evenly over ``spread`` seconds."""
    late, first = [], time.monotonic() + 10

    async def hold(deadline):
        try:
            with SCOPES[name](deadline - time.monotonic()):
                await asyncio.Future()
        except TimeoutError:
            late.append(time.monotonic() - deadline)

    await asyncio.gather(*(hold(first + spread * index / LIVE) for index in range(LIVE)))
    late.sort()
    return [late[int(share * LIVE)] * 1000 for share in (0.5, 0.99)]


async def million_steps():
    ag.configure(history=True)

    @ag.step(timeout=10, idempotent=True)
    async def work():
        pass

    sizes, started = [], time.perf_counter()
    for count in range(1, 1_000_001):
        await work()
        if count % 100 == 0:
            await asyncio.sleep(0)
        if count % 200_000 == 0:
            sizes.append(round(psutil.Process().memory_info().rss / 2**20))
    live.flush()
    return time.perf_counter() - started, sizes


def _write(worker):
    async def main():
        await asyncio.gather(*(our_run(500, f"{worker}-{run}") for run in range(4)))

    asyncio.run(main())


def eight_processes():
    started = time.perf_counter()
    with ProcessPoolExecutor(8, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_write, range(8)))  # A lock error would be raised here.
    seconds = time.perf_counter() - started
    return seconds, sum(len(runs.inspect_run(run.run_id).calls) for run in runs.list_runs())


def main():
    for name in SCOPES:
        p50, p99 = alone(lateness, name)
        print(
            f"{LIVE:,} live, {name}: {alone(bytes_each, name):,.0f} bytes each; ms late: p50 {p50:.1f}, p99 {p99:.1f}"
        )
    seconds, sizes = alone(million_steps)
    print(f"1,000,000 steps with history: {seconds:.1f} s; MiB resident after each 200,000: {sizes}")
    seconds, saved = alone(eight_processes)
    print(f"8 processes on one SQLite store: {saved:,} of 16,000 steps saved in {seconds:.1f} s, with no error")


if __name__ == "__main__":
    main()
