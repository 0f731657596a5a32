"""Reads the result backend for all the calls of one task that a process waits for."""

import math
import os
import threading
import time
import uuid
from contextlib import suppress
from typing import Any, NamedTuple

from celery import states
from celery.backends.redis import RedisBackend
from celery.backends.rpc import RPCBackend

from agentguard_celery import messages

ENDED = states.READY_STATES | {messages.DUPLICATE}
REST = 3
"""After a reading, the backend is left alone for this many times as long as the reading took."""
LONGEST_REST = 0.5


class Status(NamedTuple):
    state: str
    value: Any = None


class Inbox:
    """Whichever call finds the statuses out of date reads them for all, so many calls cost little more than one."""

    def __init__(self, task: Any) -> None:
        self._task = task
        self._statuses: dict[str, Status] = {}
        self._changing = threading.Lock()
        self._reading = threading.Lock()
        self._read_at = self._rest_until = self._answered_at = -math.inf
        self._sent_at: dict[str, float] = {}
        self._newest_answered = -math.inf
        self._rpc: Any = None
        self._connecting = threading.Lock()

    @staticmethod
    def of(task: Any) -> "Inbox":
        key = os.getpid(), task
        return _inboxes.get(key) or _inboxes.setdefault(key, Inbox(task))

    def expect(self, task_id: str) -> None:
        with self._changing:
            self._statuses[task_id], self._sent_at[task_id] = Status(states.PENDING), time.monotonic()

    def drop(self, task_id: str) -> None:
        with self._changing:
            del self._statuses[task_id], self._sent_at[task_id]

    def status(self, task_id: str) -> Status:
        return self._statuses[task_id]

    def is_queued(self, task_id: str, patience: float) -> bool:
        """Whether the workers are answering calls, but have not yet come to any as recent as this one."""
        return time.monotonic() - self._answered_at < patience and self._newest_answered < self._sent_at[task_id]

    def is_due(self, age: float) -> bool:
        """Whether a caller that accepts statuses of this age should call ``read``."""
        return not self._reading.locked() and time.monotonic() >= max(self._read_at + age, self._rest_until)

    # The rest blocks.

    def address(self) -> str | None:
        """``rpc://`` sends a reply to the thread that asked, and any of ours may read, so we have our own address."""
        with self._connecting:
            if self._rpc is None and isinstance(self._task.backend, RPCBackend):
                backend = RPCBackend(self._task.app)
                backend.oid = str(uuid.uuid4())
                backend.get_task_meta(backend.oid)  # Declares the queue. A reply to one that is missing is lost.
                self._rpc = backend
        return None if self._rpc is None else str(self._rpc.oid)

    def read(self) -> None:
        if not self._reading.acquire(blocking=False):
            return
        try:
            began = time.monotonic()
            backend = self._rpc or self._task.backend
            ids = [task_id for task_id, status in self._statuses.copy().items() if status.state not in ENDED]
            if len(ids) > 1 and isinstance(backend, RedisBackend):
                stored = backend.mget([backend.get_key_for_task(task_id) for task_id in ids])
                ids = [task_id for task_id, found in zip(ids, stored, strict=True) if found]
            for task_id in ids:
                self._note(task_id, _take(backend, task_id))
            self._read_at = now = time.monotonic()
            self._rest_until = now + min(LONGEST_REST, REST * (now - began))
        finally:
            self._reading.release()

    def _note(self, task_id: str, status: Status) -> None:
        with self._changing:
            if task_id in self._statuses:
                self._statuses[task_id] = status
                if status.state in states.READY_STATES:
                    self._answered_at = time.monotonic()
                    self._newest_answered = max(self._newest_answered, self._sent_at[task_id])


_inboxes: dict[tuple[int, Any], Inbox] = {}


def _take(backend: Any, result_id: str) -> Status:
    """A failure that the worker has described counts as a reply. What has ended is removed from the backend."""
    meta = backend.get_task_meta(result_id)
    status = Status(meta["status"], meta["result"])
    if status.state == states.FAILURE and (described := _take(backend, messages.failure_id(result_id))).value:
        status = described
    if status.state in ENDED:
        with suppress(NotImplementedError):
            backend.forget(result_id)
    return status
