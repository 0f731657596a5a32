"""One timer for all the deadlines on an asyncio loop.

Nearly every budget ends before its deadline. Setting and cancelling a timer of the loop's for each would be a third
of its cost, and more where there are many, because asyncio orders its timers in Python.
"""

from __future__ import annotations  # Naming one of anyio's classes would import it.

import asyncio
import contextvars
import functools
import itertools
from collections.abc import Callable
from heapq import heapify, heappop, heappush
from math import inf
from typing import TYPE_CHECKING

import anyio

if TYPE_CHECKING:
    _BackEndScope = anyio.CancelScope
else:
    _BackEndScope = object

_LEAST_TO_SWEEP = 256


class _TimedScope(_BackEndScope):
    """Mixed into anyio's cancel scope, which is given no deadline of its own but still shows ours."""

    if not TYPE_CHECKING:
        __slots__ = ()  # The class that it is mixed into has them.
    due: float
    """Infinite once it has been left."""
    timer: Deadlines

    @property
    def deadline(self) -> float:
        return self.due

    @deadline.setter
    def deadline(self, value: float) -> None:
        self.due = value
        self.timer.add(self, self.timer.now())


@functools.cache
def _timed_scope_class() -> type[_TimedScope]:
    return type("CancelScope", (_TimedScope, type(anyio.CancelScope())), {"__slots__": ("due", "timer")})


class Deadlines:
    def __init__(self, native: asyncio.AbstractEventLoop, now: Callable[[], float], *, exact: bool) -> None:
        """With ``exact``, no timer stays set for a scope that has been left. A virtual clock would jump to it."""
        self._native, self.now, self._exact = native, now, exact
        self._scope = _timed_scope_class()
        self._heap: list[tuple[float, int, _TimedScope]] = []
        self._order = itertools.count()
        self._sweep_at = _LEAST_TO_SWEEP
        self._timer: asyncio.TimerHandle | None = None
        self._set_for = inf

    def enter(self, deadline: float, shield: bool, now: float) -> anyio.CancelScope:
        scope = self._scope(shield=True) if shield else self._scope()
        scope.due, scope.timer = deadline, self
        scope.__enter__()
        if deadline != inf:
            self.add(scope, now)
        return scope

    def forget(self, scope: _TimedScope) -> None:
        scope.due = inf
        if self._heap and self._heap[-1][2] is scope:
            self._heap.pop()
        if self._exact:
            self._set_timer()

    def add(self, scope: _TimedScope, now: float) -> None:
        due, heap = scope.due, self._heap
        if due <= now:
            scope.cancel("deadline exceeded")
        elif due != inf:
            heappush(heap, (due, next(self._order), scope))
            if len(heap) > self._sweep_at:
                heap[:] = [entry for entry in heap if entry[2].due == entry[0]]
                heapify(heap)
                self._sweep_at = max(_LEAST_TO_SWEEP, 2 * len(heap))
        if due < self._set_for or self._exact:
            self._set_timer()

    def _set_timer(self) -> None:
        heap = self._heap
        while heap and heap[0][2].due != heap[0][0]:
            heappop(heap)
        due = heap[0][0] if heap else inf
        if due != self._set_for:
            if self._timer is not None:
                self._timer.cancel()
            self._set_for = due
            # In an empty context, so that the timer keeps nothing of its first budget alive.
            self._timer = self._native.call_at(due, self._ring, context=contextvars.Context()) if heap else None

    def _ring(self) -> None:
        heap, set_for, now = self._heap, self._set_for, self.now()
        self._timer, self._set_for = None, inf
        while heap and heap[0][2].due != heap[0][0]:
            heappop(heap)
        # If it rang for a scope that has gone, the loop's other timers that are due before the next one go first.
        if heap and heap[0][0] <= set_for:
            while heap and heap[0][0] <= now:
                due, _, scope = heappop(heap)
                if scope.due == due:
                    scope.cancel("deadline exceeded")
        self._set_timer()
