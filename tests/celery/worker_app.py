"""The tasks that the tests' workers serve."""

import asyncio
import contextvars
import dataclasses
import os
import time
from pathlib import Path

import celery
import pydantic
from celery.exceptions import Ignore, Retry, SoftTimeLimitExceeded

import agentguard as ag
from agentguard import sync
from agentguard.telemetry import trace_headers
from agentguard_celery import Guard

URL = os.environ["TEST_REDIS"]
FOLDER = Path(os.environ["TEST_FOLDER"])
if ahead := float(os.environ.get("TEST_CLOCK_AHEAD", 0)):
    true_time = time.time
    time.time = lambda: true_time() + ahead

app = celery.Celery("tests", broker=URL, backend=os.environ["TEST_BACKEND"], set_as_current=False)
app.conf.task_default_queue = str(FOLDER)
guard = Guard(app, store=URL, lease=3)


def task(function=None, **options):
    if function is None:
        return lambda function: task(function, **options)
    return guard.task(function, name=function.__name__, shared=False, **options)


def did(what):
    with open(FOLDER / "log", "a") as file:
        print(what, file=file)


def log():
    path = FOLDER / "log"
    return path.read_text().splitlines() if path.exists() else []


effect = ag.step(did)


@dataclasses.dataclass
class Square:
    root: int
    digits: tuple[str, ...]


class Peculiar(Exception):
    pass


@ag.step(idempotent=True)
async def square(number: int) -> Square:
    did(f"square {number} {os.getpgrp()}")
    while number == 10 and (FOLDER / "hang").exists():
        await asyncio.sleep(0.05)
    if number == 13:
        raise ValueError("unlucky")
    return Square(number, tuple(str(number**2)))


square_task = task(square, ignore_result=True)


@task
def look(*_):
    did("look")
    return ag.remaining(), trace_headers().get("traceparent")


@task
async def time_left():
    return ag.remaining()


@task
async def double(number):
    await effect(f"double {number}")
    return 2 * number


@task
async def order():
    await effect("pay")
    if log().count("crash") == 0:
        did("crash")
        os._exit(1)
    return "shipped"


class Watched(celery.Task):
    label = contextvars.ContextVar("label")
    acks_late = False

    def __call__(self, *args, **kwargs):
        self.label.set("from the base class")
        return super().__call__(*args, **kwargs)

    def on_success(self, retval, *_):
        did(f"success {retval}")

    def on_failure(self, error, *_):
        did(f"failure {error!r}")


@task(base=Watched)
async def misbehave(how: str):
    if how == "raise":
        raise Peculiar("odd")
    if how == "ignore":
        raise Ignore
    if how != "hang":
        return Watched.label.get()
    try:
        did("started")
        await asyncio.sleep(600)
    finally:
        did("stopped")


@task
async def crawl(pages: int, silent_after: int):
    for page in range(1, pages + 1):
        ag.heartbeat(page, pages, partial=("page", page))
        await asyncio.sleep(0.1 if page < silent_after else 600)


@ag.step(idempotent=True, attempts=1)
async def flaky_service():
    did("call")
    if log().count("call") < 3:
        raise ConnectionError("not yet")
    return "answer"


@task(autoretry_for=(ConnectionError,), dont_autoretry_for=(BrokenPipeError,), retry_kwargs={"countdown": 0})
async def persist(hopeless: bool = False):
    await effect("pay")
    if hopeless:
        raise BrokenPipeError
    return await flaky_service()


@ag.step(idempotent=True)
async def export_status():
    did("poll")
    return "ready" if log().count("poll") > 2 else "pending"


@task(bind=True, default_retry_delay=0)
async def wait_for_export(self):
    await effect("start export")
    if await export_status() != "ready":
        raise self.retry()
    return self.request.retries


@task(bind=True)
async def count_down(self, number: int):
    await effect("begin")
    await effect(f"say {number}")
    if number:
        raise self.retry(args=[number - 1], countdown=0)
    return "liftoff"


class Dawdling(celery.Task):
    """Gives a retry the time to overtake the try that asked for it."""

    def __call__(self, *args, **kwargs):
        try:
            return super().__call__(*args, **kwargs)
        except Retry:
            time.sleep(0.5)
            raise


@task(
    bind=True,
    base=Dawdling,
    on_retry=lambda task, *_: did("retried"),
    on_failure=lambda task, *_: did("failed"),
    on_success=lambda task, result, *_: did(f"success {result}"),
)
async def try_twice(self, how: str):
    if self.request.retries:
        if how == "fail":
            raise ValueError("failed again")
        return "second try"
    self.retry(countdown=0, throw=how != "go on", serializer="unknown" if how == "unsendable" else "json")
    return "first try"


@task(bind=True, on_retry=lambda task, *_: did("retried"))
async def never_give_up(self):
    try:
        did("started")
        await asyncio.sleep(0 if self.request.retries else 600)
    except asyncio.CancelledError:
        raise self.retry(countdown=0) from None


@task(bind=True)
async def hand_over(self, number: int):
    await effect(f"hand over {number}")
    return self.replace(hand_over.s(number - 1) if number else double.s(21))


loops = set()


@task(bind=True)
async def whoami(self, seconds: float = 0):
    async def in_child_task():
        await asyncio.sleep(seconds)
        return celery.current_task.request.id

    loops.add(asyncio.get_running_loop())
    in_thread = await ag.step(lambda: self.request.id)()
    return [self.request.id, *await asyncio.gather(in_child_task()), in_thread, len(loops)]


@task(bind=True)
@ag.step(idempotent=True)
async def bound_step(task, number: int):
    return [task.name, number]


class Point(pydantic.BaseModel):
    x: int


@task(pydantic=True)
async def mirror(point: Point) -> Point:
    return Point(x=-point.x)


@task(soft_time_limit=0.3)
async def slow(recover: bool):
    try:
        with ag.budget(500):
            await asyncio.gather(asyncio.sleep(600))
    except SoftTimeLimitExceeded:
        if not recover:
            raise
        await effect("wrapped up")
        return "partial"


@task
async def report(request, error, traceback):
    await effect(f"reported {error!r}")


@task(bind=True, default_retry_delay=0)
async def buy(self, tries: int):
    ag.spend(dollars=1)
    if self.request.retries + 1 < tries:
        raise self.retry()
    return "bought"


@task(max_retries=0)
async def approve():
    await effect("ask")
    return await ag.wait_for("approval", park=True)


@task
@sync.step(idempotent=True)
def blocking_order():
    sync.step(did)("pay")
    if log().count("crash") == 0:
        did("crash")
        os._exit(1)
    return "shipped"


@task
async def factorial(number: int):
    return number * await factorial(number - 1) if number else 1


@task
async def call_eagerly():
    return double.apply([4]).result
