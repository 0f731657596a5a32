"""How late a caller is freed from each kind of hang, what timeouts leave behind, and what a process call costs.

python -m benchmarks.hangs [--rounds N] [--only TEXT]
python -m benchmarks.hangs --leaks [COUNT]
python -m benchmarks.hangs --overhead
"""

import argparse
import asyncio
import gc
import logging
import math
import os
import random
import re
import statistics
import subprocess
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context

import anyio
import anyio.to_process
import httpx
import psutil

import agentguard as ag
from agentguard.http import guard

LIMIT = 0.05
HANG = 0.6
"""Every hang ends by itself after about this long, or a peer that cannot stop it would never return."""
SLEEP = ["sleep", f"{HANG}000{os.getpid()}"]
"""Tells this run's processes from any other's."""
PIPELINE = f"{' '.join(SLEEP)} | cat | cat"
DEAF_TREE = f"trap '' TERM; {' '.join(SLEEP)} & wait"

Work = Callable[[], Awaitable[object]]


async def swallow(seconds: float) -> None:
    until = time.monotonic() + seconds
    while (left := until - time.monotonic()) > 0:
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(left)


def backtrack(length: int) -> None:
    re.match("(a+)+$", "a" * length + "b")


sleep_in_thread = ag.step(lambda seconds: time.sleep(seconds), name="sleep")
swallow_in_task = ag.step(swallow, isolate="task")
swallow_in_process = ag.step(swallow, isolate="process")
backtrack_in_process = ag.step(backtrack, isolate="process")


async def asyncio_shell(command: str) -> None:
    process = await asyncio.create_subprocess_shell(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    await process.communicate()


@asynccontextmanager
async def hanging_server() -> AsyncIterator[str]:
    """Serves /ok, /silent and /trickle on loopback."""

    async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError, asyncio.CancelledError):
            path = (await reader.readuntil(b"\r\n\r\n")).split()[1]
            size = 1 if path == b"/ok" else int(HANG / 0.01)
            if path == b"/silent":
                await asyncio.wait_for(reader.read(), HANG)
            else:
                writer.write(b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: %d\r\n\r\n" % size)
                for _ in range(size):
                    writer.write(b"x")
                    await writer.drain()
                    await asyncio.sleep(0.01)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"


def client(url: str) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=url, limits=httpx.Limits(max_connections=4), trust_env=False)


@dataclass(frozen=True)
class Hang:
    """The same hang as each library's users would write it."""

    ours: Work
    with_asyncio: Work
    with_anyio: Work
    warm_up: Work | None = None
    """Makes sure that the deadline meets the hang, and not a worker that is still starting."""


def hangs(guarded: httpx.AsyncClient, bare: httpx.AsyncClient) -> dict[str, Hang]:
    polite, stubborn = partial(asyncio.sleep, HANG), partial(swallow, HANG)

    def in_thread(ours: Work, *call: object, warm_up: Work | None = None) -> Hang:
        return Hang(ours, partial(asyncio.to_thread, *call), partial(anyio.to_thread.run_sync, *call), warm_up)

    def in_shell(line: str) -> Hang:
        return Hang(partial(ag.run_process, line), partial(asyncio_shell, line), partial(anyio.run_process, line))

    def over_http(path: str) -> Hang:
        return Hang(partial(guarded.get, path), partial(bare.get, path), partial(bare.get, path))

    return {
        "polite async": Hang(polite, polite, polite),
        "plain function": in_thread(partial(sleep_in_thread, HANG), time.sleep, HANG),
        "swallows cancellation, task": Hang(partial(swallow_in_task, HANG), stubborn, stubborn),
        "swallows cancellation, process": Hang(
            partial(swallow_in_process, HANG), stubborn, stubborn, partial(swallow_in_process, 0)
        ),
        "runaway regex": in_thread(
            partial(backtrack_in_process, 23), backtrack, 23, warm_up=partial(backtrack_in_process, 1)
        ),
        "shell pipeline": in_shell(PIPELINE),
        "tree that ignores TERM": in_shell(DEAF_TREE),
        "silent server": over_http("/silent"),
        "trickling server": over_http("/trickle"),
    }


def sleepers() -> int:
    return sum(process.info["cmdline"] == SLEEP for process in psutil.process_iter(["cmdline"]))


async def lateness(library: str, work: Work) -> float:
    deadline = time.monotonic() + LIMIT
    with suppress(TimeoutError, httpx.TransportError):
        if library == "asyncio.timeout":
            async with asyncio.timeout(LIMIT):
                await work()
        else:
            with (ag.budget if library == "agentguard" else anyio.fail_after)(LIMIT):
                await work()
    return time.monotonic() - deadline


async def compare_lateness(rounds: int, only: str) -> None:
    print(f"Milliseconds late under a {LIMIT} s limit, p50 / p99; * left processes running.")
    print(f"{rounds} rounds, with the peers in every tenth, since they sit most hangs out.\n")
    libraries = ("agentguard", "asyncio.timeout", "anyio.fail_after")
    print(f"{'':32}" + "".join(f"{library:>20}" for library in libraries))
    async with hanging_server() as url, guard(client(url)) as guarded, client(url) as bare:
        for each in (guarded, bare):
            await each.get("/ok")
        for name, hang in hangs(guarded, bare).items():
            if only not in name:
                continue
            late: dict[str, list[float]] = {library: [] for library in libraries}
            leaky = set()
            for number in range(rounds):
                if hang.warm_up:
                    await hang.warm_up()
                entrants = list(zip(libraries, (hang.ours, hang.with_asyncio, hang.with_anyio), strict=True))
                for library, work in entrants[: 1 if number % 10 else None]:
                    late[library].append(1000 * await asyncio.create_task(lateness(library, work)))
                    while sleepers():
                        leaky.add(library)
                        await asyncio.sleep(0.05)
            cells = (
                f"{statistics.median(times):.1f} / {sorted(times)[math.ceil(0.99 * len(times)) - 1]:.1f}"
                + ("*" if library in leaky else " ")
                for library, times in late.items()
            )
            print(f"{name:32}" + "".join(f"{cell:>20}" for cell in cells), flush=True)


def census() -> dict[str, int]:
    gc.collect()
    process = psutil.Process()
    return {
        "tasks": len(asyncio.all_tasks()),
        "threads": threading.active_count(),
        "processes": len(process.children(recursive=True)) + sleepers(),
        "sockets": len(process.net_connections("all")),
        "descriptors": process.num_fds(),
    }


@dataclass(frozen=True)
class Leaks:
    before: dict[str, int]
    after: dict[str, int]
    timeouts: Counter[str]
    answers: int
    """Of eight requests at once, made afterwards through the same pool of four."""


async def count_leaks(count: int, patience: float = 20) -> Leaks:
    """Meet ``count`` timeouts of every kind, at random moments, and wait for idle threads and workers to retire."""
    chance = random.Random(0)
    timeouts: Counter[str] = Counter()
    async with hanging_server() as url, guard(client(url)) as guarded, client(url) as bare:
        kinds = hangs(guarded, bare)
        # Each kill of a worker costs the start of another.
        names = [name for name, hang in kinds.items() for _ in range(1 if hang.warm_up else 10)]

        async def time_out(numbers: range) -> None:
            for number in numbers:
                name = names[number * 7 % len(names)]
                hang = kinds[name]
                if hang.warm_up and chance.random() < 0.7:
                    await hang.warm_up()
                try:
                    with ag.budget(chance.uniform(0, 0.03)):
                        await hang.ours()
                except ag.BudgetExceeded:
                    timeouts[name] += 1

        before = census()
        await asyncio.gather(*(time_out(range(start, count, 16)) for start in range(16)))
        with ag.budget(patience):
            responses = await asyncio.gather(*(guarded.get("/ok") for _ in range(8)))
        until = time.monotonic() + patience
        while (after := census()) != before and time.monotonic() < until:
            await asyncio.sleep(0.2)
    return Leaks(before, after, timeouts, sum(response.text == "x" for response in responses))


async def report_leaks(count: int) -> None:
    leaks = await count_leaks(count)
    print(f"{leaks.timeouts.total():,} timeouts: {dict(leaks.timeouts)}")
    for name, before in leaks.before.items():
        print(f"{name:12} {before:4} before {leaks.after[name]:4} after")
    print(f"{leaks.answers} of 8 requests answered through a pool of 4")
    if leaks.after != leaks.before or leaks.answers != 8:
        raise SystemExit("something leaked")


async def compare_overhead() -> None:
    loop = asyncio.get_running_loop()
    isolated = ag.step(backtrack, isolate="process", timeout=30)
    echo = ag.step(bytes.lower, isolate="process", timeout=30)
    megabyte = bytes(1 << 20)
    flood = ["head", "-c", "20000000", "/dev/zero"]
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:

        def in_workers(step: Callable[..., Awaitable[object]], *call: object) -> dict[str, Work]:
            return {
                "agentguard": partial(step, *call[1:]),
                "anyio.to_process": partial(anyio.to_process.run_sync, *call, cancellable=True),
                "ProcessPoolExecutor": partial(loop.run_in_executor, executor, *call),
            }

        def as_command(command: list[str]) -> dict[str, Work]:
            return {"agentguard": partial(ag.run_process, command), "anyio": partial(anyio.run_process, command)}

        for title, repeats, entrants in (
            ("isolated call", 2000, in_workers(isolated, backtrack, 1)),
            ("isolated call, 1 MB each way", 100, in_workers(echo, bytes.lower, megabyte)),
            ("run true", 500, as_command(["true"])),
            ("run, 20 MB of output", 20, as_command(flood)),
        ):
            times: dict[str, list[float]] = {name: [] for name in entrants}
            for _ in range(10):
                for name, work in entrants.items():
                    for _ in range(repeats // 10):
                        started = time.perf_counter()
                        await work()
                        times[name].append(1e6 * (time.perf_counter() - started))
            print(f"{title}: " + ", ".join(f"{name} {statistics.median(each):,.0f} µs" for name, each in times.items()))
            if title == "isolated call":
                print("  the first, cold: " + ", ".join(f"{name} {t[0] / 1000:.0f} ms" for name, t in times.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--only", default="", help="the hangs whose name holds this text")
    parser.add_argument("--leaks", type=int, nargs="?", const=10_000, metavar="COUNT")
    parser.add_argument("--overhead", action="store_true")
    options = parser.parse_args()
    logging.getLogger("agentguard").setLevel(logging.ERROR)  # Each stray is a warning.
    if options.leaks:
        asyncio.run(report_leaks(options.leaks))
    elif options.overhead:
        asyncio.run(compare_overhead())
    else:
        asyncio.run(compare_lateness(options.rounds, options.only))


if __name__ == "__main__":
    main()
