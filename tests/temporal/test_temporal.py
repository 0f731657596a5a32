"""Against a real Temporal server."""

import asyncio
import os
import subprocess
import sys
import uuid
from contextlib import suppress
from datetime import timedelta

import pytest
from temporalio.client import Client, WorkflowFailureError

import agentguard as ag
from tests.stores.servers import free_port, postgres_url  # noqa: F401
from tests.support import ROOT, eventually
from tests.temporal.worker_app import log, worker

pytestmark = pytest.mark.anyio


@pytest.fixture(scope="module")
def address(program, tmp_path_factory):
    port, home = free_port(), tmp_path_factory.mktemp("temporal")
    command = [program("temporal"), "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", str(port)]
    command += ["--dynamic-config-value", "frontend.enableServerVersionCheck=false", "--log-level", "never"]
    environment = {**os.environ, "TEMPORAL_VERSION_CHECK_DISABLED": "1", "HOME": str(home)}

    def is_ready():
        assert server.poll() is None
        with suppress(RuntimeError):
            return asyncio.run(Client.connect(f"127.0.0.1:{port}"))

    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            eventually(is_ready, 150)
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


class Temporal:
    def __init__(self, client):
        self.client, self.queue = client, uuid.uuid4().hex

    def worker(self):
        return worker(self.client, self.queue)

    async def start(self, name, *args, **options):
        identity = {"id": uuid.uuid4().hex, "task_queue": self.queue, "task_timeout": timedelta(seconds=3)}
        return await self.client.start_workflow("Call", args=[name, args, options], **identity)

    async def call(self, name, *args, **options):
        async with self.worker():
            return await (await self.start(name, *args, **options)).result()


@pytest.fixture
async def temporal(address, monkeypatch, tmp_path):
    monkeypatch.setenv("AGENTGUARD_STORE", f"sqlite:///{tmp_path}/store.db")
    return Temporal(await Client.connect(address))


async def run_that_logs(word):
    line = await asyncio.to_thread(eventually, lambda: next((each for each in log() if each.startswith(word)), None))
    return line.split()[1]


async def test_the_retry_after_a_worker_is_killed_repeats_no_step(temporal, address, postgres_url, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AGENTGUARD_STORE", postgres_url)
    command = [sys.executable, "-m", "tests.temporal.worker_app", address, temporal.queue]
    with subprocess.Popen(command, env={**os.environ, "PYTHONPATH": str(ROOT)}) as doomed:
        try:
            handle = await temporal.start("order", heartbeat_timeout=2)
            run_id = await run_that_logs("hanging")
            while not (await handle.describe()).raw_description.pending_activities[0].heartbeat_details.payloads:
                await asyncio.sleep(0.05)
        finally:
            doomed.kill()
    async with temporal.worker():
        assert await handle.result() == [{"page": 7}]
    assert log() == ["quote", "pay 41", f"hanging {run_id}", "ship"]
    assert run_id.startswith(f"temporal/default/{handle.result_run_id}/")
    assert ag.runs.inspect_run(run_id, store=postgres_url).state == "finished"


async def test_an_attempt_ends_ahead_of_its_timeout_and_its_heartbeat_details_are_kept(temporal):
    assert await temporal.call("order", start_to_close_timeout=2) == [{"page": 7}]
    assert [line.split()[0] for line in log()] == ["quote", "pay", "hanging", "ship"]


async def test_the_budget_is_the_shorter_timeout_and_the_guard_heartbeats_for_a_silent_activity(temporal):
    left, attempt = await temporal.call("time_left", 3, schedule_to_close_timeout=40, heartbeat_timeout=2)
    assert (20 < left <= 38, attempt) == (True, 1)


@pytest.mark.parametrize("options", [{}, {"local": True}, {"local": True, "local_retry_threshold": 0.01}])
async def test_a_retry_tries_the_failed_step_again_and_a_reused_id_is_a_new_activity(temporal, options):
    await temporal.call("flaky", times=2, **options, **({} if options else {"activity_id": "same"}))
    assert log() == ["pay", "book", "book", "pay", "book"]


async def test_an_activity_in_a_thread_has_the_budget_and_the_run(temporal):
    assert (30 < await temporal.call("blocking") <= 58, log()) == (True, ["pay"])


@pytest.mark.parametrize(("kind", "attempts"), [("OutcomeUnknown", 2), ("SpendExceeded", 1), ("RunCancelled", 1)])
async def test_errors_that_no_retry_can_mend_end_the_activity(temporal, kind, attempts):
    with pytest.raises(WorkflowFailureError) as caught:
        await temporal.call("hopeless", kind)
    error = caught.value.cause.cause
    assert (error.type, error.non_retryable, len(log())) == (kind, True, attempts)


async def test_a_requested_cancellation_cancels_the_run(temporal):
    async with temporal.worker():
        handle = await temporal.start("order", wait_for_cancellation=True)
        run_id = await run_that_logs("hanging")
        await handle.cancel()
        with pytest.raises(WorkflowFailureError):
            await handle.result()
    assert ag.runs.inspect_run(run_id).state == "cancelled"


async def test_a_shutdown_only_interrupts_the_run(temporal):
    async with temporal.worker():
        handle = await temporal.start("order")
        run_id = await run_that_logs("hanging")
    assert ag.runs.inspect_run(run_id).state == "interrupted"
    async with temporal.worker():
        await handle.result()
    assert log().count("pay 41") == log().count("ship") == 1


async def test_a_parked_activity_is_retried_until_its_signal_has_come(temporal):
    async with temporal.worker():
        handle = await temporal.start("approval")
        run_id = await run_that_logs("ask")
        await asyncio.to_thread(eventually, lambda: len(ag.runs.inspect_run(run_id).sessions) > 1)
        ag.runs.signal(run_id, "approval", "granted")
        assert (await handle.result(), len(log())) == ("granted", 1)
