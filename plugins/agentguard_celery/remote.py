"""The caller's side of a step that runs on a worker."""

import functools
import inspect
from typing import Any

import anyio
import anyio.to_thread
from celery import states
from celery.backends.base import DisabledBackend

import agentguard as ag
from agentguard.budgets import mark_provisional
from agentguard.steps import options_of
from agentguard.stores import Store
from agentguard.stores.codec import KnownTypes
from agentguard_celery import replies

RUN_ID = "agentguard_run"
POLL_FIRST, POLL_SLOWEST = 0.005, 0.5
FIRST_RESEND = 5.0
"""Seconds with no worker on a call before it is sent again. Doubles each time, so a long queue is not flooded."""
MAX_DEATHS = 3


def remote_step(task: Any, types: KnownTypes, store: Store) -> Any:
    if isinstance(task.app.backend, DisabledBackend):
        raise ValueError("remote() needs the Celery app to have a result backend")

    async def call(*args: Any, **kwargs: Any) -> Any:
        delivery = _Delivery(task, store, replies.pack((args, kwargs), types))
        reply = await delivery.reply()
        if "error" in reply:
            if reply["expired"] and (left := ag.remaining()) < POLL_SLOWEST:
                await anyio.sleep(left + POLL_SLOWEST)  # It was our own deadline: let the budget that owns it say so.
            raise replies.rebuild(reply)
        if not reply["final"]:
            mark_provisional()
        return replies.unpack(reply["result"], types)

    function = inspect.unwrap(task.run)
    functools.update_wrapper(call, function, updated=())
    options = options_of(task.run) or {}
    # The step's limits, retries and fallback apply on the worker, where waiting in the queue does not count.
    name = f"{options.get('name') or function.__name__} (remote)"
    return ag.step(call, name=name, idempotent=options.get("idempotent"), key=options.get("key"), attempts=1)


class _Delivery:
    """One call. A broker returns a dead worker's messages late, so we send again; the run makes that harmless."""

    def __init__(self, task: Any, store: Store, arguments: str) -> None:
        self._task, self._store, self._arguments = task, store, arguments
        self._run_id = f"celery-{ag.idempotency_key()}"
        self._sent: list[str] = []

    async def reply(self) -> dict[str, Any]:
        await _in_thread(self._send)
        started = anyio.current_time()
        patience = FIRST_RESEND
        resend_at = started + patience
        while True:
            await anyio.sleep(min(POLL_SLOWEST, max(POLL_FIRST, (anyio.current_time() - started) / 10)))
            if (reply := await _in_thread(self._collect)) is not None:
                return reply  # type: ignore[no-any-return]
            if anyio.current_time() >= resend_at:
                if await _in_thread(self._send_if_nobody_has_it):
                    patience *= 2
                resend_at = anyio.current_time() + patience

    def _send(self) -> None:
        sent = self._task.app.send_task(
            self._task.name,
            [self._arguments],
            headers={RUN_ID: self._run_id},
            argsrepr="(…)",
            task_type=self._task,
            queue=getattr(self._task, "queue", None),
        )
        self._sent.append(sent.id)

    def _send_if_nobody_has_it(self) -> bool:
        entry = self._store.entry(self._run_id)
        if entry is not None and entry.owner is not None:
            return False
        if entry is not None:
            sessions = ag.runs.inspect_run(self._run_id, store=self._store).sessions
            if sum(session.ended_at is None for session in sessions) >= MAX_DEATHS:
                raise ag.WorkerDied(f"{MAX_DEATHS} workers died while running {self._task.name}")
        self._send()
        return True

    def _collect(self) -> dict[str, Any] | None:
        backend = self._task.app.backend
        for task_id in list(self._sent):
            meta = backend.get_task_meta(task_id, cache=False)
            if meta["status"] in states.READY_STATES:
                self._sent.remove(task_id)
                backend.forget(task_id)
                if meta["status"] != states.SUCCESS:
                    raise replies.RemoteError(f"Celery could not run {self._task.name}: {meta['result']!r}")
                if meta["result"].get("error") != ag.RunLocked.__name__:
                    return meta["result"]  # type: ignore[no-any-return]
        return None


async def _in_thread(function: Any) -> Any:
    return await anyio.to_thread.run_sync(function, abandon_on_cancel=True)
