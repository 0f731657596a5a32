"""What the tests' workers serve. As a script: a worker for the server and the queue that its arguments name."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

from temporalio import activity
from temporalio.client import Client
from temporalio.worker import Worker

import agentguard as ag
from agentguard import sync
from agentguard_temporal import Guard, current_run_id
from tests.temporal.workflows import Call


def did(what):
    with open("log", "a") as file:
        print(what, file=file)


def log():
    return Path("log").read_text().splitlines() if Path("log").exists() else []


effect = ag.step(did)


@ag.step(idempotent=True)
async def quote():
    did("quote")
    return 41


@activity.defn
async def order():
    """Hangs in its first attempt."""
    price = await quote()
    await effect(f"pay {price}")
    if activity.info().attempt == 1:
        progress = {"page": 7}
        activity.heartbeat(progress)
        progress["page"] = "changed afterwards"
        did(f"hanging {current_run_id()}")
        await asyncio.sleep(600)
    await effect("ship")
    return list(activity.info().heartbeat_details)


@activity.defn
async def time_left(seconds: float = 0):
    left = ag.remaining()
    await asyncio.sleep(seconds)
    return left, activity.info().attempt


@ag.step
async def book_courier():
    did("book")
    if log().count("book") == 1:
        raise ag.NotPerformed("busy")


@activity.defn
async def flaky():
    await effect("pay")
    await book_courier()


@activity.defn
def blocking():
    sync.step(did)("pay")
    activity.heartbeat("from a thread")
    if activity.info().attempt == 1:
        raise ConnectionError
    return ag.remaining()


@activity.defn
async def hopeless(how: str):
    did("attempt")
    if how == "OutcomeUnknown":
        await ag.step(asyncio.sleep, timeout=0.01)(600)
    elif how == "RunCancelled":
        ag.runs.cancel(current_run_id())
        await asyncio.sleep(600)

    async def overspend():
        with ag.budget(dollars=1):
            ag.spend(dollars=2)

    async with asyncio.TaskGroup() as group:
        group.create_task(overspend())


@activity.defn
async def approval():
    await effect(f"ask {current_run_id()}")
    return await ag.wait_for("approval", park=True)


def worker(client, queue):
    return Worker(
        client,
        task_queue=queue,
        workflows=[Call],
        activities=[order, time_left, flaky, blocking, hopeless, approval],
        activity_executor=ThreadPoolExecutor(4),
        max_concurrent_activities=4,
        max_heartbeat_throttle_interval=timedelta(seconds=0.2),
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=1),
        interceptors=[Guard(store=os.environ["AGENTGUARD_STORE"], lease=2)],
    )


async def main(address, queue):
    await worker(await Client.connect(address), queue).run()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
