"""How many calls of a pool may start in a stretch of time."""

import time
from collections import deque
from collections.abc import Callable
from math import inf

from agentguard._runtime.loop import Loop


class StartRate:
    """At most ``calls`` starts in any ``seconds``. A call counts from its grant until ``seconds`` after it resumed."""

    def __init__(self, calls: int, seconds: float) -> None:
        self.calls, self.seconds = calls, seconds
        self.starting = 0
        self._expiries: deque[float] = deque()
        self._now: Callable[[], float] = time.monotonic

    def use_clock_of(self, loop: Loop) -> None:
        """Real loops' clocks differ by an offset, so they all use the system's. A virtual clock starts afresh."""
        now = loop.now if loop.virtual else time.monotonic
        if now != self._now:
            self._now = now
            self._expiries.clear()

    def note_start(self) -> None:
        self._expiries.append(self._now() + self.seconds)

    def seconds_for(self, calls: int) -> float:
        """About how long a call would wait behind this many others."""
        return max(0, calls + len(self._expiries) + self.starting + 1 - self.calls) * self.seconds / self.calls

    def delay(self) -> float:
        """The seconds until another call may start."""
        now, expiries = self._now(), self._expiries
        while expiries and expiries[0] <= now + 1e-9:
            expiries.popleft()
        if len(expiries) + self.starting < self.calls:
            return 0.0
        return expiries[0] - now if expiries else inf
