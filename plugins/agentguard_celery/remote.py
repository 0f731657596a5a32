"""The caller's side of a step that runs on a worker."""

import functools
import inspect
import logging
import uuid
from collections.abc import Callable
from typing import Any, TypeVar

import anyio
import anyio.to_thread
from celery import states
from celery.backends.base import DisabledBackend

import agentguard as ag
from agentguard.budgets import NOTHING, lend_spend, mark_provisional
from agentguard.steps import options_of
from agentguard.stores import Store
from agentguard_celery import messages
from agentguard_celery.inbox import ENDED, Inbox
from agentguard_celery.stops import Stops
from agentguard_celery.task import signature_of

T = TypeVar("T")

POLL_FIRST, POLL_SLOWEST = 0.005, 0.2
OWN_DEADLINE = 0.5
"""A worker's expiry this close to the caller's deadline is taken to be that deadline."""
STOP_GRACE = 0.4
MAX_DEATHS = 3


def remote_step(task: Any, store: Store) -> Any:
    if isinstance(task.backend, DisabledBackend):
        raise ValueError("remote() needs the Celery app to have a result backend")
    stops = Stops(store)

    async def call(*args: Any, **kwargs: Any) -> Any:
        reply = await _RemoteCall(task, store, stops, args, kwargs).reply()
        if "error" in reply:
            if reply["expired"] and (left := ag.remaining()) < OWN_DEADLINE:
                await anyio.sleep(left + OWN_DEADLINE)  # Let the budget that owns the deadline say so.
            raise messages.rebuild(reply)
        if not reply["final"]:
            mark_provisional()
        return messages.unpack(reply["result"], task.guarded_types())

    function = inspect.unwrap(task.guarded_function)
    functools.update_wrapper(call, function, updated=())
    options = options_of(task.guarded_function) or {}
    key = options.get("key")
    if task.takes_task:
        signature = signature_of(function)
        call.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])  # type: ignore[attr-defined]
        key = key and functools.partial(key, task)
    # The step's limits, retries and fallback apply on the worker, where waiting in the queue does not count.
    name = f"{options.get('name') or function.__name__} (remote)"
    return ag.step(call, name=name, idempotent=options.get("idempotent"), key=key, attempts=1)


class _RemoteCall:
    """A broker returns a dead worker's messages late, so we send again. The call's run makes that harmless."""

    def __init__(self, task: Any, store: Store, stops: Stops, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._task, self._store, self._stops = task, store, stops
        self._args, self._kwargs = args, kwargs
        self._run_id = f"celery-{ag.idempotency_key()}"
        self._stop_keys: dict[str, str] = {}
        """For each message that is under way."""
        self._inbox = Inbox.of(task)
        self._beats = 0
        self._caps: dict[str, float] = {}

    async def reply(self) -> dict[str, Any]:
        if self._task.app.conf.task_always_eager:
            return await _in_thread(self._run_here)  # Inside our own budget, which hears and counts all by itself.
        async with lend_spend(f"Celery task {self._task.name!r}") as loan:
            self._caps = loan.caps
            try:
                reply = await self._wait()
                loan.settle(reply.get("spent"))
            finally:
                for task_id in self._stop_keys:
                    self._inbox.drop(task_id)
                if self._stop_keys:
                    with anyio.move_on_after(STOP_GRACE, shield=True):
                        await _in_thread(self._stop)
        self._hear(reply)
        return reply

    async def _wait(self) -> dict[str, Any]:
        await _in_thread(self._send, self._new_id())
        started = anyio.current_time()
        # Doubles each time, so that a long queue is not flooded.
        patience = self._task.guard_settings.lease / 3
        resend_at = started + patience
        while True:
            pause = min(POLL_SLOWEST, max(POLL_FIRST, (anyio.current_time() - started) / 10))
            await anyio.sleep(pause)
            if self._inbox.is_due(pause / 2):
                await _in_thread(self._inbox.read)
            if (reply := self._collect()) is not None:
                return reply
            if anyio.current_time() >= resend_at:
                is_queued = any(self._inbox.is_queued(task_id, patience) for task_id in self._stop_keys)
                between_retries = any(self._inbox.status(each).state == states.RETRY for each in self._stop_keys)
                if not is_queued and await _in_thread(self._is_lost, between_retries):
                    await _in_thread(self._send, self._new_id())
                    patience *= 2
                resend_at = anyio.current_time() + patience

    def _collect(self) -> dict[str, Any] | None:
        for task_id in list(self._stop_keys):
            state, value = self._inbox.status(task_id)
            if state == messages.BEATING:
                self._hear(value)
            elif state in ENDED:
                del self._stop_keys[task_id]
                self._inbox.drop(task_id)
                if state != messages.DUPLICATE:
                    return value if state == states.SUCCESS else self._not_run(value)
        return None

    def _hear(self, news: dict[str, Any]) -> None:
        if news.get("beats") and news["beats"] != self._beats:
            self._beats = news["beats"]
            partial = messages.unpack(news["partial"], self._task.guarded_types()) if "partial" in news else NOTHING
            ag.heartbeat(news["done"], news["total"], partial=partial)

    def _new_id(self) -> str:
        task_id = str(uuid.uuid4())
        self._stop_keys[task_id] = Stops.new_key(task_id)
        self._inbox.expect(task_id)
        return task_id

    # The rest blocks, and runs in threads.

    def _run_here(self) -> dict[str, Any]:
        result = self._task.apply(self._args, self._kwargs, headers={messages.RUN_ID: self._run_id}, throw=False)
        return result.result if result.successful() else self._not_run(result.result)

    def _send(self, task_id: str) -> None:
        headers = {
            messages.RUN_ID: self._run_id,
            messages.STOP_KEY: self._stop_keys[task_id],
            messages.CAPS: self._caps,
        }
        self._task.apply_async(
            self._args, self._kwargs, task_id=task_id, headers=headers, reply_to=self._inbox.address()
        )

    def _not_run(self, error: object) -> dict[str, Any]:
        """Celery itself ended the call: it was revoked, expired or killed, or the worker does not know the task."""
        raise messages.RemoteError(f"Celery could not run {self._task.name}: {error!r}", type(error).__name__)

    def _is_lost(self, between_retries: bool) -> bool:
        if self._store.entry(self._run_id) is None:
            return True
        run = ag.runs.inspect_run(self._run_id, store=self._store)
        if run.owner is not None:
            return False
        died = [session.ended_at is None for session in run.sessions]
        if sum(died) >= MAX_DEATHS:
            raise ag.WorkerDied(f"{MAX_DEATHS} workers died while running {self._task.name}")
        return any(died[-1:]) or not between_retries

    def _stop(self) -> None:
        try:
            self._stops.request(list(self._stop_keys.values()))
        except ag.CheckpointError as error:
            message = "a worker could not be told to stop %s: %s"
            logging.getLogger("agentguard").warning(message, self._task.name, type(error).__name__)


async def _in_thread(function: Callable[..., T], *args: object) -> T:
    return await anyio.to_thread.run_sync(function, *args, abandon_on_cancel=True)
