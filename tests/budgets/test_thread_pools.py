import asyncio
import contextvars
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry import trace

import agentguard as ag
from agentguard.budgets import current_budget
from agentguard.telemetry import trace_headers
from tests.support import eventually, run_script

theirs = contextvars.ContextVar("theirs", default="unset")


@pytest.fixture
def pool():
    with ThreadPoolExecutor(1) as pool:
        yield pool


def test_work_inherits_the_budget_and_no_other_context(pool):
    def submit():
        theirs.set("set")
        with ag.budget(500, name="outer"):
            return pool.submit(lambda: (current_budget().path, ag.remaining(), theirs.get())).result()

    path, left, other = contextvars.copy_context().run(submit)
    assert (path, other) == ("outer", "unset")
    assert 400 < left <= 500
    assert pool.submit(ag.remaining).result() == math.inf


def test_work_that_outlives_its_block_passes_to_the_next_one_out(pool):
    go = threading.Semaphore(0)
    seen = []

    def look():
        with ag.budget(name="own"):
            for _ in range(3):
                go.acquire()
                seen.append(ag.remaining())

    with ag.budget(5000):
        with ag.budget(500):
            work = pool.submit(look)
            go.release()
            eventually(lambda: seen)
        go.release()
        eventually(lambda: len(seen) == 2)
    go.release()
    work.result()
    assert seen[0] <= 500 < seen[1] <= 5000
    assert seen[2] == math.inf


def test_work_whose_block_ran_out_of_time_stays_out_of_time(pool):
    left = threading.Event()

    def check_later():
        left.wait()
        ag.check()

    async def main():
        with ag.budget(0.05, name="short", optional=True):
            work = pool.submit(check_later)
            await asyncio.sleep(60)
        left.set()
        return work.exception()

    assert asyncio.run(main()).path == "short"


def test_an_effect_in_an_executor_belongs_to_the_run():
    paid = []

    @ag.step
    async def pay(cents):
        paid.append(cents)

    async def main():
        async with ag.resumable("order"):
            await asyncio.get_running_loop().run_in_executor(None, lambda: asyncio.run(pay(25)))

    asyncio.run(main())
    asyncio.run(main())
    assert paid == [25]


def test_a_setting_turns_it_off(pool):
    ag.configure(thread_pools=False)
    with ag.budget(5):
        assert pool.submit(ag.remaining).result() == math.inf


def test_importing_the_library_hooks_nothing():
    script = """
        from concurrent.futures import ThreadPoolExecutor
        before = ThreadPoolExecutor.submit
        import agentguard as ag
        print(ThreadPoolExecutor.submit is before)
        with ag.budget(1):
            print(ThreadPoolExecutor.submit is before)
    """
    assert run_script(script) == (0, "True\nFalse\n")


def test_our_spans_in_a_pool_continue_the_submitters_trace_and_no_other_span_does(pool, spans):
    def work():
        with ag.budget(name="inside"):
            pass
        trace.get_tracer("theirs").start_span("theirs").end()
        return trace_headers()

    with ag.budget(name="outside"):
        assert pool.submit(work).result() == trace_headers() != {}
    inside, theirs, outside = spans()
    assert (inside.parent, theirs.parent) == (outside.context, None)
    assert pool.submit(trace_headers).result() == {}
