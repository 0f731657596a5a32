"""A run's named budgets, whether or not they hold a step."""

from collections import Counter, defaultdict

from agentguard.runs import BudgetInfo, RunInfo
from agentguard_dashboard.run_list import resumes_of
from agentguard_dashboard.timeline import Bar, RunClock, covered
from agentguard_dashboard.window import Json

_MOST_STAGES = 20


def stages_of(run: RunInfo, clock: RunClock, bars: list[Bar]) -> Json:
    """A budget that has not ended, or whose process died, is known only by its calls."""
    resumes = resumes_of(run)
    budgets: dict[str, list[BudgetInfo]] = defaultdict(list)
    for budget in run.budgets:
        if budget.session <= resumes:
            budgets[budget.path].append(budget)
    calls = defaultdict(list)
    for bar in bars:
        # A step's limit is a budget too, but it has its line in the timeline.
        if bar.parent is None or bar.call.stage in budgets:
            calls[bar.call.stage].append(bar)
    stages = [_stage(path, calls[path], budgets[path], clock) for path in dict.fromkeys([*calls, *budgets])]
    telling = sorted(stages, key=lambda stage: (stage["ending"] is None, -stage["seconds"]))[:_MOST_STAGES]
    return {"stages": sorted(telling, key=lambda stage: (stage["start"], stage["name"])), "stage_count": len(stages)}


def _stage(path: str, bars: list[Bar], budgets: list[BudgetInfo], clock: RunClock) -> Json:
    spans = [(bar.start, bar.end) for bar in bars]
    spans += [(start := clock.at(each.started_at, each.session), start + each.seconds) for each in budgets]
    latest = [each for each in budgets if each.session == budgets[-1].session]
    wrong = next((each for each in reversed(latest) if each.outcome not in ("ok", "degraded")), None)
    return {
        "name": path,
        "start": min(start for start, _ in spans),
        "end": max(end for _, end in spans),
        "seconds": covered(spans),
        "outcomes": Counter(bar.call.outcome for bar in bars),
        "limit": budgets[-1].limit if budgets else None,
        "ending": wrong and wrong.outcome,
        "error_type": wrong.error_type if wrong and wrong.outcome == "error" else None,
    }
