"""When ``hedge=True`` races a call.

An early race saves more time if the call has hung, and is more often needless. So each race has a price, and the
moment is the one at which the price and the risk to the deadline add up to least. The price follows the races that
were really started, which holds them to a fixed share of the calls and sends them where time is shortest.
"""

from math import exp, inf
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from agentguard._predictor.estimate import Estimate

RACES_PER_CALL = 0.08
_STEP_IN_CREDIT, _STEP_IN_DEBT = 0.01, 0.05
"""The share by which each race raises the price."""
_MOST_SAVED, _MOST_OWED = 600.0, 100.0
_QUANTILES = (0.3, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.975, 0.99)


class HedgeTiming:
    """Counts without a lock, as a lost count only moves the price a little."""

    def __init__(self) -> None:
        self._saved = 0.0
        """The races that calls have earned, less those that were started."""

    def moments(self, estimate: "Estimate", left: float) -> list[float]:
        """The seconds from a call's start to each of two races. A race that could not end in time is left out."""
        saved = self._saved = min(self._saved + RACES_PER_CALL, _MOST_SAVED)
        first = estimate.p95
        if 0 < left < inf:
            price, usual = exp(-saved * (_STEP_IN_CREDIT if saved > 0 else _STEP_IN_DEBT)), estimate.p50

            def cost(choice: tuple[float, float]) -> float:
                moment, chance = choice
                # The first attempt may hang, or may run its course and then fail. Either way the race gives the answer.
                return price * chance + _risk(moment + usual, left) + _risk(min(moment, usual) + usual, left)

            first = min([(0.0, 1.0), *((estimate.quantile(q), 1 - q) for q in _QUANTILES)], key=cost)[0]
        latest = left - estimate.quantile(0.01)
        return [moment for moment in (first, first + max(first, estimate.p95)) if moment < latest]

    def count_race(self) -> None:
        self._saved = max(self._saved - 1, -_MOST_OWED)


def _risk(seconds: float, left: float) -> float:
    """How much the work after this call needs is unknown, but the last seconds are much likelier to be missed."""
    return min(seconds / left, 1.0) ** 3
