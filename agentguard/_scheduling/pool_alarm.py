"""A pool's timer. It depends on no waiter's event loop, since any of those may end or block."""

import threading
import time
from collections.abc import Callable
from math import inf

from agentguard._runtime.loop import Loop
from agentguard._runtime.process import start_thread

LINGER = 1.0


class Alarm:
    """Calls a function at the earliest time asked for, on a thread that lives while it is needed."""

    def __init__(self, function: Callable[[], None]) -> None:
        self._function = function
        self._changed = threading.Condition(threading.Lock())
        self._due = inf
        self._has_thread = False
        self._virtual: tuple[Loop, float] | None = None

    def ring_in(self, seconds: float, loop: Loop | None = None) -> None:
        """The seconds are real ones, unless ``loop`` has a virtual clock."""
        if loop is not None and loop.virtual:
            self._ring_virtually(loop, loop.now() + seconds)
            return
        with self._changed:
            if (due := time.monotonic() + seconds) < self._due:
                self._due = due
                self._changed.notify()
            if not self._has_thread:
                start_thread("pool", self._run)
                self._has_thread = True

    def _run(self) -> None:
        while self._wait_until_due():
            self._function()

    def _wait_until_due(self) -> bool:
        with self._changed:
            while (left := self._due - time.monotonic()) > 0:
                if not self._changed.wait(min(left, LINGER)) and self._due == inf:
                    self._has_thread = False
                    return False
            self._due = inf
            return True

    def _ring_virtually(self, loop: Loop, due: float) -> None:
        if self._virtual is None or self._virtual[0] is not loop or due < self._virtual[1] - 1e-9:
            self._virtual = loop, due
            loop.call_at(due, self._on_virtual_time)

    def _on_virtual_time(self) -> None:
        self._virtual = None
        self._function()
