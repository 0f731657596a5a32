"""Carries a worker's heartbeats to its parent.

A value is put in its mailbox before ``heartbeat()`` returns, since the next thing that the work does may be to hang
where no other thread can run.
"""

import functools
import pickle
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from agentguard._budgets.context import NOTHING
from agentguard._budgets.scope import Scope
from agentguard._isolation.worker import pickling
from agentguard._isolation.worker.channel import BEAT_SECONDS, MAILBOXES, Mailbox
from agentguard._isolation.worker.definitions import Homebound
from agentguard._runtime.process import start_thread

LARGE = 1 << 15
"""Bytes from which a partial result may have to wait its turn."""
COPYING_SHARE = 0.25
COPYING_BURST = 0.25
"""Copying large partial results may take this many seconds at a stretch, and that share of the time in the long run."""


@functools.cache
def _mailboxes(folder: str) -> dict[str, Mailbox]:
    return {name: Mailbox(folder, name) for name in MAILBOXES}


class Beats:
    """The heartbeats of one call."""

    def __init__(self, root: Scope, folder: str, announce: Callable[[], object]) -> None:
        self._root, self._folder, self._announce = root, folder, announce
        self._lock = threading.RLock()
        self._closed = False
        self._announced = 0.0
        self._progress: tuple[float | None, float | None] = (None, None)
        self._waiting: dict[str, object] = {}
        self._pickled: tuple[object, bytes] = (NOTHING, b"")
        self._paid_until = 0.0
        self._catches_up = False

    def beat(self, done: float | None, total: float | None, partial: object) -> None:
        with self._lock:
            if self._closed:
                return
            # Read from the root, because progress inside an inner step is that step's own.
            progress = self._root.progress
            if progress is not None and (progress.done, progress.total) != self._progress:
                self._progress = progress.done, progress.total
                _mailboxes(self._folder)["progress"].put(pickle.dumps(self._progress))
            if partial is not NOTHING:
                self._post("partial", partial)
            self._tell()

    def offer(self, partial: object) -> None:
        """Follows the ``beat`` of the same value, if that is also the step's own ``last_partial()``."""
        with self._lock:
            if not self._closed:
                self._post("offered", partial)
                self._tell()

    def _tell(self) -> None:
        if (now := time.monotonic()) - self._announced >= BEAT_SECONDS:
            self._announced = now
            self._announce()

    def _post(self, name: str, value: object) -> None:
        self._waiting[name] = value
        if name == "partial":
            self._pickled = NOTHING, self._pickled[1]
        debt = self._paid_until - time.monotonic() - COPYING_BURST / COPYING_SHARE
        if debt <= 0 or self._pickled[0] is value or len(self._pickled[1]) < LARGE:
            self._copy()
        elif not self._catches_up:
            self._catches_up = True
            start_thread("partial", self._catch_up, debt)

    def _copy(self) -> None:
        started = time.monotonic()
        waiting, self._waiting = self._waiting, {}
        for name, value in waiting.items():
            if self._pickled[0] is not value:
                self._pickled = value, pickling.dumps(value, "a partial result", Homebound)
            _mailboxes(self._folder)[name].put(self._pickled[1])
        if len(self._pickled[1]) >= LARGE:
            self._paid_until = max(self._paid_until, started) + (time.monotonic() - started) / COPYING_SHARE

    def _catch_up(self, delay: float) -> None:
        time.sleep(delay)
        with self._lock:
            self._catches_up = False
            if self._waiting and not self._closed:
                # If the work has changed it meanwhile, or it cannot be pickled, the one before stands.
                with suppress(TypeError):
                    self._copy()
                self._tell()

    def close(self) -> None:
        with self._lock:
            if self._catches_up:
                self._catch_up(0)
            self._closed = True
