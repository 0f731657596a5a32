"""A run's calls on one clock, and the chain of them that decided its length."""

import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from agentguard.runs import CallInfo, RunInfo

_SLACK = 0.002
"""A start and a duration come from different clocks, so a call may seem to end just after the next has begun."""


class RunClock:
    """Seconds into a run, leaving out the time between its sessions."""

    def __init__(self, run: RunInfo) -> None:
        self._starts = [session.started_at for session in run.sessions]
        # A session whose process died ends with the last thing known of it.
        ends = [time.time() if s.outcome == "running" else s.ended_at or s.started_at for s in run.sessions]
        for call in run.calls:
            ends[call.session] = max(ends[call.session], call.started_at + (call.seconds or 0))
        lengths = (max(0.0, end - start) for start, end in zip(self._starts, ends, strict=True))
        self.offsets = [0.0, *accumulate(lengths)]
        self.total = self.offsets[-1]

    def session_at(self, moment: float) -> int:
        return max(0, bisect_right(self._starts, moment) - 1)

    def at(self, moment: float, session: int | None = None) -> float:
        if session is None:
            session = self.session_at(moment)
        return self.offsets[session] + max(0.0, moment - self._starts[session])


@dataclass(slots=True, eq=False)
class Bar:
    call: CallInfo
    start: float
    end: float
    critical: bool = False


def bars_of(run: RunInfo, clock: RunClock) -> list[Bar]:
    """Return each call followed by those made inside it, with the critical path marked."""
    known = {call.id for call in run.calls}
    children: dict[str | None, list[Bar]] = defaultdict(list)
    for call in run.calls:
        start = clock.at(call.started_at, call.session)
        end = clock.offsets[call.session + 1] if call.seconds is None else start + call.seconds
        children[call.parent if call.parent in known else None].append(Bar(call, start, end))
    ordered = []
    stack = children[None][::-1]
    while stack:
        bar = stack.pop()
        ordered.append(bar)
        stack += reversed(children.get(bar.call.id, []))
    # A call that ran again after a resume is known by its last start, but began with the calls it replayed.
    for bar in reversed(ordered):
        bar.start = min([bar.start, *(child.start for child in children.get(bar.call.id, []))])
    for parent in (None, *ordered):
        if parent is None or parent.critical:
            for bar in _chain(children.get(parent.call.id if parent else None, [])):
                bar.critical = True
    return ordered


def _chain(siblings: Sequence[Bar]) -> Iterator[Bar]:
    """Go back from the call that ended last, each time to the one that ended last before it began."""
    before = float("inf")
    for bar in sorted(siblings, key=lambda bar: -bar.end):
        if bar.end <= before + min(_SLACK, (bar.end - bar.start) / 10):
            yield bar
            before = bar.start


def covered(bars: Sequence[Bar]) -> float:
    """The time during which at least one of these was running."""
    total = reached = 0.0
    for bar in sorted(bars, key=lambda bar: bar.start):
        total += max(0.0, bar.end - max(bar.start, reached))
        reached = max(reached, bar.end)
    return total
