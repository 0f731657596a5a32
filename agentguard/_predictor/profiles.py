"""Recent durations by task, size class and tenant, and what they say about the next run.

Durations are handled as logarithms, with the task's trend in size taken out, so that a difference is a ratio. The
weights below were chosen by replaying real durations: change them only with ``benchmarks.timeouts`` at hand.
"""

from array import array
from dataclasses import dataclass
from math import exp, frexp, inf, ldexp, log, sqrt
from statistics import fmean

from agentguard._predictor.window import SortedWindow

# Roughly how many runs each running average remembers.
_PACE_MEMORY = 8
_PEAK_MEMORY = 4
_CENTRE_MEMORY = 24
_RECORD_MEMORY = 100
_LONG_MEMORY = 400

SUMMARISED_RUNS = 500
_STEEPEST_TREND = 3.0
_LARGEST_TREND = 50.0
_CLASS_OF_ZERO = -(2**20)


@dataclass(frozen=True, slots=True)
class Profile:
    """Finished runs of a task, in seconds. ``None`` for the size class or tenant stands for all of them."""

    task: str
    size_class: tuple[float, float] | None
    """Sizes from the first figure up to, but not including, the second."""
    tenant: str | None
    count: int
    """Every finished run. The other figures describe the latest 500."""
    mean: float
    spread: float
    """The standard deviation."""
    p50: float
    p95: float
    p99: float


def size_class(size: float) -> int:
    """Each class ends at twice the size at which it begins."""
    return frexp(size)[1] if size else _CLASS_OF_ZERO


class Cell:
    """The runs of one task, or those of them that share a size class, a tenant or both."""

    __slots__ = (
        "centre", "count", "doubt", "durations", "ended_at", "errors", "high", "last", "last_cut", "last_size", "lift",
        "peak", "record", "roots", "squares", "streak", "typical", "weight",
    )  # fmt: skip

    def __init__(self) -> None:
        self.count = self.weight = self.streak = 0
        self.errors = 0
        """The quick errors that have been learned, less one for each success since."""
        self.durations = array("f")
        self.centre = self.typical = self.high = self.peak = self.record = self.last = self.roots = self.squares = 0.0
        self.doubt = self.lift = self.ended_at = 0.0
        self.last_cut = -inf
        self.last_size: float | None = None

    def add(self, level: float, root: float, square: float) -> None:
        """Take in a duration, given as its logarithm, its square root and its square."""
        weight = self.weight = self.weight + 1
        step = 1 / weight if weight < _PACE_MEMORY else 1 / _PACE_MEMORY
        self.roots += step * (root - self.roots)
        self.squares += step * (square - self.squares)
        self.centre += (level - self.centre) / (weight if weight < _CENTRE_MEMORY else _CENTRE_MEMORY)
        self.last = level
        peak = self.peak
        peak = self.peak = level if level > peak or weight == 1 else peak + (level - peak) / _PEAK_MEMORY
        record = self.record
        self.record = level if level > record or weight == 1 else record + (level - record) / _RECORD_MEMORY
        # A mean of squares follows the slow runs and a mean of roots the usual ones, so their gap measures the
        # spread upwards. A standard deviation would be misled by quick failures.
        typical = self.typical = 2 * log(self.roots)
        slow = 0.5 * log(self.squares)
        self.high = 0.78 * (slow + 0.35 * (slow - typical)) + 0.22 * peak

    def note(self, seconds: float, ended_at: float) -> None:
        """Keep a finished run for summaries."""
        if self.count < SUMMARISED_RUNS:
            self.durations.append(seconds)
        else:
            self.durations[self.count % SUMMARISED_RUNS] = seconds
        self.count += 1
        self.ended_at = ended_at

    def longest(self) -> float:
        """The level of the longest recent finished run, with room to spare while there have been few."""
        return log(max(self.durations)) + 20 / (10 + self.count)

    def summary(self, task: str, sizes: int | None, tenant: str | None) -> Profile:
        recent = SortedWindow(SUMMARISED_RUNS, self.durations.tolist())
        bounds = None if sizes is None else (ldexp(0.5, sizes), 2 * ldexp(0.5, sizes))
        mean = fmean(recent.ring)
        spread = sqrt(fmean((seconds - mean) ** 2 for seconds in recent.ring))
        p50, p95, p99 = map(recent.quantile, (0.5, 0.95, 0.99))
        return Profile(task, bounds, tenant, self.count, mean, spread, p50, p95, p99)


class SizeTrend:
    """A running regression of log duration on log size."""

    __slots__ = ("count", "covariance", "largest", "level", "level_variance", "mean", "slope", "smallest", "variance")

    def __init__(self) -> None:
        self.count = 0
        self.mean = self.level = self.variance = self.covariance = self.level_variance = self.slope = 0.0
        self.smallest, self.largest = inf, -inf

    def add(self, size: float, level: float) -> None:
        size, count = log(size), self.count + 1
        self.count = count
        step = 1 / count if count < _LONG_MEMORY else 1 / _LONG_MEMORY
        across, up = size - self.mean, level - self.level
        self.mean += step * across
        self.level += step * up
        self.variance = (1 - step) * (self.variance + step * across * across)
        self.covariance = (1 - step) * (self.covariance + step * across * up)
        self.level_variance = (1 - step) * (self.level_variance + step * up * up)
        if size > self.largest:
            self.largest = size
        if size < self.smallest:
            self.smallest = size
        self.slope = 0.0
        if count > 4 and self.covariance > 1e-6:
            explained = self.covariance**2 / (self.variance * self.level_variance)
            # A trend that chance could have made, or that explains little, is left to the size classes.
            trust = min(1 / explained, 3) * (explained - (1 - explained) * 4 * step)
            if trust > 0:
                self.slope = min(self.covariance / self.variance, _STEEPEST_TREND) * trust

    def at(self, size: float) -> float:
        """How much longer than at the usual size a run of this size takes."""
        if not self.slope:
            return 0.0
        trend = self.slope * ((log(size) if size else self.smallest) - self.mean)
        return trend if -_LARGEST_TREND < trend < _LARGEST_TREND else _LARGEST_TREND if trend > 0 else -_LARGEST_TREND

    def beyond(self, size: float) -> float:
        """What to add so that, past the sizes seen, time grows at least in proportion."""
        if not size or not self.count or (size := log(size)) <= self.mean:
            return 0.0
        known = min(self.largest, self.mean + 3 * sqrt(self.variance) + 0.1)
        if size <= known or self.slope >= 1:
            return 0.0
        # Sizes that have ranged over orders of magnitude have already shown what they do.
        return min((size - known) * (1 - self.slope) / max(self.variance, 1.0), _LARGEST_TREND)


class TaskProfile:
    """All the runs of one task."""

    __slots__ = ("cell", "error", "levels", "median", "p90", "plain_error", "top", "trend")

    def __init__(self) -> None:
        self.cell = Cell()
        self.trend = SizeTrend()
        self.levels = SortedWindow(500)
        self.median = self.p90 = self.top = 0.0
        self.error = self.plain_error = 0.0

    def add(self, level: float, expected: float | None, cells: list[Cell]) -> None:
        """Take in a log duration. ``expected`` is the centre that ``outlook`` gave for it."""
        if expected is not None:
            step = 1 / min(self.cell.weight + 1, _LONG_MEMORY)
            self.error += step * (abs(level - expected) - self.error)
            self.plain_error += step * (abs(level - self.median) - self.plain_error)
        root, square = exp(level / 2), exp(2 * level)
        for cell in cells:
            cell.add(level, root, square)
        levels = self.levels
        levels.add(level)
        ordered = levels.ordered
        last = len(ordered) - 1
        self.median, self.p90, self.top = ordered[last // 2], ordered[-1 - last // 10], ordered[-1 - (last + 10) // 40]

    def outlook(
        self, by_size: Cell, by_tenant: Cell, by_both: Cell, thin: float
    ) -> tuple[float, float, float, float, float]:
        """The next run's centre, its typical and high (about p98) levels, its tail's scale, and the noise.

        ``thin`` is from 0, with plenty of evidence about this kind of call, to about 1 with none. The noise is the
        share of the task's variation that size class, tenant and recency do not explain.
        """
        cell = self.cell
        centre, typical, high = cell.centre, cell.typical, cell.high
        noise = (self.error + 1e-3) / (self.plain_error + 1e-3) if self.error < self.plain_error else 1.0
        noise += (1 - noise) * 5 / (5 + cell.weight)
        # Each narrower cell pulls by its count against a prior count, which is smaller the more the cells explain.
        for narrower, centre_prior, prior in ((by_size, 8, 28), (by_tenant, 2, 22), (by_both, 2, 90)):
            if count := narrower.weight:
                centre += count / (count + centre_prior * noise) * (narrower.centre - centre)
                if count > 100:
                    count = 100
                gap = narrower.high - high
                # Being slower than the rest is believed sooner than being faster, because that mistake kills.
                pull = count / (count + prior * noise * noise * (0.14 if gap > 0 else 1))
                high += pull * gap
                typical += pull * (narrower.typical - typical)
        gap = self.top - high
        if gap > 0:  # A calm spell is only partly trusted over the task's long record.
            high += 0.64 * sqrt(noise) * gap / (1 + 0.4 * gap)
        high += 0.07 * (self.top - self.p90)
        scale = sqrt(0.05 + 1.6 * thin + (high - typical if high > typical else 0.0))
        return centre, typical, high + (0.6 + by_tenant.lift) * scale, scale, noise
