"""What the predictor says about one call."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import exp, inf, log
from statistics import NormalDist
from typing import Literal

from agentguard._base import checks
from agentguard._predictor.inputs import Call

Source = Literal["default", "profile", "model"]

LEVELS = (0.001, 0.01, 0.025, 0.05, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95, 0.975, 0.99, 0.999)
"""The quantiles that describe a distribution. Between and beyond them it is log-normal, piece by piece."""
P50, P95, P99 = map(LEVELS.index, (0.5, 0.95, 0.99))
HIGHEST_LEVEL = 50.0
"""In log seconds. It keeps every figure finite."""
_NORMAL = NormalDist()
PROBITS = tuple(map(_NORMAL.inv_cdf, LEVELS))


@dataclass(slots=True, unsafe_hash=True)  # Freezing it would add a twentieth to the cost of a prediction.
class Estimate:
    """A limit for one call, and the distribution of its duration if it does not hang. All times are seconds."""

    timeout: float
    p50: float
    p95: float
    p99: float
    source: Source
    count: int
    """How many finished runs of the task stand behind it."""
    _curve: tuple[float, float, Sequence[float]] = field(repr=False, compare=False)
    """The centre and width in log seconds, and each of ``LEVELS`` in widths from the centre."""
    call: Call = field(repr=False, compare=False)
    """What ``Predictor.observe`` needs to learn from the result."""

    def quantile(self, q: float) -> float:
        """The seconds within which a share ``q`` of healthy runs finish. Finite even at 1."""
        if type(q) is not float or not 0 <= q <= 1:
            q = checks.number("q", q)
            if q > 1:
                raise ValueError(f"q must be from 0 to 1, not {q!r}")
        centre, width, shape = self._curve
        level = centre + width * _along(_NORMAL.inv_cdf(min(max(q, 1e-9), 1 - 1e-9)), PROBITS, shape)
        return exp(min(level, HIGHEST_LEVEL))

    def cdf(self, seconds: float) -> float:
        """The chance that a healthy run finishes within ``seconds``."""
        if seconds <= 0 or seconds == inf:
            return float(seconds > 0)
        if seconds != seconds:
            raise ValueError("seconds must be a number, not nan")
        centre, width, shape = self._curve
        return _NORMAL.cdf(_along((log(seconds) - centre) / width, shape, PROBITS))


def _along(x: float, xs: Sequence[float], ys: Sequence[float]) -> float:
    """Follow the line through the given points, and its end pieces beyond them."""
    right = bisect_right(xs, x, 1, len(xs) - 1)
    left = right - 1
    return ys[left] + (x - xs[left]) * (ys[right] - ys[left]) / (xs[right] - xs[left])
