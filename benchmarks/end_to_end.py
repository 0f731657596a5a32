"""Tasks that finish by their deadline, under the virtual clock: python -m benchmarks.end_to_end --shared PATH

A task is eight consecutive runs of one set of durations. 2% of attempts hang and 2% fail in passing, the same ones for
every policy, and a repeated call takes as long as the first. The first fifth of the rows is history, and the tasks come
from the rest. A failure is avoidable if the task would have met its deadline with no faults. The fixed timeout retries
at once, and it and its number of attempts are chosen in hindsight, on the very tasks that are measured. The learned
limit starts at 1.5 times the history's p99 and may grow tenfold, as in a replay.
"""

import argparse
import asyncio
import contextlib
import functools
import logging
import os
import random
import statistics
import time
from collections import Counter
from pathlib import Path

import numpy as np

import agentguard as ag
from agentguard.prediction import live
from agentguard.prediction.history import history_for, read_rows
from agentguard.stores import open_store
from benchmarks.timing import alone

STEPS, HANGS, FAILS = 8, 0.02, 0.02
FIXED_SHARES = np.geomspace(0.02, 1, 40)
"""The fixed timeouts that are tried, as shares of the deadline."""
FIXED_ATTEMPTS = (2, 4, 8)
REFITS = 4
POLICIES = {"Learned limits": {}, "`hedge=True`": {"hedge": True}}


def fate(seed, index, attempt):
    return random.Random(f"{seed} {index} {attempt}").random()


def fixed(durations, fates, deadline, timeout, attempts):
    """Which tasks finish under blind retries. ``durations`` is by task and step, and ``fates`` by attempt too."""
    spent, unanswered = np.zeros_like(durations), np.ones(durations.shape, bool)
    for drawn in fates[:attempts]:
        cut = (drawn < HANGS) | (durations > timeout)
        spent += unanswered * np.where(cut, timeout, durations)
        unanswered &= cut | (drawn < HANGS + FAILS)
    return ~unanswered.any(axis=1) & (spent.sum(axis=1) < deadline)


async def guarded(history, tasks, seed, deadline, options, cautious):
    """Which tasks finish under learned limits, and how many calls they make for each step that they reach."""
    ag.configure(retrain=False)
    os.environ["AGENTGUARD_STORE"] = "memory://"
    shift = time.time() - history[-1].started_at - 3600
    for row in history:
        history_for(open_store(None)).add(row._replace(started_at=row.started_at + shift))
    live.flush()
    attempts = Counter()

    async def tool(index, row):
        drawn = fate(seed, index, attempts[index])
        attempts[index] += 1
        await asyncio.sleep(1e9 if drawn < HANGS else row.duration)
        if drawn < HANGS + FAILS:
            raise ConnectionError
        return True

    default = 1.5 * statistics.quantiles([row.duration for row in history], n=100)[98]
    call = ag.step(
        tool,
        timeout=ag.learned(default, max=None if cautious else 10 * default),
        idempotent=True,
        fallback=(lambda error, index, row: False) if cautious else None,
        size=lambda index, row: row.size,
        tenant=lambda index, row: row.tenant,
        features=lambda index, row: row.features,
        **options,
    )
    named, finished = functools.cache(lambda name: call.with_options(name=name)), []
    for number, task in enumerate(tasks):
        if number % -(-len(tasks) // REFITS) == 0:
            live.update_model()
        answers = 0
        with ag.budget(deadline, optional=True):
            for index, row in task:
                with contextlib.suppress(ag.BudgetExceeded, ConnectionError):
                    answers += await named(row.task)(index, row)
        finished.append(answers == STEPS)
    return finished, attempts.total() / len(attempts)


def _play(*args):
    logging.disable()
    return ag.testing.run(guarded, *args)


def compare(path, seeds, most_tasks, cautious):
    """Print a line for each deadline, and yield each policy's ratio of avoidable failures and its extra calls."""
    rows = [row for row in read_rows(path) if row.outcome != "timeout"]
    history, rest = rows[: len(rows) // 5], list(enumerate(rows[len(rows) // 5 :]))
    tasks = [rest[start : start + STEPS] for start in range(0, len(rest) - STEPS + 1, STEPS)][:most_tasks]
    durations = np.array([[row.duration for _, row in task] for task in tasks])
    indexes, attempts = range(durations.size), range(max(FIXED_ATTEMPTS))
    fates = [
        np.reshape([[fate(seed, i, n) for i in indexes] for n in attempts], (-1, *durations.shape)) for seed in seeds
    ]
    for share in (0.95, 0.99):
        deadline = float(np.quantile(durations.sum(axis=1), share))
        possible = durations.sum(axis=1) < deadline

        def avoidable(outcomes, possible=possible):
            return statistics.fmean((possible & ~np.array(finished)).mean() for finished in outcomes)

        best, timeout = min(
            (avoidable(fixed(durations, drawn, deadline, timeout, attempts) for drawn in fates), timeout)
            for timeout in deadline * FIXED_SHARES
            for attempts in FIXED_ATTEMPTS
        )
        line = f"| `{path.name.partition('.')[0]}` | {deadline:,.1f} s, {share:.0%} | {best:.2%} at {timeout:,.1f} s |"
        for name, options in POLICIES.items():
            outcomes, calls = zip(
                *(alone(_play, history, tasks, seed, deadline, options, cautious) for seed in seeds), strict=True
            )
            ratio, extra = avoidable(outcomes) / best, statistics.fmean(calls) - 1
            line += f" {ratio:.2f} | {extra:.1%} |"
            yield name, ratio, extra
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=Path, required=True, help="a folder that holds durations/*.csv.gz")
    parser.add_argument("--sets", default="*", help="a pattern for the names of the sets")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tasks", type=int, help="play only so many tasks of each set")
    parser.add_argument("--cautious", action="store_true", help="keep time back for a fallback, and cap limits at 24 h")
    options = parser.parse_args()
    paths = sorted((options.shared / "durations").glob(f"{options.sets}.csv*"))
    if not paths:
        parser.error(f"there is no such CSV file in {options.shared / 'durations'}")
    columns = ["Set", "Deadline, met with no faults", "Avoidable failures of the best fixed timeout"]
    columns += [heading for name in POLICIES for heading in (f"{name} ÷ fixed", "Extra calls")]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    results = [
        result for path in paths for result in compare(path, range(options.seeds), options.tasks, options.cautious)
    ]
    for policy in POLICIES:
        ratios, extras = zip(*((ratio, extra) for name, ratio, extra in results if name == policy), strict=True)
        geometric = statistics.geometric_mean(ratios) if all(ratios) else 0.0
        means = f"geometric mean {geometric:.3f}, arithmetic mean {statistics.fmean(ratios):.3f}"
        print(f"{policy}: {means}, {statistics.fmean(extras):.1%} extra calls")


if __name__ == "__main__":
    main()
