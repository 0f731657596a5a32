"""Stores and run control: python -m benchmarks.stores [postgres | listing | waits | large ...]

It starts a PostgreSQL server of its own, with the default settings.
"""

import argparse
import asyncio
import dataclasses
import resource
import sqlite3
import statistics
import time
from collections import Counter
from contextlib import closing

import psycopg

import agentguard as ag
from agentguard.stores import open_store
from agentguard.stores.codec import KnownTypes, encode
from benchmarks import durable
from benchmarks.timing import alone, interleave, micros
from tests.stores.servers import running_postgres

SQLITE = "sqlite:///store.db"


async def steps_beside_dbos(url):
    with durable.dbos_workflow(url) as flow:
        contenders = {
            "ours": durable.together(lambda steps: durable.our_run(steps, store=url), 1, 300),
            "DBOS": durable.together(lambda steps: asyncio.to_thread(flow, steps), 1, 300),
        }
        return await interleave(contenders, 7)


def postgres(server):
    ours, theirs = alone(steps_beside_dbos, server.url).values()
    print(f"A durable step, 1 KB: {micros(ours)}, DBOS {micros(theirs)}, ratio {ours / theirs:.3f} (target 0.25)")


# Of each hundred runs, one is failed, one is parked and the rest are finished. A hundred parked ones are due.
RUNS = """
    WITH RECURSIVE numbers (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 99999)
    INSERT INTO runs (run_id, expires, finished, updated_at, label, due)
    SELECT 'order-' || n, 0, n % 100 >= 2, n, CASE n % 100 WHEN 0 THEN 'failed' WHEN 1 THEN 'waiting' ELSE '' END,
        CASE WHEN n < 10000 AND n % 100 = 1 THEN 1.0 END
    FROM numbers
"""


def list_among(url):
    store = open_store(url)
    store.release(store.acquire("first", "benchmark", 600), finished=True)
    if url == SQLITE:
        with closing(sqlite3.connect("store.db")) as connection, connection:
            connection.execute(RUNS)
    else:
        with psycopg.connect(url.partition("?")[0], options="-c search_path=listing") as connection:
            connection.execute(RUNS)
    results = {}
    for state, limit in [
        ("interrupted", None),
        ("waiting", None),
        ("failed", None),
        ("finished", 100),
        ("finished", None),
    ]:
        times = []
        for _ in range(5):
            started = time.perf_counter()
            found = ag.runs.list_runs(state=state, limit=limit, store=store)
            times.append(time.perf_counter() - started)
        results[f"{len(found):,} {state}"] = statistics.median(times) * 1e6
    return results


def listing(server):
    for url in (SQLITE, f"{server.url}?schema=listing"):
        found = ", ".join(f"{what} in {micros(took)}" for what, took in alone(list_among, url).items())
        print(f"Among 100,000 runs on {url.partition(':')[0]}: {found}")


class Counted:
    def __init__(self, store):
        self._store, self.calls = store, Counter()

    def __getattr__(self, name):
        found = getattr(self._store, name)
        if not callable(found):
            return found

        def counted(*args, **options):
            self.calls[name] += 1
            return found(*args, **options)

        return counted


async def idle_waits(count, seconds=10):
    store = Counted(open_store(SQLITE))

    async def one(number):
        async with ag.resumable(f"run-{number}", store=store):
            await ag.wait_for("go")

    tasks = [asyncio.create_task(one(number)) for number in range(count)]
    while len(await asyncio.to_thread(ag.runs.list_runs, state="waiting", store=SQLITE)) < count:
        await asyncio.sleep(1)
    store.calls.clear()
    cpu = time.process_time()
    await asyncio.sleep(seconds)
    cpu, calls = time.process_time() - cpu, dict(store.calls)
    started = time.perf_counter()
    await asyncio.to_thread(ag.runs.signal, "run-0", "go", store=SQLITE)  # Another store object, as in another process.
    await tasks[0]
    heard = time.perf_counter() - started
    return f"in {seconds} s, store calls {calls} and {cpu / seconds:.1%} of a core; a signal heard in {heard:.2f} s"


def waits(_):
    for count in (1, 10_000):
        print(f"{count:,} live waits, each in its own run: {alone(idle_waits, count)}")


@dataclasses.dataclass
class Row:
    id: int
    text: str


async def save_large():
    rows = [Row(number, "x" * 80) for number in range(600_000)]
    for row in rows:
        vars(row)  # Python makes an instance's dict on first use, and that is not the save's memory.

    @ag.step(idempotent=True)
    async def load() -> list[Row]:
        return rows

    async def ticker():
        nonlocal longest
        while True:
            before = time.perf_counter()
            await asyncio.sleep(0.01)
            longest = max(longest, time.perf_counter() - before)

    longest = 0.0
    async with ag.resumable("large", store=SQLITE):
        ticking, memory = asyncio.create_task(ticker()), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        await load()
        grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - memory) * 1024
        ticking.cancel()
    size = len(await asyncio.to_thread(encode, rows, KnownTypes.of_types(Row)))
    return f"{size / 1e6:.0f} MB, with {grown / size:.1f} times that in memory and the loop paused for {longest:.2f} s"


def large(_):
    print(f"600,000 dataclasses: {alone(save_large)}")


def main():
    parts = {part.__name__: part for part in (postgres, listing, waits, large)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(parts))
    names = parser.parse_args().parts or parts
    if unknown := set(names) - parts.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    with running_postgres() as server:
        for name in names:
            parts[name](server)


if __name__ == "__main__":
    main()
