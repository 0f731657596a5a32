"""The latest runs, and how often resuming saved one."""

import threading
from collections import Counter

from agentguard import CheckpointError, StoreError
from agentguard.runs import RunEntry, RunInfo, inspect_run, list_runs
from agentguard.stores import Store
from agentguard_dashboard.timeline import RunClock
from agentguard_dashboard.window import Json

MOST_RUNS = 200


class RunList:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._described: dict[RunEntry, Json] = {}

    def view(self) -> Json:
        with self._lock:
            entries = list_runs(store=self._store)
            # A run that nobody holds does not change without its entry changing.
            self._described = {
                entry: (entry.owner is None and self._described.get(entry)) or self._describe(entry)
                for entry in entries[:MOST_RUNS]
            }
            return {"total": len(entries), "runs": list(self._described.values())}

    def _describe(self, entry: RunEntry) -> Json:
        try:
            described = describe_run(inspect_run(entry.run_id, store=self._store))
        except StoreError:
            raise
        except CheckpointError:
            described = {"id": entry.run_id, "state": "unreadable", "calls": 0, "outcomes": {}, "kept": 0}
        return described | {"updated_at": entry.updated_at}


def describe_run(run: RunInfo) -> Json:
    # Entering a finished run again only replays it, and saves nothing.
    resumes = max((call.session for call in run.calls), default=0)
    kept = {call.id: call for call in run.calls if call.session < resumes and call.outcome == "ok"}
    return {
        "id": run.id,
        "state": _state(run),
        "started_at": run.sessions[0].started_at if run.sessions else None,
        "seconds": RunClock(run).total,
        "calls": len(run.calls),
        "outcomes": Counter(call.outcome for call in run.calls),
        "resumes": len({call.session for call in run.calls} - {0}),
        "kept": len(kept),
        "kept_seconds": sum(call.seconds or 0 for call in kept.values() if call.parent not in kept),
    }


def _state(run: RunInfo) -> str:
    if run.owner is not None:
        return "running"
    if run.finished:
        return "finished"
    if run.unsettled:
        return "unsettled"
    return "interrupted" if run.sessions and run.sessions[-1].ended_at is None else "unfinished"
