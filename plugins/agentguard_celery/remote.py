"""The caller's side of a step that runs on a worker."""

import functools
import inspect
import logging
import os
import threading
import uuid
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

import anyio
import anyio.to_thread
from celery import states
from celery.backends.base import DisabledBackend
from celery.backends.rpc import RPCBackend

import agentguard as ag
from agentguard.budgets import NOTHING, lend_spend, mark_provisional
from agentguard.steps import options_of
from agentguard.stores import Store
from agentguard_celery import messages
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


class _Inbox:
    """Where replies are read. ``rpc://`` sends each to the thread that asked, so ours has an address of its own."""

    def __init__(self, task: Any) -> None:
        self._task = task
        self._rpc = self.address = None
        if isinstance(task.backend, RPCBackend):
            self._rpc = RPCBackend(task.app)
            self._rpc.oid = self.address = str(uuid.uuid4())
            self._rpc.get_task_meta(self.address)  # Declares the queue. A reply to one that is missing is lost.
        self._lock = threading.Lock() if self._rpc else nullcontext()

    def read(self, result_id: str) -> tuple[str, Any]:
        """A state and its value. One that is the last word is read only once."""
        with self._lock:
            backend = self._rpc or self._task.backend
            meta = backend.get_task_meta(result_id)
            if meta["status"] in states.READY_STATES or meta["status"] == messages.DUPLICATE:
                with suppress(NotImplementedError):
                    backend.forget(result_id)
            return meta["status"], meta["result"]


_inboxes: dict[tuple[int, Any], _Inbox] = {}


def _inbox(task: Any) -> _Inbox:
    key = os.getpid(), task
    return _inboxes.get(key) or _inboxes.setdefault(key, _Inbox(task))


class _RemoteCall:
    """A broker returns a dead worker's messages late, so we send again. The call's run makes that harmless."""

    def __init__(self, task: Any, store: Store, stops: Stops, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._task, self._store, self._stops = task, store, stops
        self._args, self._kwargs = args, kwargs
        self._run_id = f"celery-{ag.idempotency_key()}"
        self._stop_keys: dict[str, str] = {}
        """For each message that is under way."""
        self._is_between_retries = False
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
            await anyio.sleep(min(POLL_SLOWEST, max(POLL_FIRST, (anyio.current_time() - started) / 10)))
            reply, news = await _in_thread(self._collect)
            if reply is not None:
                return reply
            self._hear(news)
            if anyio.current_time() >= resend_at:
                if await _in_thread(self._is_lost):
                    await _in_thread(self._send, self._new_id())
                    patience *= 2
                resend_at = anyio.current_time() + patience

    def _hear(self, news: dict[str, Any]) -> None:
        if news.get("beats") and news["beats"] != self._beats:
            self._beats = news["beats"]
            partial = messages.unpack(news["partial"], self._task.guarded_types()) if "partial" in news else NOTHING
            ag.heartbeat(news["done"], news["total"], partial=partial)

    def _new_id(self) -> str:
        task_id = str(uuid.uuid4())
        self._stop_keys[task_id] = Stops.new_key(task_id)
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
            self._args, self._kwargs, task_id=task_id, headers=headers, reply_to=_inbox(self._task).address
        )

    def _collect(self) -> tuple[dict[str, Any] | None, dict[str, Any]]:
        """The reply if it has come, and the latest heartbeat."""
        inbox, news = _inbox(self._task), {}
        self._is_between_retries = False
        for task_id in list(self._stop_keys):
            state, value = inbox.read(task_id)
            if state in states.READY_STATES or state == messages.DUPLICATE:
                del self._stop_keys[task_id]
            if state == states.SUCCESS:
                return value, news
            if state in states.READY_STATES:
                return inbox.read(messages.failure_id(task_id))[1] or self._not_run(value), news
            if state == messages.BEATING:
                news = value
            self._is_between_retries |= state == states.RETRY
        return None, news

    def _not_run(self, error: object) -> dict[str, Any]:
        """Celery itself ended the call: it was revoked, expired or killed, or the worker does not know the task."""
        raise messages.RemoteError(f"Celery could not run {self._task.name}: {error!r}", type(error).__name__)

    def _is_lost(self) -> bool:
        if self._store.entry(self._run_id) is None:
            return True
        run = ag.runs.inspect_run(self._run_id, store=self._store)
        if run.owner is not None:
            return False
        died = [session.ended_at is None for session in run.sessions]
        if sum(died) >= MAX_DEATHS:
            raise ag.WorkerDied(f"{MAX_DEATHS} workers died while running {self._task.name}")
        return not self._is_between_retries or any(died[-1:])

    def _stop(self) -> None:
        try:
            self._stops.request(list(self._stop_keys.values()))
        except ag.CheckpointError as error:
            message = "a worker could not be told to stop %s: %s"
            logging.getLogger("agentguard").warning(message, self._task.name, type(error).__name__)


async def _in_thread(function: Callable[..., T], *args: object) -> T:
    return await anyio.to_thread.run_sync(function, *args, abandon_on_cancel=True)
