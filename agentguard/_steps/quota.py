"""The retries and hedges that all calls of a step share, so that an outage does not become a storm."""

from collections.abc import Callable

BURST = 50.0
PER_SUCCESS = 0.1
PER_SECOND = 1.0


class RetryQuota:
    """A retry that fails, and every hedge, costs one. A call that succeeds in the end gives its retries back."""

    __slots__ = ("_at", "_now", "balance")

    def __init__(self) -> None:
        self.balance = BURST
        self._now: Callable[[], float] | None = None
        self._at = 0.0

    def has_room(self, now: Callable[[], float]) -> bool:
        time = now()
        # Another clock is another test or another life of the program.
        self.balance = min(BURST, self.balance + (time - self._at) * PER_SECOND) if now == self._now else BURST
        self._now, self._at = now, time
        return self.balance >= 1

    def spend(self) -> None:
        self.balance = max(0.0, min(BURST, self.balance) - 1)
