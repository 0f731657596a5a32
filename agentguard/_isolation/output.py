"""What a command has printed, kept up to a cap and offered as the partial result."""

import logging

from agentguard._budgets.api import beat
from agentguard._budgets.scope import Scope
from agentguard._runtime.loop import Loop, Timer

log = logging.getLogger("agentguard")

_ALWAYS_COPIED = 1 << 16
_COPIED_PER_SECOND = 100e6


class Output:
    def __init__(self, clock: Loop, scope: Scope, cap: int) -> None:
        self._clock, self._scope, self._cap = clock, scope, cap
        self._both = bytearray()
        self._errors: list[list[int]] = []
        """Where in ``_both`` each run of stderr starts and ends."""
        self._offered = b""
        self._timer: Timer | None = None
        self.dropped = 0

    def add(self, data: bytes, *, is_error: bool) -> None:
        start = len(self._both)
        kept = data[: self._cap - start]
        if len(kept) < len(data) and not self.dropped:
            log.warning(
                "a command in %r passed max_output (%d bytes): the rest is dropped", self._scope.path, self._cap
            )
        self.dropped += len(data) - len(kept)
        self._both += kept
        size = len(self._both)
        if is_error and kept:
            if not self._errors or self._errors[-1][1] != start:
                self._errors.append([start, size])
            self._errors[-1][1] = size
        if size <= _ALWAYS_COPIED:
            self.offer()
            return
        beat(self._scope)
        # Each offer is a copy, so they come less often as the output grows.
        if kept and self._timer is None:
            self._timer = self._clock.call_at(self._clock.now() + 0.002 + size / _COPIED_PER_SECOND, self.offer)

    def offer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if len(self._offered) != len(self._both):
            self._offered = bytes(self._both)
        # Silence does not replace a result that other work has offered.
        if self._offered or (self._scope.expired and all(each.partial is None for each in self._scope.lineage())):
            beat(self._scope, partial=self._offered)

    def streams(self) -> tuple[bytes, bytes]:
        """stdout and stderr, as of the last offer."""
        if not self._errors:
            return self._offered, b""
        both = memoryview(self._offered)
        edges = [0, *(edge for run in self._errors for edge in run), len(both)]
        runs = [both[edges[index] : edges[index + 1]] for index in range(len(edges) - 1)]
        return b"".join(runs[::2]), b"".join(runs[1::2])
