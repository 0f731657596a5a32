"""What ``learned(...)`` was given, as plain data."""

from dataclasses import dataclass
from math import inf, sqrt
from typing import Self

from agentguard._base import checks
from agentguard._base.checks import Seconds

_DAY = 86_400.0


@dataclass(frozen=True, slots=True)
class LimitOptions:
    default: float
    min: float
    max: float
    false_kill_rate: float

    @classmethod
    def checked(cls, default: Seconds, least: Seconds | None, most: Seconds | None, false_kill_rate: float) -> Self:
        start = checks.positive_seconds("default", default)
        if start == inf:
            raise ValueError("default must be finite")
        least = min(1.0, start) if least is None else checks.seconds("min", least)
        most = max(start, min(10 * start, _DAY)) if most is None else checks.seconds("max", most)
        if least > start:
            raise ValueError(f"min ({least:g} s) must not be above default ({start:g} s)")
        if most < start:
            raise ValueError(f"max ({most:g} s) must not be below default ({start:g} s)")
        rate = checks.number("false_kill_rate", false_kill_rate)
        if not 0 < rate < 1:
            raise ValueError(f"false_kill_rate must be above 0 and below 1, not {false_kill_rate!r}")
        return cls(start, least, most, rate)

    def after_cut(self, seconds: float) -> float:
        """The least that a retry gets. Doubling alone would use up the attempts of a quick task's rare long run."""
        return max(2 * seconds, sqrt(seconds * self.default))
