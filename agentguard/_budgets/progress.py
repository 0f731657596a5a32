"""An ETA from reported progress alone, for work with no history."""

import math
from dataclasses import dataclass

from agentguard._budgets.protocols import Eta

_Z90 = 1.645


@dataclass(slots=True)
class Progress:
    done: float | None = None
    total: float | None = None
    at: float = 0.0
    """The elapsed time at which ``done`` was reported."""
    first: tuple[float, float] = (0.0, 0.0)
    """The ``done`` and elapsed time that the pace is counted from. Resumed work does not start at zero."""
    reports: int = 0

    def report(self, elapsed: float, done: float | None, total: float | None) -> None:
        if total is not None:
            self.total = total
        if done is not None:
            if self.done is None or done < self.done:
                self.first, self.reports = (done, elapsed), 0
            self.done, self.at = done, elapsed
            self.reports += 1

    def eta(self, elapsed: float) -> Eta | None:
        if self.total is None or self.done is None:
            return None
        since_done, since = self.first if self.done > self.first[0] else (0.0, 0.0)
        if self.done <= since_done:
            return None
        left = max(0.0, self.total - self.done)
        seconds = left * (self.at - since) / (self.done - since_done)
        # The pace is a mean of a few units, and so is what is left; no pace is steadier than 10%.
        spread = math.exp(_Z90 * math.sqrt(1 / self.reports + 1 / max(1.0, left) + 0.01))
        passed = elapsed - self.at
        return Eta(max(0.0, seconds - passed), max(0.0, seconds / spread - passed), seconds * spread)
