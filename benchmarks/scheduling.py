"""Plans, pools and promises on real durations: python -m benchmarks.scheduling --shared PATH [PART ...]

Everything runs under the virtual clock. The first fifth of each file is history; the rest is run in the file's order,
so a prediction rests on earlier rows only. Runs that timed out have no true duration, and are left out.
"""

import argparse
import asyncio
import functools
import gc
import heapq
import logging
import random
import time
from collections import defaultdict, deque
from itertools import pairwise, product
from pathlib import Path
from statistics import fmean, median, quantiles

import agentguard as ag
from agentguard._budgets.protocols import Ending, Work
from agentguard._learning import live
from agentguard.prediction.history.files import read_rows
from agentguard.scheduling import Plan, Pool, promise, promise_scan
from benchmarks.timing import alone

FILES = ("agent_tool_calls", "llm_api_calls", "ci_jobs", "http_checks", "batch_jobs")
MOST_ROWS = 12_000
LONGEST_LULL = 900


async def act_out(row, starts=None):
    if starts is not None:
        starts.append((id(row), now()))
    await asyncio.sleep(row.duration)


def now():
    return asyncio.get_running_loop().time()


@functools.cache
def step_for(task, pool=None):
    hints = {name: lambda row, *_, name=name: getattr(row, name) for name in ("size", "tenant")}
    return ag.step(act_out, name=task, pool=pool, features=lambda row, *_: row.features or {}, **hints)


class Replay:
    """A file's rows, handed out in order and no earlier than they began."""

    def __init__(self, path, shuffled=False):
        # A clock of floats loses its nanoseconds after half a year, so lulls are shortened, and the batch jobs'
        # minutes count as seconds.
        unit = 60 if path.name.startswith("batch_jobs") else 1
        finished = [row for row in read_rows(path) if row.outcome in ("ok", "error")][:MOST_ROWS]
        rows, clock = [], 0.0
        for before, row in pairwise([finished[0], *finished]):
            clock += min((row.started_at - before.started_at) / unit, LONGEST_LULL)
            rows.append(row._replace(started_at=clock, duration=row.duration / unit))
        if shuffled:  # Independent durations, which a promise that always assumed correlation would overestimate.
            mixed = random.Random(0).sample(rows, len(rows))
            rows = [row._replace(started_at=place.started_at) for row, place in zip(mixed, rows, strict=True)]
        self.history, self.rows = rows[: len(rows) // 5], rows[len(rows) // 5 :]

    async def wait_for(self, row):
        await asyncio.sleep(max(0.0, row.started_at - now()))

    async def learn(self):
        logging.getLogger("agentguard").setLevel(logging.ERROR)  # Real durations drift, and it would say so.
        ag.configure(history=True, retrain=False)  # Training in the background would make the figures vary.
        await live.prepare(Work(""))
        await asyncio.gather(*map(self.run_alone, self.history))

    async def run_alone(self, row):
        await self.wait_for(row)
        await asyncio.sleep(row.duration)
        work = Work(row.task, size=row.size, tenant=row.tenant, features=row.features)
        live.record(work, Ending(row.duration, "ok", None))

    async def batches(self, rng, least, most):
        place = 0
        while (end := place + rng.randint(least, most)) <= len(self.rows):
            await self.wait_for(self.rows[place])
            yield self.rows[place:end]
            place = end


def random_graph(rng, count):
    """For each node, those that it is after: up to three, from a window whose width sets how deep the graph is."""
    window = rng.choice([count // 4, count // 2, count])
    earlier = (range(max(0, node - window), node) for node in range(count))
    return [rng.sample(nodes, min(len(nodes), rng.randint(0, 3))) for nodes in earlier]


def plan_of(after, functions, expected):
    plan = Plan()
    for node, function in enumerate(functions):
        plan.add(str(node), function, after=map(str, after[node]), expected=expected[node])
    return plan


def lower_bound(after, seconds, slots):
    ends = []
    for node, taken in enumerate(seconds):
        ends.append(taken + max((ends[each] for each in after[node]), default=0.0))
    return max(*ends, sum(seconds) / slots)


def first_come(after, seconds, slots):
    """The finish if nodes start in the order in which they become ready."""
    waits = [set(each) for each in after]
    ready, running, clock = deque(node for node, each in enumerate(waits) if not each), [], 0.0
    while ready or running:
        while ready and len(running) < slots:
            heapq.heappush(running, (clock + seconds[ready[0]], ready.popleft()))
        clock, ended = heapq.heappop(running)
        for node, each in enumerate(waits):
            if ended in each:
                each.remove(ended)
                if not each:
                    ready.append(node)
    return clock


async def seconds_of(awaitable):
    began = now()
    assert (await awaitable).complete
    return now() - began


async def run_plans(path, learned, shuffled=False):
    """For each graph: its finish, the lower bound, first-come's finish and the promise."""
    replay, rng, noise, found = Replay(path, shuffled), random.Random(1), random.Random(2), []
    if learned:
        await replay.learn()
    async for rows in replay.batches(rng, 20, 60):
        after, slots, seconds = random_graph(rng, len(rows)), rng.choice([2, 4, 8]), [row.duration for row in rows]
        functions = [functools.partial(step_for(row.task) if learned else act_out, row) for row in rows]
        plan = plan_of(after, functions, [None if learned else each * noise.uniform(0.8, 1.2) for each in seconds])
        promised = await plan.promise(slots=slots) if learned else None
        took = await seconds_of(plan.run(slots=slots))
        found.append((took, lower_bound(after, seconds, slots), first_come(after, seconds, slots), promised))
    return found


async def run_scans(path):
    replay, rng, found = Replay(path), random.Random(3), []
    await replay.learn()
    tasks = len({row.task for row in replay.history})
    async for rows in replay.batches(rng, 10 * min(tasks, 15), 40 * min(tasks, 15)):
        groups = defaultdict(list)
        for row in rows:
            groups[row.task].append(row)
        scans = [(step_for(task), items, rng.choice([1, 4, 8])) for task, items in groups.items()]
        promises = [await promise_scan(step, items, concurrency=slots) for step, items, slots in scans]
        times = await asyncio.gather(*(seconds_of(ag.scan(step, items, concurrency=n)) for step, items, n in scans))
        found += [
            pair for pair, scan in zip(zip(times, promises, strict=True), scans, strict=True) if len(scan[1]) >= 5
        ]
    return found


async def run_steps(path):
    replay = Replay(path)
    await replay.learn()

    async def call(row):
        await replay.wait_for(row)
        promised = await promise(step_for(row.task), row)
        await step_for(row.task)(row)
        return row.duration, promised

    return await asyncio.gather(*map(call, replay.rows))


async def run_pool(path, slots, utilisation, tenants, seed):
    """The waits of Poisson arrivals, in the pool and first come, first served."""
    replay, rng, pool, starts = Replay(path), random.Random(seed), Pool(slots), []
    if not tenants:
        replay.history, replay.rows = (
            [row._replace(tenant=None) for row in rows] for rows in (replay.history, replay.rows)
        )
    await replay.learn()
    rate, arrivals, free_at, in_order = (
        utilisation * slots / fmean(row.duration for row in replay.rows),
        {},
        [0] * slots,
        [],
    )
    async with asyncio.TaskGroup() as group:
        for row in replay.rows:
            await asyncio.sleep(rng.expovariate(rate))
            arrivals[id(row)] = now()
            group.create_task(step_for(row.task, pool)(row, starts))
            start = max(now(), free_at[0])
            heapq.heapreplace(free_at, start + row.duration)
            in_order.append(start - now())
    return [start - arrivals[row] for row, start in starts], in_order


def virtually(function, *args):
    return alone(ag.testing.run, functools.partial(function, *args))


def with_total(results):
    return [*results.items(), ("all", [each for found in results.values() for each in found])]


def table(*columns):
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def line(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


@functools.cache
def plans_on(path, learned, shuffled=False):
    return virtually(run_plans, path, learned, shuffled)


def plans(paths):
    table("Durations", "Predictions", "Graphs", "Over the bound: mean", "p90", "First-come's mean", "Time saved")
    for learned in (False, True):
        results = {name: plans_on(path, learned) for name, path in paths.items()}
        for name, found in with_total(results):
            over = [took / bound - 1 for took, bound, _, _ in found]
            figures = fmean(over), quantiles(over, n=10)[-1], fmean(first / bound - 1 for _, bound, first, _ in found)
            saved = fmean(1 - took / first for took, _, first, _ in found)
            line(name, "learned" if learned else "±20%", len(found), *(f"{each:.1%}" for each in (*figures, saved)))


def pool(paths):
    table("Slots", "Busy", "Tenants", "Mean wait", "First-come's", "Ratio", "Longest wait", "First-come's")
    for (slots, utilisation), tenants in product(((1, 0.9), (4, 0.8), (4, 0.95), (16, 0.9)), (False, True)):
        runs = [virtually(run_pool, paths["agent_tool_calls"], slots, utilisation, tenants, seed) for seed in (1, 2)]
        ours, theirs = ([wait for run in runs for wait in run[side]] for side in (0, 1))
        means, longest = ([f"{figure(waits):,.0f} s" for waits in (ours, theirs)] for figure in (fmean, max))
        line(
            slots,
            f"{utilisation:.0%}",
            "yes" if tenants else "no",
            *means,
            f"{fmean(ours) / fmean(theirs):.2f}",
            *longest,
        )


def promises(paths):
    table("Work", "Durations", "Promises", "None made", "Within p95", "Within expected", "Under p5", "p95 ÷ actual")
    for kind, run in (
        ("step", functools.partial(virtually, run_steps)),
        ("scan", functools.partial(virtually, run_scans)),
        ("plan", lambda path: [(took, promised) for took, _, _, promised in plans_on(path, True)]),
        ("plan, rows shuffled", lambda path: [(took, promised) for took, *_, promised in plans_on(path, True, True)]),
    ):
        results = {name: run(path) for name, path in paths.items()}
        for name, found in with_total(results):
            made = [(took, promised) for took, promised in found if promised is not None]
            held = (fmean(took <= getattr(each, part) for took, each in made) for part in ("p95", "expected", "p5"))
            width = median(promised.p95 / max(took, 0.001) for took, promised in made)
            line(kind, name, len(made), len(found) - len(made), *(f"{share:.1%}" for share in held), f"{width:.1f}")


async def big_plan(count, *, chain, in_run=False):
    rng = random.Random(4)
    after = [[node - 1][:node] for node in range(count)] if chain else random_graph(rng, count)
    seconds = [rng.uniform(1, 10) for _ in after]
    plan = plan_of(after, [functools.partial(asyncio.sleep, each) for each in seconds], seconds)
    async with ag.resumable(str(count), store="memory://scale") if in_run else ag.budget():
        with ag.budget(1.5 * lower_bound(after, seconds, 8)):
            await seconds_of(plan.run(slots=8))


async def cpu_seconds(work, count):
    """In all, and without the garbage collector, whose full passes only a large heap sets off."""
    await work(50)
    gc.collect()
    marks = []
    gc.callbacks.append(lambda *_: marks.append(time.process_time()))
    began = time.process_time()
    await work(count)
    seconds = time.process_time() - began
    gc.callbacks.pop()
    return seconds, seconds - sum(marks[1::2]) + sum(marks[::2])


def scale(_):
    table("Work", "Size", "CPU", "A tenth of it", "Ratio", "Without the collector")
    for name, work, count in (
        ("plan, a chain", functools.partial(big_plan, chain=True), 10_000),
        ("plan, random", functools.partial(big_plan, chain=False), 10_000),
        ("plan, random, in a run", functools.partial(big_plan, chain=False, in_run=True), 10_000),
    ):
        large, small = (min(virtually(cpu_seconds, work, size) for _ in range(2)) for size in (count, count // 10))
        ratios = (f"{big / little:.1f}" for big, little in zip(large, small, strict=True))
        line(name, f"{count:,}", f"{large[0]:.2f} s", f"{small[0]:.3f} s", *ratios)


PARTS = {"plans": plans, "pool": pool, "promises": promises, "scale": scale}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--shared", type=Path, required=True, help="the folder that holds durations/")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    paths = {name: arguments.shared.resolve() / "durations" / f"{name}.csv.gz" for name in FILES}
    for part in arguments.parts or PARTS:
        PARTS[part](paths)


if __name__ == "__main__":
    main()
