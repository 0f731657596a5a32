"""The tasks that the tests' workers serve."""

import asyncio
import dataclasses
import os
import time
from pathlib import Path

from celery import Celery

import agentguard as ag
from agentguard.telemetry import trace_headers
from agentguard_celery import Guard

URL = os.environ["TEST_REDIS"]
FOLDER = Path(os.environ["TEST_FOLDER"])
if ahead := float(os.environ.get("TEST_CLOCK_AHEAD", 0)):
    true_time = time.time
    time.time = lambda: true_time() + ahead

app = Celery("tests", broker=URL, backend=URL, set_as_current=False)
guard = Guard(app, store=URL, lease=2)


def did(what):
    with open(FOLDER / "log", "a") as log:
        print(what, file=log)


@dataclasses.dataclass
class Square:
    root: int
    digits: tuple[str, ...]


class Peculiar(Exception):
    pass


@ag.step(idempotent=True)
async def square(number: int) -> Square:
    did(f"square {number} {os.getpgrp()}")
    await asyncio.sleep(0.05)
    while number == 10 and (FOLDER / "hang").exists():
        await asyncio.sleep(0.05)
    if number == 13:
        raise ValueError("unlucky")
    return Square(number, tuple(str(number**2)))


square_task = guard.task(square, name="square")


@guard.task(name="look")
def look(*_):
    did("look")
    return ag.remaining(), trace_headers().get("traceparent")


@guard.task(name="order")
async def order():
    await ag.step(did)("pay")
    if log().count("crash") == 0:
        did("crash")
        os._exit(1)
    return "shipped"


@guard.task(name="misbehave")
async def misbehave(how: str):
    if how == "raise":
        raise Peculiar("odd")
    try:
        await asyncio.sleep(600)
    finally:
        did("stopped")


def log():
    path = FOLDER / "log"
    return path.read_text().splitlines() if path.exists() else []
