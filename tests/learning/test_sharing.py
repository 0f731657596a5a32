"""Other processes and threads, and stores that fail."""

import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

import agentguard as ag
from agentguard._budgets.protocols import Ending, Work
from agentguard._learning.intervals import Intervals
from agentguard._learning.live import allow, forecast, prepare
from agentguard._learning.service import LearningService, register
from agentguard._stores.memory import MemoryStore
from agentguard.prediction import live
from agentguard.testing import run
from tests.learning.conftest import EAGER
from tests.learning.helpers import around, python, rows, seed, sleeper, steady_rows, warm
from tests.support import eventually

WORKER = """
    import anyio, agentguard as ag

    tool = ag.step(name="tool", timeout=ag.learned(600))(anyio.sleep)

    async def main():
        for i in range(150):
            await tool(10 + i % 5 / 5)

    ag.testing.run(main)
"""


def test_what_another_process_learns_is_followed_without_a_restart(store, eager):
    assert run(sleeper(default=600), 10) == 600
    python(WORKER)
    eventually(lambda: forecast(Work("tool")).count == 151)
    assert run(sleeper(default=600), 10) < 60
    assert len(rows()) == 152


def test_fixed_limits_load_neither_the_predictor_nor_numpy_nor_psutil():
    done = python("""
        import asyncio, sys, agentguard as ag
        from agentguard.prediction import live

        @ag.step(timeout=5, idempotent=True)
        async def tool(i): ...

        async def main():
            async with ag.resumable("run"):
                for i in range(50):
                    await tool(i)

        asyncio.run(main())
        live.flush()
        print(*{"numpy", "psutil", "onnxruntime", "agentguard._predictor.predictor"} & set(sys.modules))
    """)
    assert done.stdout.split() == []
    assert len(rows()) == 50


def test_a_forked_child_goes_on_learning_and_no_row_is_doubled(store):
    seed(steady_rows("tool", 10))
    done = python("""
        import os, sys, threading, agentguard as ag
        from agentguard.prediction import live

        def call(name):
            with ag.budget(ag.learned(600), name=name) as budget:
                return budget.remaining

        def busy():
            while True:
                with ag.budget(ag.learned(600), name="busy"):
                    threading.Event().wait(0.001)

        live.refresh()
        threading.Thread(target=busy, daemon=True).start()
        for _ in range(5):
            call("parent")
            if os.fork() == 0:
                live.refresh()
                call("child")
                os._exit(0 if live.state().tier("tool") == "profile" and live.flush() else 1)
            print(os.wait()[1])
    """)
    assert done.stdout.split() == ["0"] * 5
    assert (len(rows(task="parent")), len(rows(task="child"))) == (5, 5)


def test_many_threads_lose_no_attempt(store, caplog):
    def work(_):
        for _ in range(100):
            with ag.budget(ag.learned(60, min=60), name="shared"):
                ag.heartbeat(1, 2)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(work, range(8)))
    assert len(rows()) == live.state().rows == 800
    assert "could not" not in caplog.text


class Faulty(MemoryStore):
    """Its blobs fail or hang until it is mended."""

    def __init__(self, hangs=False):
        super().__init__()
        self.hangs, self.mended = hangs, threading.Event()

    def blob_keys(self, prefix):
        if not (self.mended.wait() if self.hangs else self.mended.is_set()):
            raise ag.StoreError("the disk is on fire")
        return super().blob_keys(prefix)


def learn_in(store, durations):
    for seconds in durations:
        allow(Work("tool", store=store), ag.learned(600)).close(Ending(seconds, "ok", 600))
    return allow(Work("tool", store=store), ag.learned(600)).seconds


def test_a_store_that_cannot_be_read_is_logged_once_and_read_when_it_recovers(caplog):
    store = register(LearningService(Faulty(), EAGER)).store
    store.mended.set()
    seed(steady_rows("stored", 5), store)
    store.mended.clear()
    assert learn_in(store, []) == 600
    eventually(lambda: "cannot be read" in caplog.text)
    assert learn_in(store, around(10, 150)) < 90
    store.mended.set()
    eventually(lambda: forecast(Work("stored", store=store)))
    assert forecast(Work("tool", store=store)).count == 150
    assert caplog.text.count("cannot be read") == 1


def test_a_store_that_hangs_is_waited_for_once_and_briefly():
    store = register(LearningService(Faulty(hangs=True), Intervals(first_reading=0.2))).store

    async def main():
        for _ in range(1000):
            await prepare(Work("tool", store=store))
            assert allow(Work("tool", store=store), ag.learned(600)).seconds == 600

    try:
        anyio.run(main)
        eventually(lambda: learn_in(store, around(10, 50)) < 90)
    finally:
        store.mended.set()


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_waiting_for_a_store_takes_only_part_of_the_budget(backend):
    store = register(LearningService(Faulty(hangs=True), Intervals(first_reading=1000))).store

    async def main():
        with ag.budget(3):
            await prepare(Work("tool", store=store))
            return allow(Work("tool", store=store), ag.learned(600)).seconds

    assert anyio.run(main, backend=backend) == 600
    store.mended.set()


@pytest.mark.parametrize("url", ["nonsense", "sqlite:///junk.db"])
def test_a_bad_default_store_never_fails_the_work(monkeypatch, caplog, tmp_path, url):
    (tmp_path / "junk.db").write_text("this is no database " * 100)
    monkeypatch.setenv("AGENTGUARD_STORE", url)

    async def main():
        return await (await warm(default=600))(10)

    assert run(main) < 60
    eventually(lambda: "cannot be" in caplog.text)
    (tmp_path / "junk.db").unlink()  # Or the rows that wait for it are tried again, aloud, at exit.


def test_the_background_ends_when_idle(store, eager):
    before = set(threading.enumerate())
    run(sleeper(), 1)
    (thread,) = [t for t in set(threading.enumerate()) - before if t.name == "agentguard-learner"]
    assert thread.daemon
    eventually(lambda: not thread.is_alive())
