"""Real workers, with Redis as broker, result backend and store."""

import asyncio
import importlib
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

import agentguard as ag
from agentguard_celery import RemoteError, remote
from tests.stores.servers import running_redis
from tests.support import ROOT, eventually

MODULE = "tests.celery.worker_app"


@pytest.fixture
def tasks(program, monkeypatch, tmp_path):
    with running_redis(executable=program("redis-server")) as port:
        monkeypatch.setenv("TEST_REDIS", f"redis://127.0.0.1:{port}/0")
        monkeypatch.setenv("TEST_FOLDER", str(tmp_path))
        yield importlib.import_module(MODULE)
        del sys.modules[MODULE]


@pytest.fixture
def start_worker(tasks):
    workers = []

    def start(**variables):
        quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat", "-l", "error"]
        command = [sys.executable, "-m", "celery", "-q", "-A", MODULE, "worker", "-c", "2", "-n", f"w{len(workers)}"]
        environment = {**os.environ, "PYTHONPATH": str(ROOT), **variables}
        workers.append(subprocess.Popen([*command, *quiet], env=environment, start_new_session=True))
        return workers[-1]

    yield start
    for worker in workers:
        with suppress(ProcessLookupError):
            os.killpg(worker.pid, signal.SIGKILL)
        worker.wait()


def test_a_task_continues_the_budget_and_trace_with_queue_time_charged_despite_a_skewed_clock(
    tasks, start_worker, spans
):
    with ag.budget(0.2):
        late = tasks.look.delay()
    with ag.budget(100, name="caller"):
        chained = (tasks.look.s() | tasks.look.s()).delay()
    unlimited = tasks.look.delay()
    time.sleep(1)
    start_worker(TEST_CLOCK_AHEAD="3600")
    left, traceparent = chained.get(60)
    assert 30 < left < 99
    assert int(traceparent.split("-")[1], 16) == spans()[0].context.trace_id
    assert unlimited.get(60) == [float("inf"), None]
    with pytest.raises(ag.BudgetExceeded):
        late.get(60)
    assert tasks.log() == ["look"] * 3


def test_a_redelivered_task_resumes(tasks, start_worker):
    start_worker()
    assert tasks.order.delay().get(60) == "shipped"
    assert tasks.log() == ["pay", "crash"]


def test_a_remote_step_passes_on_errors_and_is_stopped_at_the_deadline(tasks, start_worker):
    start_worker()
    misbehave = tasks.guard.remote(tasks.misbehave)

    async def main():
        with pytest.raises(RemoteError, match="Peculiar: odd"):
            await misbehave("raise")
        with pytest.raises(ag.BudgetExceeded) as caught, ag.budget(2, name="caller"):
            await misbehave("hang")
        assert caught.value.path == "caller"

    asyncio.run(main())
    eventually(lambda: tasks.log() == ["stopped"])


def test_a_scan_on_two_workers_one_killed_midway_equals_one_on_this_machine(tasks, start_worker, monkeypatch):
    monkeypatch.setattr(remote, "FIRST_RESEND", 1)
    start_worker(), start_worker()
    Path("hang").touch()

    async def kill_whoever_has_item_ten():
        while not (lines := [line for line in tasks.log() if line.startswith("square 10 ")]):
            await asyncio.sleep(0.02)
        os.killpg(int(lines[0].split()[2]), signal.SIGKILL)
        Path("hang").unlink()

    async def spread():
        killer = asyncio.create_task(kill_whoever_has_item_ten())
        async with ag.resumable("squares"), ag.budget(120):
            result = await ag.scan(tasks.guard.remote(tasks.square_task), range(40))
        await killer
        return result

    there = asyncio.run(spread())
    assert sum(line.startswith("square 10 ") for line in tasks.log()) == 2
    here = asyncio.run(ag.scan(tasks.square, range(40)))
    assert (there.done, there.pending, len(there.done)) == (here.done, [], 39)
    assert repr(there.failed) == repr(here.failed)
