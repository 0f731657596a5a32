from agentguard.runs import RunInfo
from agentguard_dashboard.timeline import RunClock
from agentguard_dashboard.window import Json


def plans_of(run: RunInfo, clock: RunClock) -> list[Json]:
    return []
