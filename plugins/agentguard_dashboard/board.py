"""The views of one store, computed when asked for and kept until the store changes."""

import re
import threading
import time
from collections.abc import Callable
from dataclasses import asdict

from agentguard import AgentGuardError
from agentguard.prediction import live
from agentguard.prediction.history import FalseKills, Floats, Table, attempts, find_false_kills, pool_states
from agentguard.stores import Store
from agentguard_dashboard.next_steps import store_argument
from agentguard_dashboard.overview import overview
from agentguard_dashboard.run_list import MOST_RUNS, RunList
from agentguard_dashboard.run_view import run_view
from agentguard_dashboard.task_view import task_view
from agentguard_dashboard.window import PERIODS, Json, Window

REPORTED_TASKS = 100
REPORTED_RUNS = 50
_ERROR_TEXT = re.compile(r"^(?:([\w.]+)|(.*? unknown) \(.*?): .*", re.DOTALL)
_RESTING = 3
"""History is not read again until this many times as long has passed as the last reading took."""


class _Reading:
    """History at one moment, and what has been worked out from it."""

    def __init__(self, store: Store) -> None:
        self.table = Table.load(store)
        self.kills: FalseKills = find_false_kills(self.table)
        self.empty = not attempts(self.table).any()
        self.overviews: dict[str, Json] = {}
        self._window: tuple[str, Window] | None = None

    def window(self, period: str) -> Window:
        if self.empty:
            raise LookupError("there is no history yet")
        if self._window is None or self._window[0] != period:
            self._window = period, Window(self.table, self.kills, period)
        return self._window[1]


class Board:
    """``url`` is the store's address as the user gave it, which the printed commands repeat."""

    def __init__(self, store: Store, url: str | None = None) -> None:
        self._store = store
        self._store_argument = store_argument(url, store.url)
        self._runs = RunList(store)
        self._lock = threading.Lock()
        self._reading: _Reading | None = None
        self._fresh_until = 0.0

    def view(self, view: str, *, period: str = "all", name: str = "", state: str = "", search: str = "") -> Json:
        """Raises ``LookupError`` for a view, task or run that does not exist."""
        if period not in PERIODS:
            raise ValueError(f"period must be one of {', '.join(PERIODS)}")
        views: dict[str, Callable[[], Json]] = {
            "overview": lambda: self._overview(period),
            "task": lambda: self._task(period, name),
            "model": self._model,
            "runs": lambda: self._runs.view(state, search),
            "attention": self._runs.needing_a_person,
            "pools": self._pools,
            "run": lambda: self._run(name),
        }
        if view not in views:
            raise LookupError("there is no such view")
        return views[view]()

    def report(self, period: str) -> Json:
        """Every view that a report holds."""
        summary, runs = self._overview(period), self._runs.view(most=2 * MOST_RUNS)
        attention = self._runs.needing_a_person()
        detailed = list(dict.fromkeys(run["id"] for run in attention["runs"] + runs["runs"]))[:REPORTED_RUNS]
        assert self._reading is not None
        reading = self._reading
        tasks = [task["task"] for task in summary.get("tasks", [])[:REPORTED_TASKS]]
        views = {
            "written_at": time.time(),
            "period": period,
            "overview": summary,
            "model": _or_error(self._model),
            "runs": runs,
            "attention": attention,
            "pools": self._pools(),
            "task": [[task, task_view(reading.window(period), task)] for task in tasks],
            "run": [[run_id, _or_error(self._run, run_id)] for run_id in detailed],
        }
        return {
            name: _without_error_text(view) if name in ("runs", "attention", "run") else view
            for name, view in views.items()
        }

    def _current(self) -> _Reading:
        began = time.monotonic()
        if self._reading is None or (began >= self._fresh_until and not self._reading.table.is_current(self._store)):
            self._reading = None  # so that two readings are never in memory at once
            self._reading = _Reading(self._store)
            self._fresh_until = began + (1 + _RESTING) * (time.monotonic() - began)
        return self._reading

    def _overview(self, period: str) -> Json:
        with self._lock:
            reading = self._current()
            if period not in reading.overviews:
                summary = {"attempts": 0} if reading.empty else overview(reading.window(period))
                reading.overviews[period] = summary | {"store": self._store.url, "store_argument": self._store_argument}
            return reading.overviews[period]

    def _task(self, period: str, name: str) -> Json:
        with self._lock:
            return task_view((self._reading or self._current()).window(period), name)

    def _run(self, run_id: str) -> Json:
        return run_view(self._store, self._store_argument, run_id, self._durations)

    def _durations(self, task: str) -> Floats:
        with self._lock:
            table = self._current().table
            finished = table.labels("task").among(task) & table.labels("outcome").among("ok", "error")
            return table.numbers("duration")[finished][-1000:]

    def _pools(self) -> Json:
        return {"pools": [asdict(pool) for pool in pool_states(self._store)]}

    def _model(self) -> Json:
        state = live.state(self._store)
        return {"trained_at": state.trained_at, "tiers": list(state.tiers.items())}


def _without_error_text(view: object) -> object:
    """A report is passed around, and an error's text may hold a token or a user's data. Its class stays."""
    if isinstance(view, list):
        return list(map(_without_error_text, view))
    if not isinstance(view, dict):
        return view
    return {
        name: _ERROR_TEXT.sub(r"\1\2", value)
        if name == "reason" and isinstance(value, str)
        else _without_error_text(value)
        for name, value in view.items()
    }


def _or_error(view: Callable[..., Json], *arguments: object) -> Json:
    try:
        return view(*arguments)
    except (AgentGuardError, LookupError) as error:
        return {"error": str(error)}
