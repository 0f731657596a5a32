"""``learned(...)``: a limit that comes from history."""

import builtins
from dataclasses import dataclass
from math import inf, sqrt

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._budgets.protocols import AdaptiveLimit, AttemptLimit, Work

_DAY = 86_400.0


@dataclass(frozen=True, slots=True)
class Learned(AdaptiveLimit):
    default: float
    min: float
    max: float
    false_kill_rate: float

    def after_cut(self, seconds: float) -> float:
        """The least that a retry gets. Doubling alone would use up the attempts of a quick task's rare long run."""
        return builtins.max(2 * seconds, sqrt(seconds * self.default))

    def allow(self, work: Work) -> AttemptLimit:
        from agentguard._learning import live

        return live.allow(work, self)

    async def prepare(self, work: Work) -> None:
        from agentguard._learning import live

        await live.prepare(work)


def learned(
    default: Seconds, *, min: Seconds | None = None, max: Seconds | None = None, false_kill_rate: float = 0.005
) -> Learned:
    """A limit for a step or a named budget that cuts about ``false_kill_rate`` of its healthy runs.

    ``default`` serves until there is evidence. Unless given, ``min`` is 1 s and ``max`` is ten times ``default`` up
    to 24 h, each widened to include ``default``.
    """
    start = checks.positive_seconds("default", default)
    if start == inf:
        raise ValueError("default must be finite")
    least = builtins.min(1.0, start) if min is None else checks.seconds("min", min)
    most = builtins.max(start, builtins.min(10 * start, _DAY)) if max is None else checks.seconds("max", max)
    if least > start:
        raise ValueError(f"min ({least:g} s) must not be above default ({start:g} s)")
    if most < start:
        raise ValueError(f"max ({most:g} s) must not be below default ({start:g} s)")
    rate = checks.number("false_kill_rate", false_kill_rate)
    if not 0 < rate < 1:
        raise ValueError(f"false_kill_rate must be above 0 and below 1, not {false_kill_rate!r}")
    return Learned(start, least, most, rate)
