"""Stores that hang, are away or would forget, and owners that are slow to leave."""

import asyncio
import contextlib
import os
import threading

import pytest
import redis

import agentguard as ag
from agentguard import runs
from agentguard._stores.memory import MemoryStore
from agentguard.stores import default_url
from tests.stores.servers import free_port, postgres_program, running_postgres, running_redis
from tests.support import eventually, run_script, start_script, virtual


@ag.step(idempotent=True)
async def double(number: int) -> int:
    return 2 * number


class Hanging(MemoryStore):
    def __init__(self):
        super().__init__("memory://hanging")
        self.answers = threading.Event()
        self.answers.set()

    def acquire(self, *args, **options):
        self.answers.wait()
        return super().acquire(*args, **options)

    def append(self, writes):
        self.answers.wait()
        return super().append(writes)


@pytest.mark.parametrize("budget_is", ["inside", "outside"])
@pytest.mark.parametrize("hangs_at", ["entry", "step", "exit"])
def test_a_store_that_hangs_is_left_behind_and_blamed(budget_is, hangs_at, caplog):
    store = Hanging()
    if (hangs_at, budget_is) == ("entry", "inside"):
        pytest.skip("no deadline applies yet")

    def limit(where):
        return ag.budget(0.3 if where == budget_is else None, optional=True)

    def hang(moment):
        if moment == hangs_at:
            store.answers.clear()

    async def main():
        with limit("outside"):
            hang("entry")
            async with ag.resumable("r", store=store):
                with limit("inside"):
                    hang("step")
                    await double(1)
                hang("exit")

    try:
        asyncio.run(main())  # It would never end if it waited.
    finally:
        store.answers.set()
    assert "the store memory://hanging does not answer" in caplog.text
    eventually(lambda: (entry := store.entry("r")) and entry.owner is None)


def test_a_slow_store_still_releases_the_run_as_the_process_ends():
    source = """
        import asyncio, atexit, threading
        import agentguard as ag
        from agentguard._stores.sqlite import SQLiteStore

        exiting = threading.Event()

        class Slow(SQLiteStore):
            def release(self, lease, *, finished):
                exiting.wait()
                super().release(lease, finished=finished)

        async def main():
            async with ag.resumable("r", store=Slow("store.db")):
                with ag.budget(0.5):
                    pass

        asyncio.run(main())
        atexit.register(exiting.set)
    """
    assert run_script(source)[0] == 0
    assert runs.inspect_run("r", store="sqlite:///store.db").finished


def test_a_process_ends_although_one_store_refuses_its_history_and_another_hangs():
    source = """
        import asyncio, threading, time
        import agentguard as ag
        from agentguard._stores.memory import MemoryStore

        class Refusing(MemoryStore):
            def put_blob(self, *args, **options):
                raise ag.StoreError("refused")

        class Hanging(MemoryStore):
            def put_blob(self, *args, **options):
                threading.Event().wait()

        async def main():
            for store in (Refusing("memory://a"), Hanging("memory://b")):
                async with ag.resumable("r", store=store):
                    await ag.step(asyncio.sleep, idempotent=True)(0)

        asyncio.run(main())
        while sum(thread.name == "agentguard-history" for thread in threading.enumerate()) > 1:
            time.sleep(0.05)  # Until the refused writer has given up.
    """
    with start_script(source) as process:
        try:
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_redis_refuses_effects_that_it_would_forget(program):
    program("redis-server")
    made = []

    @ag.step
    async def pay() -> None:
        made.append("pay")

    async def main(url):
        async with ag.resumable("r", store=url):
            assert await double(2) == 4
            await pay()

    with running_redis() as port:
        url = f"redis://127.0.0.1:{port}?timeout=0.2"
        with pytest.raises(ag.CheckpointError, match=r"might forget.*appendonly yes.*volatile=true"):
            asyncio.run(main(url))
        assert (made, runs.inspect_run("r", store=url).unsettled) == ([], ())
        asyncio.run(main(url + "&volatile=true"))
    assert made == ["pay"]


def test_only_effects_wait_for_redis_to_sync_where_it_can_say_so(program):
    program("redis-server")
    pay = ag.step(asyncio.sleep)

    async def main(url):
        async with ag.resumable("r", store=url) as run:
            await double(1)
            await pay(0)
            await double(2)
        return run.finished

    with running_redis("--appendonly", "yes", "--appendfsync", "everysec") as port:
        assert asyncio.run(main(f"redis://127.0.0.1:{port}"))
        client = redis.Redis("127.0.0.1", port)
        has_command = tuple(map(int, client.info()["redis_version"].split(".")[:2])) >= (7, 2)
        assert client.info("commandstats").get("cmdstat_waitaof", {}).get("calls", 0) == (2 if has_command else 0)


async def steps_across(url, stop, start):
    async with ag.resumable("r", store=url) as run:
        await double(1)
        await asyncio.to_thread(stop)
        during = asyncio.create_task(double(2))
        assert not (await asyncio.wait([during], timeout=0.2))[0]
        await asyncio.to_thread(start)
        assert await during == 4
    assert run.finished and len(runs.inspect_run("r", store=url).calls) == 2


def test_a_run_waits_for_a_redis_that_restarts(program, tmp_path):
    program("redis-server")
    port, options = free_port(), ("--dir", str(tmp_path), "--appendonly", "yes", "--appendfsync", "always")
    with contextlib.ExitStack() as server:

        def start():
            server.enter_context(running_redis(*options, port=port))

        start()
        asyncio.run(steps_across(f"redis://127.0.0.1:{port}?timeout=60", server.close, start))


def test_a_run_waits_for_a_postgres_that_restarts(program):
    program(postgres_program("initdb"))
    with running_postgres() as server:
        asyncio.run(steps_across(server.url + "?timeout=60", server.crash, server.start))


@virtual
async def test_an_owner_is_waited_for():
    async def hold(seconds):
        async with ag.resumable("r"):
            await asyncio.sleep(seconds)

    for seconds, options in [(0.5, {}), (30, {"wait": 60})]:
        holder = asyncio.create_task(hold(seconds))
        await asyncio.sleep(0.1)
        if options:
            with pytest.raises(ag.RunLocked, match="wait=seconds"):
                await hold(0)
        async with ag.resumable("r", **options):
            await holder


@pytest.mark.parametrize("variable", ["", "sqlite:///relative.db"])
def test_the_default_store_stays_where_it_was_first_used(variable, monkeypatch):
    monkeypatch.setenv("AGENTGUARD_STORE", variable)
    first = default_url()
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")
    assert default_url() == first
