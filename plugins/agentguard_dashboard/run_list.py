"""The runs, those that need a person first, and how often resuming saved one."""

import math
import threading
from collections import Counter
from dataclasses import asdict

from agentguard import CheckpointError, StoreError
from agentguard.budgets import Spend
from agentguard.runs import STATES, RunEntry, RunInfo, inspect_run, list_runs
from agentguard.stores import Store
from agentguard_dashboard.timeline import RunClock, parents_of
from agentguard_dashboard.window import Json

NEED_A_PERSON = ("unsettled", "waiting", "interrupted", "failed")
MOST_RUNS = 200
_MOST_ON_OVERVIEW = 8
_MOST_REMEMBERED = 2000


class RunList:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._lock = threading.Lock()
        self._described: dict[RunEntry, Json] = {}

    def needing_a_person(self) -> Json:
        """The first few, with each state among them however many there are of another."""
        entries = list_runs(state=NEED_A_PERSON, store=self._store)
        counts: Counter[str] = Counter()
        turns = {}
        for entry in entries:
            counts[entry.state] += 1
            turns[entry] = counts[entry.state]
        shown = sorted(sorted(entries, key=turns.__getitem__)[:_MOST_ON_OVERVIEW], key=_urgency)
        return {"counts": counts, "runs": self._describe_all(shown)}

    def view(self, state: str = "", search: str = "", most: int = MOST_RUNS) -> Json:
        """Look among all runs for those in ``state`` whose id holds ``search``."""
        if state not in ("", *STATES):
            raise ValueError(f"state must be one of {', '.join(STATES)}")
        entries = list_runs(store=self._store)
        found = [entry for entry in entries if state in ("", entry.state) and search.lower() in entry.run_id.lower()]
        # The newest get half of the room, so that old failures cannot hide what runs now.
        shown = dict.fromkeys([*found[: most // 2], *sorted(found, key=_urgency)[:most]])
        return {
            "total": len(entries),
            "counts": Counter(entry.state for entry in entries),
            "matching": len(found),
            "runs": self._describe_all(sorted(list(shown)[:most], key=_urgency)),
        }

    def _describe_all(self, entries: list[RunEntry]) -> list[Json]:
        described = []
        for entry in entries:
            # A run that nobody holds does not change without its entry changing.
            if entry.owner is not None or (known := self._described.get(entry)) is None:
                known = self._describe(entry)
                with self._lock:
                    if len(self._described) >= _MOST_REMEMBERED:
                        self._described.clear()
                    self._described[entry] = known
            described.append(known)
        return described

    def _describe(self, entry: RunEntry) -> Json:
        try:
            described = describe_run(inspect_run(entry.run_id, store=self._store))
        except StoreError:
            raise
        except CheckpointError as error:
            described = {"id": entry.run_id, "state": entry.state, "reason": str(error), "calls": 0, "outcomes": {}}
        return described | {"updated_at": entry.updated_at}


def _urgency(entry: RunEntry) -> tuple[int, float]:
    return (*NEED_A_PERSON, entry.state).index(entry.state), -entry.updated_at


def resumes_of(run: RunInfo) -> int:
    """Entering a finished run again only replays it, which is no resume."""
    last = len(run.sessions) - 1
    if not run.finished:
        return max(0, last)
    worked = max((call.session for call in run.calls), default=0)
    return next(
        (number for number in range(worked, last) if run.sessions[number].outcome in ("ok", "degraded")), max(0, last)
    )


def amounts(spend: Spend) -> Json:
    """A unit that has no cap is infinite, which JSON cannot say."""
    return {unit: None if amount == math.inf else amount for unit, amount in asdict(spend).items()}


def describe_run(run: RunInfo) -> Json:
    resumes = resumes_of(run)
    kept = {call.id: call for call in run.calls if call.session < resumes and call.outcome in ("ok", "settled")}
    parents = parents_of(run) if kept else {}
    outermost = [call for call in kept.values() if parents[call.id] not in kept]
    return {
        "id": run.id,
        "state": run.state,
        "reason": run.reason,
        "progress": run.progress and asdict(run.progress),
        "spent": amounts(run.spent) if run.spent else None,
        "started_at": run.sessions[0].started_at if run.sessions else None,
        "seconds": RunClock(run).total,
        "calls": len(run.calls),
        "outcomes": Counter(call.outcome for call in run.calls),
        "resumes": resumes,
        "kept": len(outermost),
        "kept_seconds": sum(call.seconds or 0 for call in outermost),
    }
