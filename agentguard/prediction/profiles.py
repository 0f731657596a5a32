"""Recent durations by task, size class and tenant."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Profile:
    """Recent finished runs of a task, in seconds. ``None`` for the size class or tenant stands for all of them."""

    task: str
    size_class: tuple[float, float] | None
    """Sizes from the first figure up to, but not including, the second."""
    tenant: str | None
    count: int
    mean: float
    spread: float
    """The standard deviation."""
    p50: float
    p95: float
    p99: float
