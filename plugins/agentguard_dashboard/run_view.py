"""One run: its stages, its timeline and its plans."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import cache

import numpy as np

from agentguard.prediction.history import Floats
from agentguard.runs import inspect_run
from agentguard.stores import Store
from agentguard_dashboard.next_steps import next_steps
from agentguard_dashboard.plans import plans_of
from agentguard_dashboard.run_list import amounts, describe_run
from agentguard_dashboard.stages import stages_of
from agentguard_dashboard.timeline import Bar, RunClock, bars_of
from agentguard_dashboard.window import Json

MOST_BARS = 120
_MOST_SESSIONS = 20
_LEAST_RUNS = 5
MOST_ALIKE = 8


def run_view(store: Store, store_argument: str, run_id: str, durations: Callable[[str], Floats]) -> Json:
    """``durations`` gives the seconds of a task's latest finished runs."""
    if not run_id or store.entry(run_id) is None:
        raise LookupError("there is no such run; finished runs are deleted after a while")
    run = inspect_run(run_id, store=store)
    clock = RunClock(run)
    bars = bars_of(run, clock)
    durations = cache(durations)
    return describe_run(run) | {
        "resumed_at": clock.offsets[1:-1][-20:],
        "trace_id": next((session.trace_id for session in run.sessions if session.trace_id), None),
        "next_steps": list(next_steps(run, store_argument)),
        "sessions": [asdict(session) for session in run.sessions[-_MOST_SESSIONS:]],
        "session_count": len(run.sessions),
        **stages_of(run, clock, bars),
        "caps": [{"path": cap.path, "limit": amounts(cap.limit), "spent": amounts(cap.spent)} for cap in run.caps],
        "bars": list(_lanes(bars, durations)),
        "plans": plans_of(run, clock),
    }


def _lanes(bars: list[Bar], durations: Callable[[str], Floats]) -> Iterator[Json]:
    """Fold a crowd of like calls, such as a scan's, into one lane with a few of them below it."""
    alike = defaultdict(list)
    for bar in bars:
        alike[bar.parent, bar.call.stage, bar.call.name].append(bar)
    heading: dict[Bar, list[Bar]] = {}
    hidden: set[str | None] = set()
    for crowd in (group for group in alike.values() if len(group) > 2 * MOST_ALIKE):
        ranked = sorted(crowd, key=lambda bar: (bar.call.outcome == "ok", bar.start - bar.end))
        hidden.update(bar.call.id for bar in ranked[MOST_ALIKE:])
        heading.update(dict.fromkeys(ranked[:MOST_ALIKE], crowd))
    for bar in bars:
        if bar.parent in hidden:
            hidden.add(bar.call.id)
    announced = set()
    indents: dict[str | None, int] = {}
    for bar in _most_telling([bar for bar in bars if bar.call.id not in hidden]):
        indent = indents.get(bar.parent, 0)
        if bar in heading:
            crowd = heading[bar]
            if crowd[0] not in announced:
                announced.add(crowd[0])
                yield _crowd(crowd) | {"depth": indent}
            indent += 1
        indents[bar.call.id] = indent + 1
        yield _bar(bar, durations) | {"depth": indent}


def _crowd(bars: list[Bar]) -> Json:
    outcomes = Counter(bar.call.outcome for bar in bars)
    commonest = outcomes.most_common(1)[0][0]
    in_part = commonest in ("ok", "settled") and outcomes.keys() - {"ok", "settled", "running"}
    return {
        "name": bars[0].call.name,
        "stage": bars[0].call.stage,
        "calls": len(bars),
        "outcome": "partly failed" if in_part else commonest,
        "outcomes": outcomes,
        "start": min(bar.start for bar in bars),
        "end": max(bar.end for bar in bars),
        "critical": any(bar.critical for bar in bars),
    }


def _most_telling(bars: list[Bar]) -> list[Bar]:
    """Keep the calls that went wrong, lay on the critical path or took longest, and those around them."""
    by_id = {bar.call.id: bar for bar in bars}
    troubled = sorted((bar for bar in bars if bar.call.outcome != "ok"), key=lambda bar: bar.start - bar.end)
    kept: set[Bar] = set()
    for chosen in troubled[: MOST_BARS // 2] + sorted(bars, key=lambda bar: (not bar.critical, bar.start - bar.end)):
        if len(kept) >= MOST_BARS:
            break
        bar: Bar | None = chosen
        while bar is not None and bar not in kept:
            kept.add(bar)
            bar = by_id.get(bar.parent or "")
    return [bar for bar in bars if bar in kept]


def _eta(bar: Bar, durations: Floats) -> list[float] | None:
    """When a running call should end (p5, p50 and p95), going by the runs that had also lasted this long."""
    elapsed = bar.end - bar.start
    longer = durations[durations > elapsed]
    if len(longer) < _LEAST_RUNS:
        return None
    return [bar.start + float(seconds) for seconds in np.quantile(longer, [0.05, 0.5, 0.95])]


def _bar(bar: Bar, durations: Callable[[str], Floats]) -> Json:
    told = {
        field: getattr(bar.call, field)
        for field in ("name", "stage", "outcome", "attempts", "error_type", "id", "item")
    }
    told["eta"] = _eta(bar, durations(bar.call.name)) if bar.call.outcome == "running" else None
    return told | {"start": bar.start, "end": bar.end, "critical": bar.critical}
