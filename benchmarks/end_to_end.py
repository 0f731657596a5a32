"""Eight-step agent tasks under the virtual clock: python -m benchmarks.end_to_end --shared PATH

Each task is eight consecutive calls of agent_tool_calls. 2% of attempts hang and 2% fail in passing, the same ones
for every policy. The first fifth of the rows is history, and the tasks come from the rest. The fixed timeout and its
number of attempts are chosen in hindsight, on the very tasks that are measured.
"""

import argparse
import asyncio
import contextlib
import functools
import itertools
import logging
import os
import random
import statistics
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import agentguard as ag
from agentguard.prediction import live
from agentguard.prediction.history import history_for, read_rows
from agentguard.stores import open_store
from benchmarks.timing import alone

STEPS, HANGS, FAILS = 8, 0.02, 0.02
FIXED_TIMEOUTS = (2, 3, 5, 8, 10, 15, 20, 30, 45, 60, 90, 120)
FIXED_ATTEMPTS = (2, 4, 8)


@dataclass
class World:
    """Plays the tools, and keeps the score."""

    seed: int
    lost: float = 0.0
    wasted: int = 0
    """Attempts that were healthy, and were cut or lost a hedge's race."""
    full: int = 0
    partial: int = 0
    latencies: list = field(default_factory=list)
    attempts: Counter = field(default_factory=Counter)

    async def call(self, index, row):
        self.attempts[index] += 1
        fate = random.Random(f"{self.seed} {index} {self.attempts[index]}").random()
        started = now()
        try:
            await asyncio.sleep(1e9 if fate < HANGS else row.duration)
        except asyncio.CancelledError:
            self.lost += now() - started if fate < HANGS else 0
            self.wasted += fate >= HANGS
            raise
        if fate < HANGS + FAILS:
            raise ConnectionError
        return True

    def score(self, results, started):
        self.full += len(results) == STEPS and all(results)
        self.partial += any(results) and not (len(results) == STEPS and all(results))
        self.latencies.append(now() - started)


def now():
    return asyncio.get_running_loop().time()


async def fixed(tasks, seed, deadline, timeout, attempts):
    """Blind retries, at once. It keeps what it has when a step fails or time runs out, as ours does."""
    world = World(seed)
    for task in tasks:
        results, started = [], now()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(deadline):
                for index, row in task:
                    results.append(False)
                    for _ in range(attempts):
                        with contextlib.suppress(TimeoutError, ConnectionError):
                            results[-1] = await asyncio.wait_for(world.call(index, row), timeout)
                            break
        world.score(results, started)
    return world


async def guarded(history, tasks, seed, deadline, options):
    """The default limit is the one that the durations' method prescribes, and the model is refitted at every tenth."""
    ag.configure(retrain=False)
    os.environ["AGENTGUARD_STORE"] = "memory://"
    shift = time.time() - history[-1].started_at - 3600
    for row in history:
        history_for(open_store(None)).add(row._replace(started_at=row.started_at + shift))
    live.flush()
    world = World(seed)
    call = ag.step(
        world.call,
        timeout=ag.learned(1.5 * statistics.quantiles([row.duration for row in history], n=100)[98]),
        idempotent=True,
        fallback=lambda error, index, row: False,
        size=lambda index, row: row.size,
        tenant=lambda index, row: row.tenant,
        features=lambda index, row: row.features,
        **options,
    )
    named = functools.cache(lambda name: call.with_options(name=name))
    for number, task in enumerate(tasks):
        if number % (len(tasks) // 8) == 0:
            live.update_model()
        results, started = [], now()
        with ag.budget(deadline, optional=True):
            for index, row in task:
                results.append(await named(row.task)(index, row))
        world.score(results, started)
    return world


def _play(policy, *args):
    logging.disable()
    return ag.testing.run(policy, *args)


def _line(name, worlds):
    tasks = sum(len(world.latencies) for world in worlds)
    full, partial, lost, wasted = (
        sum(getattr(w, key) for w in worlds) for key in ("full", "partial", "lost", "wasted")
    )
    p99 = statistics.quantiles([latency for world in worlds for latency in world.latencies], n=100)[98]
    shares = f"{full / tasks:.2%} | {partial / tasks:.2%}"
    return f"| {name} | {shares} | {lost / tasks:.2f} s | {wasted / tasks:.3f} | {p99:.0f} s |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, required=True)
    parser.add_argument("--deadline", type=float, action="append", help="seconds for a task; default: 60 and 180")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    rows = [row for row in read_rows(options.shared / "durations/agent_tool_calls.csv.gz") if row.outcome != "timeout"]
    history, rest = rows[: len(rows) // 5], list(enumerate(rows[len(rows) // 5 :]))
    tasks = [rest[start : start + STEPS] for start in range(0, len(rest) - STEPS + 1, STEPS)]
    seeds = range(options.seeds)
    for deadline in options.deadline or (60, 180):
        possible = statistics.mean(sum(row.duration for _, row in task) < deadline for task in tasks)
        print(f"\nDeadline {deadline:g} s, {len(tasks)} tasks, {len(seeds)} seeds; {possible:.2%} fit with no faults")
        print(
            "| Policy | In full | In part | Lost to hangs, a task | Wasted attempts, a task | p99 |\n"
            + "|---" * 6
            + "|"
        )
        tuned = {
            settings: [_play(fixed, tasks, seed, deadline, *settings) for seed in seeds]
            for settings in itertools.product(FIXED_TIMEOUTS, FIXED_ATTEMPTS)
        }
        best = max(tuned, key=lambda key: (sum(w.full for w in tuned[key]), -sum(w.lost for w in tuned[key])))
        print(_line("Fixed {} s, {} attempts".format(*best), tuned[best]))
        for name, extra in (("Learned limits", {}), ('Learned limits and `hedge="p95"`', {"hedge": "p95"})):
            print(
                _line(name, [alone(_play, guarded, history, tasks, seed, deadline, extra) for seed in seeds]),
                flush=True,
            )


if __name__ == "__main__":
    main()
