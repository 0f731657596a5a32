"""The other interfaces, small and large, each beside the plain way to do the same: python -m benchmarks.wide"""

import asyncio
import os
import statistics
import subprocess
import sys
import time
import uuid

import anyio
import anyio.to_process
import anyio.to_thread
import pydantic

import agentguard as ag
from agentguard.prediction import live
from benchmarks import blocking
from benchmarks.timing import alone, interleave, micros, repeated, use_cached_bytecode


async def nothing(item=None):
    return item


async def plain_step():
    async def by_hand():
        with anyio.fail_after(10):
            await anyio.to_thread.run_sync(os.getpid, abandon_on_cancel=True)

    calls = {"ours": ag.step(os.getpid, timeout=10), "fail_after + to_thread": by_hand}
    return await interleave({name: repeated(call, 1000) for name, call in calls.items()}, 9)


async def isolated_step():
    async def by_hand():
        with anyio.fail_after(10):
            await anyio.to_process.run_sync(os.getpid, cancellable=True)

    calls = {"ours": ag.step(os.getpid, timeout=10, isolate="process"), "fail_after + to_process": by_hand}
    return await interleave({name: repeated(call, 300) for name, call in calls.items()}, 9)


async def command():
    calls = {"ours": lambda: ag.run_process(["true"]), "anyio.run_process": lambda: anyio.run_process(["true"])}
    return await interleave({name: repeated(call, 100) for name, call in calls.items()}, 9)


async def learned_step():
    ag.configure(retrain=False)
    calls = {"ours": ag.step(nothing, timeout=ag.learned(60)), "a fixed limit": ag.step(nothing, timeout=60)}
    try:
        return await interleave({name: repeated(call, 2000) for name, call in calls.items()}, 9)
    finally:
        live.flush()


async def stream():
    async def items():
        for item in range(2000):
            yield item

    async def ours():
        return len([item async for item in ag.step(items, idle=10, timeout=60)()])

    async def by_hand():
        source, count = items(), 0
        while True:
            with anyio.fail_after(10):
                if await anext(source, None) is None:
                    return count
            count += 1

    return await interleave({"ours": ours, "fail_after around anext": by_hand}, 9)


async def scan(count):
    step = ag.step(nothing, timeout=10, idempotent=True)

    async def ours():
        return len((await ag.scan(step, range(count))).done)

    async def by_hand():
        slots = asyncio.Semaphore(8)

        async def one(item):
            async with slots, asyncio.timeout(10):
                return await nothing(item)

        return len(await asyncio.gather(*map(one, range(count))))

    return await interleave({"ours": ours, "gather + Semaphore + timeout": by_hand}, 1 if count > 1000 else 51)


def durable(steps, size, idempotent=True, store=None, given=None):
    payload = os.urandom(size // 2).hex()

    @ag.step(idempotent=idempotent)
    async def work(index: int, given: object) -> str:
        return payload

    async def contender():
        async with ag.resumable(uuid.uuid4().hex, store=store):
            for index in range(steps):
                await work(index, given)
        return steps

    return contender


async def effect():
    return await interleave({"ours": durable(500, 1024, False), "an idempotent one": durable(500, 1024)}, 9)


class Finding(pydantic.BaseModel):
    line: int
    text: str
    tags: list[str]


async def with_argument(kind):
    """An argument is fingerprinted, and compared before and after the call."""
    messages = [{"role": "user", "content": [{"type": "text", "text": f"{n:03}" * 100}]} for n in range(200)]
    given = messages if kind == "messages" else [Finding(line=n, text="unused", tags=["style"]) for n in range(200)]
    return await interleave({"ours": durable(50, 1024, given=given), "one given a number": durable(500, 1024)}, 9)


async def megabyte():
    async def bare():
        with open("bare", "ab", buffering=0) as file:
            for _ in range(20):
                file.write(bytes(2**20))
                os.fsync(file.fileno())
        return 20

    return await interleave({"ours": durable(20, 2**20), "write + fsync": bare}, 7)


async def other_store(kind):
    from tests.stores import servers

    os.environ.update(servers.AWS_ENVIRONMENT)
    with servers.running_redis() if kind == "redis" else servers.running_s3() as port:
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
        url = f"redis://127.0.0.1:{port}" if kind == "redis" else f"s3://{servers.BUCKET}/benchmark"
        try:
            return await interleave({"ours": durable(200, 1024, store=url), "on SQLite": durable(200, 1024)}, 5)
        finally:
            live.flush()


def other_loop(backend):
    async def by_hand():
        with anyio.fail_after(10):
            await nothing()

    calls = {"ours": ag.step(nothing, timeout=10, idempotent=True), "fail_after alone": by_hand}
    contenders = {name: repeated(call, 2000) for name, call in calls.items()}
    options = {"backend": "trio"} if backend == "trio" else {"backend_options": {"use_uvloop": True}}
    return anyio.run(interleave, contenders, 9, **options)


def start_up(*arguments):
    use_cached_bytecode()

    def took(*command):
        started = time.perf_counter()
        subprocess.run([sys.executable, *command], check=True, capture_output=True)
        return (time.perf_counter() - started) * 1e6

    rounds = [(took("-m", "agentguard", *arguments), took("-c", "import asyncio, click")) for _ in range(7)]
    return dict(
        zip(("ours", "importing asyncio and click"), map(statistics.median, zip(*rounds, strict=True)), strict=True)
    )


ROWS = {
    "Plain step, in a thread": (plain_step,),
    "Isolated step, warm": (isolated_step,),
    "`run_process`": (command,),
    "Blocking isolated step, warm": (blocking.isolated,),
    "Blocking `run_process`": (blocking.command,),
    "Step with a learned limit, history included": (learned_step,),
    "An item of a stream": (stream,),
    "An item of a blocking stream": (blocking.stream,),
    "An item of a blocking scan": (blocking.scan,),
    "An item of a scan of 100": (scan, 100),
    "An item of a scan of 1,000,000": (scan, 1_000_000),
    "Durable step that is not idempotent": (effect,),
    "Durable step given 200 chat messages": (with_argument, "messages"),
    "Durable step given 200 pydantic models": (with_argument, "models"),
    "Durable step with a 1 MB result": (megabyte,),
    "Durable step on Redis (loopback)": (other_store, "redis"),
    "Durable step on S3 (moto)": (other_store, "s3"),
    "Step on uvloop": (other_loop, "uvloop"),
    "Step on trio": (other_loop, "trio"),
    "`agentguard scan`, one item": (start_up, "scan", "x", "--", "true"),
    "`agentguard runs list`": (start_up, "runs", "list"),
    "`agentguard history show`": (start_up, "history", "show"),
    **{f"`agentguard {name} --help`": (start_up, name, "--help") for name in ("replay", "train", "dashboard")},
}


def main():
    print("| Work | Ours | Beside | Ratio |\n|---|---|---|---|")
    for title, how in ROWS.items():
        if all(word.lower() in title.lower() for word in sys.argv[1:]):
            (_, ours), (other, theirs) = alone(*how).items()
            print(f"| {title} | {micros(ours)} | {other}, {micros(theirs)} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
