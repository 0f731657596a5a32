"""One run: its stages, its timeline and its plans."""

from collections import Counter, defaultdict

from agentguard.runs import inspect_run
from agentguard.stores import Store
from agentguard_dashboard.plans import plans_of
from agentguard_dashboard.run_list import describe_run
from agentguard_dashboard.timeline import Bar, RunClock, bars_of, covered
from agentguard_dashboard.window import Json

MOST_BARS = 120
_MOST_STAGES = 12


def run_view(store: Store, run_id: str) -> Json:
    if not run_id or store.entry(run_id) is None:
        raise LookupError("there is no such run; finished runs are kept for 7 days")
    run = inspect_run(run_id, store=store)
    clock = RunClock(run)
    bars = bars_of(run, clock)
    return describe_run(run) | {
        "resumed_at": clock.offsets[1:-1][-20:],
        "trace_id": next((session.trace_id for session in run.sessions if session.trace_id), None),
        "unsettled": [{"id": call.id, "name": call.name} for call in run.unsettled[:20]],
        "stages": _stages(bars),
        "bars": [_bar(bar) for bar in _most_telling(bars)],
        "plans": plans_of(run, clock),
    }


def _stages(bars: list[Bar]) -> list[Json]:
    stages = defaultdict(list)
    for bar in bars:
        stages[bar.call.stage].append(bar)
    described: list[Json] = [
        {
            "name": name,
            "start": min(bar.start for bar in inside),
            "end": max(bar.end for bar in inside),
            "seconds": covered(inside),
            "outcomes": Counter(bar.call.outcome for bar in inside),
        }
        for name, inside in stages.items()
    ]
    longest = sorted(described, key=lambda stage: -stage["seconds"])[:_MOST_STAGES]
    return sorted(longest, key=lambda stage: stage["start"])


def _most_telling(bars: list[Bar]) -> list[Bar]:
    """Of a long run, keep the calls that went wrong, lay on the critical path or took longest, and those around them."""
    by_id = {bar.call.id: bar for bar in bars}
    troubled = sorted((bar for bar in bars if bar.call.outcome != "ok"), key=lambda bar: bar.start - bar.end)
    kept: set[Bar] = set()
    for chosen in troubled[: MOST_BARS // 2] + sorted(bars, key=lambda bar: (not bar.critical, bar.start - bar.end)):
        if len(kept) >= MOST_BARS:
            break
        bar: Bar | None = chosen
        while bar is not None and bar not in kept:
            kept.add(bar)
            bar = by_id.get(bar.call.parent or "")
    return [bar for bar in bars if bar in kept]


def _bar(bar: Bar) -> Json:
    told = {field: getattr(bar.call, field) for field in ("name", "stage", "outcome", "attempts", "error_type")}
    return told | {"start": bar.start, "end": bar.end, "depth": bar.depth, "critical": bar.critical}
