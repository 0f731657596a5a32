"""What is particular to blocking steps. tests/both_styles.py runs the shared behaviour."""

import asyncio
import contextvars
import functools
import inspect
import os
import sqlite3
import subprocess
import sys
import threading
import time

import pytest

import agentguard
from agentguard import sync as ag
from agentguard.scheduling import Pool
from tests.support import eventually, kinds, virtual_blocking


def where():
    return threading.current_thread()


def test_it_has_the_same_names():
    blocking = {"step", "scan", "run_process", "wait_for", "sleep"}
    for name in agentguard.__all__:
        assert (getattr(ag, name) is getattr(agentguard, name)) == (name not in blocking), name
    for name in blocking:
        assert not inspect.iscoroutinefunction(getattr(ag, name))
        assert (
            inspect.signature(getattr(ag, name)).parameters.keys()
            == inspect.signature(getattr(agentguard, name)).parameters.keys()
        )


def test_a_body_gets_a_thread_only_when_a_deadline_applies():
    me = where()
    assert ag.step(where)() is me
    assert ag.step(where, timeout=60)() is not me
    assert ag.step(where, idle=60)() is not me
    with ag.budget(60):
        assert ag.step(where)() is not me
        assert ag.step(where, isolate="inline", timeout=60)() is me


def test_the_caller_is_freed_while_the_body_runs_on():
    release = threading.Event()
    with pytest.raises(ag.BudgetExceeded) as caught, ag.budget(0.05, name="outer"):
        ag.step(release.wait, timeout=600)()
    assert caught.value.path == "outer"
    assert ag.stray_threads() >= 1
    release.set()


def test_an_inline_step_stops_at_a_check_and_keeps_its_hooks_in_the_thread():
    connection = sqlite3.connect(":memory:")  # It refuses any other thread.

    @ag.step(isolate="inline", timeout=0.02, fallback=lambda error: connection.execute("select 7").fetchone())
    def spin():
        ag.cleanup(connection.execute, "create table cleaned (x)")
        while True:
            ag.check()

    assert spin() == (7,)
    assert connection.execute("select count(*) from cleaned").fetchone() == (0,)


def test_a_body_sees_the_callers_context_variables():
    user = contextvars.ContextVar("user")
    user.set("ann")
    assert ag.step(lambda: user.get(), timeout=60)() == "ann"


def test_methods_bind_with_their_variants():
    class Shop:
        rate = 2

        @ag.step(timeout=60)
        def price(self, count):
            return self.rate * count

        @ag.step
        @classmethod
        def kind(cls):
            return cls

        @ag.step
        @staticmethod
        def counting(count):
            yield from range(count)

    shop = Shop()
    assert (shop.price(3), Shop.price(shop, 4), shop.price.with_options(timeout=1)(5)) == (6, 8, 10)
    assert (Shop.kind(), list(shop.counting(2))) == (Shop, [0, 1])


def test_async_bodies_and_fallbacks_can_be_called_from_blocking_code():
    async def hang():
        await asyncio.sleep(600)

    async def instead(error):
        return type(error).__name__

    assert ag.step(hang, timeout=0.01, fallback=instead)() == "BudgetExceeded"


def test_an_isolated_step_runs_in_another_process():
    assert ag.step(os.getpid, isolate="process")() != os.getpid()


@virtual_blocking
def test_a_hedge_races_a_slow_call():
    naps = [100, 1]

    @ag.step(idempotent=True, hedge=2)
    def fetch():
        ag.sleep(naps.pop(0))
        return "answer"

    with ag.budget(600) as scope:
        assert fetch() == "answer"
    assert scope.elapsed == 3


@virtual_blocking
def test_a_breaker_opens_and_closes_again():
    healthy = []

    @ag.step(idempotent=True, attempts=1, breaker=ag.Breaker(failures=2, recovery=30))
    def fetch():
        if not healthy:
            raise ConnectionError

    for expected in (ConnectionError, ConnectionError, ag.BreakerOpen):
        with pytest.raises(expected):
            fetch()
    healthy.append(True)
    ag.sleep(31)
    assert fetch() is None


def test_threads_share_a_pools_slots():
    pool, lock, running, most = Pool(2), threading.Lock(), [], []

    def work():
        with lock:
            running.append(1)
            most.append(len(running))
        time.sleep(0.005)
        with lock:
            running.pop()

    def in_a_slot():
        with pool.slot():
            work()

    threads = [threading.Thread(target=each) for each in [ag.step(work, pool=pool), in_a_slot] * 6]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(most), max(most), pool.in_use) == (12, 2, 0)


@virtual_blocking
def test_a_limit_is_learned():
    @ag.step(timeout=ag.learned(default=3600), idempotent=True, attempts=1)
    def work(seconds):
        ag.sleep(seconds)

    for _ in range(60):
        work(2)
    with pytest.raises(ag.BudgetExceeded) as caught:
        work(3000)
    assert 2 < caught.value.limit < 300


def test_spend_is_capped_across_the_bodys_thread():
    @ag.step(timeout=60)
    def paid():
        ag.spend(dollars=0.4)

    with ag.budget(dollars=1, optional=True) as scope:
        for _ in range(10):
            paid()
    assert scope.spent.dollars < 1.3


def test_a_steps_span_is_the_parent_of_those_in_its_thread(spans):
    inner = ag.step(lambda: None, name="inner")
    with ag.budget(60, name="top"):
        ag.step(lambda: inner(), name="outer")()
    child, parent, top = spans()
    assert (child.name, parent.name) == ("execute_tool inner", "execute_tool outer")
    assert (child.parent.span_id, parent.parent.span_id) == (parent.context.span_id, top.context.span_id)


def test_a_generator_makes_each_item_when_asked_and_in_one_thread():
    log = []

    @ag.step(idle=60)
    def count():
        try:
            for number in range(5):
                log.append(where())
                yield number
        finally:
            log.append("closed")

    numbers = count()
    assert [next(numbers), next(numbers)] == [0, 1]
    numbers.close()
    assert log == [log[0], log[0], "closed"]


def test_a_generator_that_goes_silent_frees_its_reader(events):
    release = threading.Event()

    @ag.step(idle=0.3)
    def words():
        yield "one"
        release.wait()

    stream = words()
    assert next(stream) == "one"
    with pytest.raises(ag.BudgetExceeded) as caught:
        next(stream)
    release.set()
    assert caught.value.reason == "idle"
    assert "timeout" in kinds(events)


def test_a_scan_reads_items_and_reports_in_the_callers_thread():
    connection, seen = sqlite3.connect(":memory:"), []
    rows = connection.execute("select 1 union select 2 union select 3")
    together = threading.Barrier(3)

    def double(row):
        together.wait(60)
        return row[0] * 2

    result = ag.scan(double, rows, on_progress=lambda ended, total: seen.append((ended, where())))
    assert [value for _, value in result.done] == [2, 4, 6]
    assert seen == [(ended, where()) for ended in (1, 2, 3)]


def test_a_scan_of_an_inline_step_stays_in_the_callers_thread():
    step = ag.step(lambda prefix, item: (prefix, where()), isolate="inline")
    assert ag.scan(functools.partial(step, "p"), ["a", ""]).done[0] == ("a", ("p", where()))


def test_a_scan_does_not_skip_a_decorator_around_a_step():
    step = ag.step(lambda item: item)

    @functools.wraps(step)
    def negated(item):
        return -step(item)

    assert ag.scan(negated, [1]).done == [(1, -1)]


def test_a_callback_that_raises_ends_the_scan():
    started = []

    def fail(ended, total):
        raise KeyError

    def nap(item):
        started.append(item)
        ag.sleep(0 if item == 0 else 600)

    with pytest.raises(KeyError):
        ag.scan(nap, range(100), concurrency=2, on_progress=fail)
    assert len(started) <= 3
    eventually(lambda: not ag.stray_threads())


def test_everything_works_under_a_running_loop_as_in_a_notebook():
    calls = []

    @ag.step(timeout=60, idempotent=True, backoff=0.001)
    def flaky(item):
        calls.append(item)
        if len(calls) == 1:
            raise ConnectionError
        return item

    async def cell():
        with ag.resumable("notebook"), ag.budget(60):
            return flaky(0), ag.scan(flaky, [1]).done, ag.run_process(["echo", "hi"]).stdout

    async def napping():
        await asyncio.sleep(3600)
        return asyncio.get_running_loop().time()

    async def test_in_a_cell():
        return ag.testing.run(napping)

    assert asyncio.run(cell()) == asyncio.run(cell()) == (0, [(1, 1)], b"hi\n")
    assert calls == [0, 0, 1]
    assert asyncio.run(test_in_a_cell()) == 3600


def test_a_body_may_run_an_event_loop_of_its_own():
    @agentguard.step
    async def inner():
        await asyncio.sleep(0)
        return agentguard.remaining()

    assert 0 < ag.step(lambda: asyncio.run(inner()), isolate="inline", timeout=60)() <= 60


def test_a_plan_runs_plain_nodes_and_steps():
    plan = ag.scheduling.Plan("report")
    plan.add("fetch", ag.step(lambda page: page * 2, idempotent=True), args=(4,), expected=1)
    plan.add("write", lambda: f"got {plan.results['fetch']}", after="fetch", expected=2, idempotent=True)
    assert plan.promise().expected == pytest.approx(3, rel=0.3)
    assert plan.run().done == {"fetch": 8, "write": "got 8"}


def test_an_own_loop_answers_on_time_and_resumes():
    guard, asked, release = ag.agents.AgentGuard(tools={"hang": {"timeout": 0.05}}), [], threading.Event()

    def ask(turn) -> str:
        asked.append(turn.messages[-1]["content"])
        return "answer"

    @ag.step(isolate="inline")
    def pay(cents: int) -> bool:
        asked.append(cents)
        return where() is threading.main_thread()

    def agent():
        with ag.resumable("agent"), ag.budget(600):
            late = guard.call_tool("hang", lambda: release.wait(), {}, call_id="1")
            paid = guard.call_tool("pay", pay, {"cents": 5}, call_id="2")
            return late.reason, paid, guard.call_model(ask, [{"role": "user", "content": "question"}])

    assert agent() == agent() == ("timeout", True, "answer")
    assert len(asked) == 2 and asked[0] == 5 and asked[1].startswith("question")
    release.set()


@pytest.mark.parametrize(
    "work",
    [
        lambda: ag.run_process(["sleep", "60"]),
        lambda: ag.scan(ag.sleep, [60]),
        lambda: ag.step(asyncio.sleep)(60),
    ],
    ids=["command", "scan", "async step"],
)
def test_an_idle_limit_cuts_work_that_runs_on_another_loop(work):
    with ag.budget(30, idle=0.1, optional=True) as scope:
        work()
    assert scope.elapsed < 20


def test_heartbeats_from_a_scan_keep_its_callers_idle_limit_away():
    def item(number):
        ag.sleep(6)
        ag.heartbeat()

    def main():
        with ag.budget(idle=10):
            return ag.scan(item, range(5), concurrency=1).complete

    assert ag.testing.run_blocking(main)


def test_a_generator_left_open_does_not_delay_exit():
    program = """
from agentguard import sync as ag
from agentguard._budgets import blocking_loop

blocking_loop._EXIT_GRACE = 600

@ag.step
def count():
    yield from range(2)

numbers = count()
print(next(numbers))
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60).stdout == b"0\n"


def test_async_scans_and_plans_run_blocking_steps_side_by_side():
    together = threading.Barrier(2)

    @ag.step
    def meet(number):
        together.wait(10)
        return number

    assert asyncio.run(agentguard.scan(meet, [1, 2])).done == [(1, 1), (2, 2)]
    plan = agentguard.scheduling.Plan()
    plan.add("a", meet, args=(1,))
    plan.add("b", meet, args=(2,))
    assert asyncio.run(plan.run()).done == {"a": 1, "b": 2}
