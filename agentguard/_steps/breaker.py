"""Stops calling a tool while it keeps failing."""

from collections.abc import Callable

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._base.errors import BreakerOpen
from agentguard._telemetry.events import BreakerChanged, emit


class Breaker:
    """Opens after ``failures`` calls in a row time out or exhaust their retries.

    While it is open, calls go straight to the fallback, and one every ``recovery`` seconds is let through as a probe.
    Steps that use the same service can share one.
    """

    def __init__(self, *, failures: int = 5, recovery: Seconds = 30) -> None:
        self.failures = checks.count("failures", failures)
        self.recovery = checks.positive_seconds("recovery", recovery)
        self._streak = 0
        self._next_probe = 0.0
        self._now: Callable[[], float] | None = None

    @property
    def is_open(self) -> bool:
        return self._streak >= self.failures

    def admit(self, name: str, now: Callable[[], float]) -> None:
        if not self.is_open:
            return
        if now == self._now and (wait := self._next_probe - now()) > 0:
            raise BreakerOpen(
                f"step {name!r} was not called: its last {self._streak} calls failed; the next probe is in {wait:.3g} s"
            )
        self._hold_until_probe(now)

    def _hold_until_probe(self, now: Callable[[], float]) -> None:
        self._now, self._next_probe = now, now() + self.recovery

    def answered(self, path: str) -> None:
        if self.is_open:
            emit(BreakerChanged(path, open=False))
        self._streak = 0

    def failed(self, path: str, now: Callable[[], float]) -> None:
        self._streak += 1
        if self.is_open:
            self._hold_until_probe(now)
        if self._streak == self.failures:
            emit(BreakerChanged(path, open=True))
