"""Work whose duration the test chooses, and ways to look at what was recorded."""

import os
import random
import subprocess
import sys
import textwrap
import time
from contextlib import suppress

import anyio

import agentguard as ag
from agentguard._budgets.scope import current_scope
from agentguard.prediction.history import HistoryRow, history_for
from agentguard.stores import open_store

DAY = 86_400
HANG = 1e6


def sleeper(name="tool", default=60, timeout=None, **options):
    """A step that takes as long as it is told, and returns the limit that it started with."""

    @ag.step(name=name, timeout=timeout or ag.learned(default), **options)
    async def tool(seconds, **hints):
        limit = current_scope().seconds
        await anyio.sleep(seconds)
        return limit

    return tool


def around(seconds, count, seed=0, spread=0.1):
    rng = random.Random(seed)
    return [seconds * rng.lognormvariate(0, spread) for _ in range(count)]


async def call_each(tool, durations, **hints):
    """Returns how many were cut."""
    cut = 0
    for seconds in durations:
        cut += 1
        with suppress(ag.BudgetExceeded):
            await tool(seconds, **hints)
            cut -= 1
    return cut


async def warm(name="tool", seconds=10, count=150, **options):
    tool = sleeper(name, **options)
    await call_each(tool, around(seconds, count))
    return tool


def rows(store=None, task=None):
    return [row for row in history_for(open_store(store)).recent(100_000) if task in (None, row.task)]


def seed(history_rows, store=None):
    history = history_for(open_store(store))
    for row in history_rows:
        history.add(row)
    assert history.flush()


def steady_rows(task, seconds, count=150, ago=3600, over=3000):
    start = time.time() - ago
    return [HistoryRow(start + over * i / count, task, took) for i, took in enumerate(around(seconds, count))]


def learnable_rows(count=3000, seed=0):
    """A feature decides the duration, which only a model can learn."""
    rng, start = random.Random(seed), time.time() - 100 * count - 1000
    return [
        HistoryRow(start + 100 * i, "render", (1 + 9 * pages) * rng.lognormvariate(0, 0.1), features={"pages": pages})
        for i in range(count)
        for pages in [rng.choice([0, 0, 0, 1, 4])]
    ]


def python(code, *arguments, **environment):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *arguments],
        capture_output=True,
        text=True,
        env={**os.environ, **environment},
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done
