"""Crash runs at random moments, and count what went wrong: python -m benchmarks.crashes [--programs N] [--kills N]

The first part crashes generated programs (see programs.py) under a virtual clock. The second kills a real process on
real stores. Its run appends a line to a file when a step's body starts, and another once the step has returned.
"""

import argparse
import asyncio
import collections
import contextlib
import logging
import multiprocessing
import os
import random
import tempfile
import time
import uuid
from pathlib import Path

import agentguard as ag
from agentguard import runs
from benchmarks import programs

ORDERS = 40
MOST_REFUSED = 0.002
_BATCH = 100


def _victim(store, run_id, log_path, ready):
    log = os.open(log_path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    async def tracked(step, order):
        value = await step(order)
        os.write(log, f"returned {step.__name__} {order} {value}\n".encode())

    async def body(name, order):
        token = uuid.uuid4().hex
        os.write(log, f"started {name} {order} {token}\n".encode())
        await asyncio.sleep(random.random() / 1000)
        return token

    @ag.step(idempotent=True)
    async def quote(order):
        return await body("quote", order)

    @ag.step(idempotent=False)
    async def pay(order):
        return await body("pay", order)

    @ag.step(idempotent=True)
    async def handle(order):
        await tracked(quote, order)
        with contextlib.suppress(ag.OutcomeUnknown):
            await tracked(pay, order)

    async def main():
        ready.send(None)
        async with ag.resumable(run_id, store=store):
            result = await ag.scan(handle, range(ORDERS), concurrency=4)
        assert result.complete, result.failed

    asyncio.run(main())


def _faults(lines):
    faults = collections.Counter()
    started, returned = collections.Counter(), {}
    for what, name, order, token in map(str.split, lines):
        call = name, order
        if what == "started":
            faults["finished steps run again"] += call in returned
            faults["effects made twice"] += name == "pay" and started[call] > 0
            started[call] += 1
        else:
            faults["results lost or changed"] += returned.setdefault(call, token) != token
    faults["results lost or changed"] += sum(("quote", str(order)) not in returned for order in range(ORDERS))
    return faults


def crash(store, kills, folder, seed=1):
    """Returns the faults, the number of runs, and how many calls were left with an unknown outcome."""
    rng = random.Random(seed)
    processes = multiprocessing.get_context("forkserver")
    clients = "agentguard_postgres.store", "agentguard_redis.store"  # Or most kills would fall in their import.
    processes.set_forkserver_preload([__name__, "agentguard._steps.scan", "agentguard._runs.run", "psutil", *clients])
    faults, run_count, unknown, longest = collections.Counter(), 0, 0, None
    while kills > 0:
        run_id = uuid.uuid4().hex
        log = Path(folder, run_id)
        while True:
            waiting, ready = processes.Pipe(duplex=False)
            victim = processes.Process(target=_victim, args=(store, run_id, log, ready))
            victim.start()
            ready.close()
            waiting.recv()
            started = time.monotonic()
            # The first run is left alone, to learn how long a whole one takes.
            victim.join(rng.uniform(0, longest) if longest and kills > 0 else None)
            victim.kill()
            victim.join()
            if victim.exitcode == 0:
                longest = longest or time.monotonic() - started
                break
            assert victim.exitcode == -9, "the run failed by itself"
            kills -= 1
        faults.update(_faults(log.read_text().splitlines()))
        run_count += 1
        unknown += len(runs.inspect_run(run_id, store=store).unsettled)
    return faults, run_count, unknown


def _trials(first, last, backend):
    logging.disable(logging.WARNING)
    return programs.trials(range(first, last), backend)


def crash_programs(count, first):
    """Half on asyncio and half on trio. Returns whether any was wrong, or too many were refused."""
    wrong = refused = 0
    middle = first + count // 2
    # Not ProcessPoolExecutor, which can hang when max_tasks_per_child retires its workers.
    with multiprocessing.get_context("spawn").Pool(maxtasksperchild=5) as pool:
        for backend, start, stop in (("asyncio", first, middle), ("trio", middle, first + count)):
            bounds = [(at, min(at + _BATCH, stop), backend) for at in range(start, stop, _BATCH)]
            batches = pool.starmap(_trials, bounds, chunksize=1)
            seeds = {name: [seed for batch in batches for seed in batch[name]] for name in ("wrong", "refused")}
            print(f"{backend}: {stop - start:,} programs, each crashed {programs.CRASHES} times. Seeds: {seeds}")
            wrong, refused = wrong + len(seeds["wrong"]), refused + len(seeds["refused"])
    print(f"{wrong} wrong and {refused} refused")
    return wrong > 0 or refused > MOST_REFUSED * count


def main():
    from tests.stores.servers import running_durable_redis, running_postgres

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--kills", type=int, default=1000, help="on SQLite; Redis and PostgreSQL each get a fifth as many"
    )
    parser.add_argument("--programs", type=int, default=10_000)
    parser.add_argument("--first-seed", type=int, default=0, help="of the generated programs")
    options = parser.parse_args()
    kills, failed = options.kills, options.programs > 0 and crash_programs(options.programs, options.first_seed)
    if not kills:
        raise SystemExit(failed)
    with tempfile.TemporaryDirectory() as folder, running_durable_redis() as port, running_postgres() as postgres:
        counts = {
            f"sqlite:///{folder}/crash.db": kills,
            f"redis://127.0.0.1:{port}": kills // 5,
            postgres.url: kills // 5,
        }
        for store, count in counts.items():
            faults, run_count, unknown = crash(store, count, folder)
            print(
                f"{store.split(':')[0]}: {count} kills in {run_count} runs, {unknown} unknown outcomes, {dict(faults)}"
            )
            failed |= faults.total() > 0
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
