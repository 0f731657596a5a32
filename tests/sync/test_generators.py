"""Which thread a blocking generator runs in, and how it ends."""

import sqlite3
import threading

import pytest

from agentguard import sync as ag


def test_an_inline_generator_stays_in_the_callers_thread_and_replays():
    connection = sqlite3.connect(":memory:")  # It refuses other threads.
    started = []

    @ag.step(isolate="inline", idempotent=True, timeout=60)
    def rows():
        started.append(True)
        for (number,) in connection.execute("select 1 union select 2"):
            yield number

    for _ in range(2):
        with ag.resumable("rows"):
            assert list(rows()) == [1, 2]
    assert len(started) == 1
    connection.close()


@pytest.mark.parametrize("ending", ["closed", "expired"])
def test_an_inline_generator_cleans_up_in_the_callers_thread(ending):
    cleaned = []

    @ag.step(isolate="inline", idempotent=True, attempts=1, timeout=0.5 if ending == "expired" else 60)
    def count():
        try:
            yield 1
            ag.sleep(60)
        finally:
            cleaned.append(threading.current_thread())

    numbers = count()
    assert next(numbers) == 1
    if ending == "closed":
        numbers.close()
    else:
        threading.Event().wait(0.55)
        with pytest.raises(ag.BudgetExceeded):
            next(numbers)
    assert cleaned == [threading.current_thread()]


@pytest.mark.parametrize("options", [{}, {"isolate": "inline"}])
def test_a_budget_that_spans_a_yield_ends_inside_the_generator(options):
    @ag.step(**options)
    def words():
        with ag.budget(0, optional=True):
            yield "first"
            ag.check()
            yield "skipped"
        yield "last"

    assert list(words()) == ["first", "last"]


def test_a_fallback_generator_that_blocks_frees_its_reader():
    release, returned = threading.Event(), []

    def backup():
        yield "one"
        returned.append(release.wait(10))
        yield "two"

    @ag.step(fallback=lambda error: backup(), idempotent=True, attempts=1)
    def words():
        raise ConnectionError
        yield

    seen = []
    with pytest.raises(ag.BudgetExceeded), ag.budget(0.7):
        seen.extend(words())
    assert (seen, returned) == (["one"], [])
    release.set()
