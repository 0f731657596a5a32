"""Calls of a Celery task that does nothing, on a Redis of its own: python -m benchmarks.celery_calls"""

import asyncio
import os
import subprocess
import sys
import time

from celery import Celery

import agentguard as ag
from agentguard_celery import Guard
from benchmarks.scheduling import line, table
from tests.stores.servers import free_port, running_redis

PORT = int(os.environ.setdefault("BENCHMARK_REDIS_PORT", str(free_port())))
URL = f"redis://127.0.0.1:{PORT}/0"
app = Celery("calls", broker=URL, backend=URL)
guard = Guard(app, store=URL)


@app.task(name="bare")
def bare(number):
    return number


@guard.task(name="guarded")
@ag.step(idempotent=True)
async def guarded(number):
    return number


def by_delay(task, calls, at_once):
    for start in range(0, calls, at_once):
        for sent in [task.delay(number) for number in range(start, start + at_once)]:
            sent.get(60)


def by_remote(task, calls, at_once):
    assert asyncio.run(ag.scan(guard.remote(task), range(calls), concurrency=at_once)).complete


def main():
    command = [sys.executable, "-m", "celery", "-q", "-A", __spec__.name, "worker", "-c", "2", "-l", "critical"]
    with running_redis("--appendonly", "yes", port=PORT), subprocess.Popen([*command, "--without-mingle"]) as worker:
        try:
            by_delay(guarded, 8, 8)
            table("Calls at once", "An unguarded task", "A guarded task, in its run", "guard.remote in a scan")
            for calls, at_once in ((100, 1), (512, 8), (512, 256)):
                cells = []
                for way, task in ((by_delay, bare), (by_delay, guarded), (by_remote, guarded)):
                    began = time.perf_counter()
                    way(task, calls, at_once)
                    cells.append(f"{(time.perf_counter() - began) / calls * 1000:.1f} ms")
                line(at_once, *cells)
        finally:
            worker.terminate()


if __name__ == "__main__":
    main()
