"""The note that a plan leaves with its run. The package's docstring gives the layout."""

import time
from math import inf
from typing import Any

from agentguard._budgets.context import RunContext
from agentguard._budgets.scope import Scope
from agentguard._predictor.simulation import Promise
from agentguard._runs.context import note
from agentguard._scheduling.plan_forecast import NodeRun, PlanForecast

FORMAT = 1


class PlanNote:
    def __init__(
        self, name: str, forecast: PlanForecast, promise: Promise | None, run: RunContext, outer: Scope, left: float
    ) -> None:
        is_first = run.scratch.setdefault(PlanNote, name) == name
        self._title = "plan" if is_first else f"plan:{name}"
        self._jobs, self._now, self._began = forecast.jobs, outer.now, outer.now()
        self._fixed = {
            "format": FORMAT,
            "name": name,
            "stage": outer.path,
            "started_at": time.time(),
            "slots": forecast.slots,
            "deadline": None if left == inf else left,
            "promise": promise and {part: getattr(promise, part) for part in ("expected", "p5", "p95", "chance")},
            "critical_path": forecast.critical_path(),
        }

    def write(self, state: str) -> None:
        seconds = None if state == "running" else self._now() - self._began
        note(self._title, {**self._fixed, "state": state, "seconds": seconds, "nodes": list(map(self._of, self._jobs))})

    def _of(self, job: NodeRun) -> dict[str, Any]:
        replayed = job.call.finished_before
        return {
            "name": job.node.name,
            "after": list(job.node.after),
            "optional": job.node.optional,
            "predicted": job.duration and float(job.seconds),
            "source": job.source,
            "state": "done" if replayed and job.state == "pending" else job.state,
            "replayed": replayed,
            "started": None if replayed or job.started is None else job.started - self._began,
            "seconds": None if replayed else job.took,
            "error_type": None if job.error is None else type(job.error).__name__,
        }
