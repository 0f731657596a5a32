"""What the predictor says about one call."""

from dataclasses import dataclass, field
from math import exp, log
from statistics import NormalDist
from typing import Any, Literal

Source = Literal["default", "profile", "model"]


@dataclass(frozen=True, slots=True)
class Estimate:
    """A limit for one call, and the distribution of its duration if it does not hang. All times are seconds."""

    timeout: float
    p50: float
    p95: float
    p99: float
    source: Source
    count: int
    """How many finished runs of the task stand behind it."""
    _call: Any = field(repr=False, compare=False)

    def quantile(self, q: float) -> float:
        """The seconds within which a share ``q`` of healthy runs finish."""
        return exp(self._normal().inv_cdf(min(max(q, 1e-9), 1 - 1e-9)))

    def cdf(self, seconds: float) -> float:
        """The chance that a healthy run finishes within ``seconds``."""
        return self._normal().cdf(log(seconds)) if seconds > 0 else 0.0

    def _normal(self) -> NormalDist:
        return NormalDist(log(self.p50), log(self.p95 / self.p50) / 1.645)
