"""Stops calling a tool while it keeps failing."""

import time
from collections.abc import Callable

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._base.errors import BreakerOpen
from agentguard._base.origins import EventOrigin
from agentguard._runtime.loop import find_loop
from agentguard._telemetry.events import BreakerChanged, emit


def shared_clock() -> Callable[[], float]:
    """The clock for state that outlives an event loop. Each real loop has a time of its own, so it is the process's."""
    loop = find_loop()
    return loop.now if loop is not None and loop.virtual else time.monotonic


class Breaker:
    """Stops calling a service that keeps failing. Steps that use the same service can share one.

    While it is open, calls go straight to the fallback, or raise ``BreakerOpen``. It holds across threads and event
    loops.

    Args:
        failures: How many calls in a row must time out or exhaust their retries for it to open.
        recovery: The seconds between the probes that an open breaker lets through. One that is answered closes it.
    """

    def __init__(self, *, failures: int = 5, recovery: Seconds = 30) -> None:
        self.failures = checks.count("failures", failures)
        self.recovery = checks.positive_seconds("recovery", recovery)
        self._streak = 0
        self._next_probe = 0.0
        self._clock: Callable[[], float] | None = None

    @property
    def is_open(self) -> bool:
        """Whether calls are being refused."""
        return self._streak >= self.failures

    def admit(self, name: str) -> None:
        """Let a call go ahead, or raise ``BreakerOpen``.

        Args:
            name: The step's name.
        """
        if not self.is_open:
            return
        clock = shared_clock()
        if clock == self._clock and (wait := self._next_probe - clock()) > 0:
            raise BreakerOpen(
                f"step {name!r} was not called: its last {self._streak} calls failed; the next probe is in {wait:.3g} s"
            )
        self._hold_until_probe(clock)

    def _hold_until_probe(self, clock: Callable[[], float]) -> None:
        self._clock, self._next_probe = clock, clock() + self.recovery

    def answered(self, path: str, origin: EventOrigin | None = None) -> None:
        """Note that a call got an answer.

        Args:
            path: The call's path.
            origin: The call, which gives the event its run id and tenant.
        """
        if self.is_open:
            emit(BreakerChanged(path, open=False), origin)
        self._streak = 0

    def failed(self, path: str, origin: EventOrigin | None = None) -> None:
        """Note that a call got no answer.

        Args:
            path: The call's path.
            origin: The call, which gives the event its run id and tenant.
        """
        self._streak += 1
        if self.is_open:
            self._hold_until_probe(shared_clock())
        if self._streak == self.failures:
            emit(BreakerChanged(path, open=True), origin)
