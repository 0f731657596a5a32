"""Real processes, killed and paused."""

import asyncio
import os
import signal
import subprocess
import time
import uuid
from pathlib import Path

import pytest

import agentguard as ag
from agentguard import runs
from agentguard.stores import open_store
from tests.stores.servers import shared_store_url  # noqa: F401
from tests.support import eventually, run_script, start_script

SCRIPT = """
    import asyncio, os, signal, sys, time
    import agentguard as ag

    store, run_id, mode = sys.argv[1:]

    def did(what):
        with open("log", "a") as log:
            print(what, file=log)

    @ag.step(idempotent=True)
    async def prepare():
        did("prepare")

    @ag.step
    async def pay():
        did("pay")
        if mode == "die":
            os.kill(os.getpid(), signal.SIGKILL)

    async def main():
        async with ag.resumable(run_id, store=store, lease=600 if mode == "die" else 1.5):
            await prepare()
            if mode == "block":
                print("inside", flush=True)
                sys.stdin.readline()
                await ag.step(did, idempotent=True)("stale step")
            await pay()

    try:
        asyncio.run(main())
    except ag.AgentGuardError as error:
        print(type(error).__name__)
"""


def log():
    return Path("log").read_text().splitlines()


def test_killed_after_an_effect_it_resumes_at_once_with_an_unknown_outcome(shared_store_url):  # noqa: F811
    run_id = uuid.uuid4().hex
    assert run_script(SCRIPT, shared_store_url, run_id, "die")[0] == -signal.SIGKILL
    assert run_script(SCRIPT, shared_store_url, run_id, "live") == (0, "OutcomeUnknown\n")
    assert log() == ["prepare", "pay"]
    assert [call.name for call in runs.inspect_run(run_id, store=shared_store_url).unsettled] == ["pay"]


def test_a_lease_outlasts_a_blocked_loop_but_not_a_pause_and_the_stale_owner_does_nothing(shared_store_url):  # noqa: F811
    run_id = uuid.uuid4().hex
    with start_script(SCRIPT, shared_store_url, run_id, "block", stdin=subprocess.PIPE) as first:
        try:
            assert first.stdout.readline() == "inside\n"
            first_lease_ends = open_store(shared_store_url).entry(run_id).updated_at + 1.5
            eventually(lambda: time.time() > first_lease_ends)
            assert run_script(SCRIPT, shared_store_url, run_id, "live") == (0, "RunLocked\n")
            pause(first.pid, shared_store_url)
            eventually(lambda: runs.inspect_run(run_id, store=shared_store_url).owner is None)
            assert run_script(SCRIPT, shared_store_url, run_id, "live") == (0, "")
            os.kill(first.pid, signal.SIGCONT)
            assert first.communicate("\n", timeout=60)[0] == "RunLocked\n"
        finally:
            first.kill()
    assert log() == ["prepare", "pay"]
    assert runs.inspect_run(run_id, store=shared_store_url).finished


def pause(pid, store):
    """Stop it between two renewals: stopped in the middle of one, it would hold SQLite's write lock."""
    latest = Path(store.removeprefix("sqlite:///") + "-wal")
    if store.startswith("sqlite"):
        before = latest.stat().st_mtime_ns
        eventually(lambda: latest.stat().st_mtime_ns != before)
        time.sleep(0.2)
    os.kill(pid, signal.SIGSTOP)


def test_a_store_that_fails_does_so_before_the_step_is_reported_done():
    class FullDisk:
        def __init__(self, store):
            self.store = store

        def __getattr__(self, name):
            return getattr(self.store, name)

        def append(self, writes):
            raise ag.StoreError("the disk is full")

    async def main():
        async with ag.resumable("run", store=FullDisk(ag.stores.open_store("sqlite:///full.db"))):
            await ag.scan(ag.step(abs, idempotent=True), range(100))
            pytest.fail("reported done")

    with pytest.raises(ag.StoreError, match=r"'run'.*disk is full"):
        asyncio.run(main())
