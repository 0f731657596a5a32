"""The cost of a blocking step, beside what blocking code would use instead."""

import gc
import statistics
import subprocess
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from agentguard import sync as ag

ROUNDS = 21
CALLS = 1000


def work():
    return 1


def interleave(calls, times=CALLS):
    """As timing.interleave, with no event loop running."""
    samples = {name: [] for name in calls}
    for _ in range(ROUNDS + 1):
        for name, call in calls.items():
            gc.collect()
            started = time.perf_counter()
            for _ in range(times):
                call()
            samples[name].append((time.perf_counter() - started) / times * 1e6)
    return {name: statistics.median(values[1:]) for name, values in samples.items()}


def in_a_thread():
    ag.configure(thread_pools=False)  # So that the peer is bare.
    with ThreadPoolExecutor(1) as pool:
        step = ag.step(work, timeout=10, idempotent=True)
        return interleave({"ours": step, "ThreadPoolExecutor": lambda: pool.submit(work).result(10)})


def inline():
    import tenacity

    retry = tenacity.retry(stop=tenacity.stop_after_attempt(4), wait=tenacity.wait_exponential_jitter(), reraise=True)
    return interleave({"ours": ag.step(work, timeout=10, idempotent=True, isolate="inline"), "tenacity": retry(work)})


def isolated():
    with ProcessPoolExecutor(1) as pool:
        step = ag.step(work, timeout=10, isolate="process")
        return interleave({"ours": step, "ProcessPoolExecutor": lambda: pool.submit(work).result(10)}, 100)


def command():
    def by_hand():
        subprocess.run(["true"], capture_output=True, timeout=10, check=False)

    return interleave({"ours": lambda: ag.run_process(["true"]), "subprocess.run": by_hand}, 30)


def stream(count=200):
    def items():
        yield from range(count)

    def by_hand():
        source = items()
        while pool.submit(next, source, None).result(10) is not None:
            pass

    ag.configure(thread_pools=False)
    step = ag.step(items, timeout=10)
    with ThreadPoolExecutor(1) as pool:
        times = interleave({"ours": lambda: list(step()), "`next` in a ThreadPoolExecutor": by_hand}, 1)
    return {name: took / count for name, took in times.items()}


def scan(count=1000):
    ag.configure(thread_pools=False)
    step = ag.step(abs, timeout=10, idempotent=True)
    with ThreadPoolExecutor(8) as pool:
        calls = {
            "ours": lambda: ag.scan(step, range(count)),
            "ThreadPoolExecutor.map": lambda: list(pool.map(abs, range(count))),
        }
        return {name: took / count for name, took in interleave(calls, 1).items()}
