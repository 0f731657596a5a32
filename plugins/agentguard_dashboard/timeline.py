"""A run's calls on one clock, and the chain of them that decided its length."""

import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from agentguard.runs import CallInfo, RunInfo
from agentguard_dashboard.window import Json

_PLAN_FORMAT = 1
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
    parent: str | None
    critical: bool = False


def parents_of(run: RunInfo) -> dict[str, str | None]:
    """The call that each was made inside. A plan's node keeps its steps beside it, and only their stage tells."""
    known = {call.id for call in run.calls}
    plans = [(note["stage"], note["name"]) for note in plan_notes(run)]
    nodes = {
        "/".join(filter(None, (stage, f"{plan}.{call.name}"))): call.id
        for stage, plan in plans
        for call in run.calls
        if call.stage == stage
    }

    def node_around(stage: str) -> str | None:
        while stage and stage not in nodes:
            stage = stage.rpartition("/")[0]
        return nodes.get(stage)

    stages = {call.id: call.stage for call in run.calls}
    parents = {}
    for call in run.calls:
        parent, node = call.parent if call.parent in known else None, node_around(call.stage) if nodes else None
        parents[call.id] = node if node and (parent is None or node_around(stages[parent]) != node) else parent
    return parents


def plan_notes(run: RunInfo) -> list[Json]:
    notes = (note for title, note in run.notes.items() if title.partition(":")[0] == "plan")
    return [note for note in notes if isinstance(note, dict) and note.get("format") == _PLAN_FORMAT]


def bars_of(run: RunInfo, clock: RunClock) -> list[Bar]:
    """Return each call followed by those made inside it, with the critical path marked."""
    parents = parents_of(run)
    children: dict[str | None, list[Bar]] = defaultdict(list)
    for call in run.calls:
        start = clock.at(call.started_at, call.session)
        end = clock.offsets[call.session + 1] if call.seconds is None else start + call.seconds
        children[parents[call.id]].append(Bar(call, start, end, parents[call.id]))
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


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The time during which at least one of these was running."""
    total = reached = 0.0
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
