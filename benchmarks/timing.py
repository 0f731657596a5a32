"""Side-by-side timing: contenders take turns, so that a noisy moment hits them all."""

import asyncio
import contextlib
import gc
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import anyio


async def interleave(contenders, rounds):
    """Each contender is an async function that does some work and returns how many units. Gives median µs a unit."""
    samples = {name: [] for name in contenders}
    for round_number in range(rounds + 1):
        for name, contender in contenders.items():
            gc.collect()
            started = time.perf_counter()
            units = await contender()
            if round_number:  # The first round warms up.
                samples[name].append((time.perf_counter() - started) / units * 1e6)
    return {name: statistics.median(values) for name, values in samples.items()}


def repeated(call, times):
    """A contender that awaits ``call()``. It lets the loop turn now and then, which clears cancelled timers."""

    async def contender():
        for _ in range(times // 100):
            for _ in range(100):
                await call()
            await anyio.sleep(0)
        return times // 100 * 100

    return contender


def _in_empty_folder(function, args):
    with tempfile.TemporaryDirectory(dir=".", prefix=".benchmark-") as folder, contextlib.chdir(folder):
        result = function(*args)
        return asyncio.run(result) if asyncio.iscoroutine(result) else result


def alone(function, *args):
    """Run in a new process, in an empty folder on this disk, so that no row warms or burdens another."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_in_empty_folder, function, args).result()


def use_cached_bytecode():
    """For child processes, as after an ordinary install. The first of them writes it."""
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = os.path.abspath("bytecode")


def micros(value):
    return f"{value / 1000:,.1f} ms" if value >= 10_000 else f"{value:,.1f} µs"
