"""Where the time inside a budget went."""

from collections.abc import Iterator
from dataclasses import dataclass

from agentguard._budgets.meters import NONE, Spend

MAX_NAMES = 50
"""Names kept apart under one budget. Later ones are added up, so that memory stays flat."""
OTHERS = "(others)"
_TOO_LONG_TO_ROUND = 1e6

# name: [seconds, count, how many were cut, the same for what ran inside or None, what was spent].
# Lists, as every step adds to one.
Tally = dict[str, list]  # type: ignore[type-arg]


def add(tally: Tally, name: str, seconds: float, count: int, cut: int, inner: Tally | None, spent: Spend) -> None:
    row = tally.get(name)
    if row is None:
        row = tally.setdefault(name if len(tally) < MAX_NAMES else OTHERS, [0.0, 0, 0, None, NONE])
    row[0] += seconds
    row[1] += count
    row[2] += cut
    if spent is not NONE:
        row[4] += spent
    if inner:
        if row[3] is None:
            row[3] = {}
        merge(row[3], inner)


def merge(tally: Tally, other: Tally) -> None:
    for name, row in list(other.items()):
        add(tally, name, *row)


@dataclass(frozen=True, slots=True)
class Timing:
    """All that ran under one name. ``str()`` draws the tree. Concurrent calls add up to more than their parent."""

    name: str
    seconds: float
    count: int
    cut: int
    """How many of them were cut off."""
    children: tuple["Timing", ...]
    spent: Spend = NONE

    @classmethod
    def of(cls, name: str, seconds: float, count: int, cut: int, inner: Tally | None, spent: Spend) -> "Timing":
        children = tuple(cls.of(key, *row) for key, row in list((inner or {}).items()))
        return cls(name, seconds, count, cut, children, spent)

    def label(self) -> str:
        """Its name, its seconds and its counts, as one line of the tree."""
        notes = [f"{self.count:,} calls"] if self.count > 1 else []
        if self.cut:
            notes.append(f"{self.cut:,} cut off" if self.count > 1 else "cut off")
        if self.spent:
            notes.append(str(self.spent))
        return f"{self.name} {show(self.seconds)}" + (f" ({', '.join(notes)})" if notes else "")

    def summary(self, depth: int = 3) -> str:
        """The largest children on one line, down to ``depth`` levels."""
        largest = sorted(self.children, key=lambda child: -child.seconds)[:4]
        return ", ".join(
            child.label() + (f" [{child.summary(depth - 1)}]" if child.children and depth > 1 else "")
            for child in largest
        )

    def _lines(self) -> Iterator[str]:
        yield self.label()
        for child in self.children:
            first, rest = ("└─ ", "   ") if child is self.children[-1] else ("├─ ", "│  ")
            for index, line in enumerate(child._lines()):  # noqa: SLF001
                yield (rest if index else first) + line

    def __str__(self) -> str:
        return "\n".join(self._lines())


def rounded(seconds: float, per_second: float) -> float:
    """Never below zero. ``round(seconds, digits)`` goes through decimal text, and takes five times as long."""
    if seconds <= 0:
        return 0.0
    return round(seconds * per_second) / per_second if seconds < _TOO_LONG_TO_ROUND else seconds


def time_left(seconds: float) -> float:
    """To the nanosecond, as the difference of two large floats can be a hair over a limit. Zero only if none is."""
    return rounded(seconds, 1e9) or max(0.0, seconds)


def show(seconds: float) -> str:
    return f"{seconds:.3g} s" if 0.001 <= seconds < 100 else f"{seconds:,.0f} s"
