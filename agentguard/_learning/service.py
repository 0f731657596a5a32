"""``LearningService``: what this process keeps for one store, and how the service of a store is found."""

import os
import threading
import time
from typing import TYPE_CHECKING

from agentguard._base.logs import log_once
from agentguard._base.settings import settings
from agentguard._budgets.protocols import Ending, Work
from agentguard._budgets.scope import current_scope
from agentguard._history.rows import HistoryRow
from agentguard._history.writer import history_for
from agentguard._learning.alerts import Alerts
from agentguard._learning.hedge_timing import HedgeTiming
from agentguard._learning.intervals import Intervals
from agentguard._learning.load import LoadSignal, process_load
from agentguard._learning.refresh import Refresher
from agentguard._learning.shared import SharedPredictor
from agentguard._runtime.loop import Loop, find_loop
from agentguard._runtime.process import on_fork
from agentguard._stores.protocol import Store
from agentguard._stores.urls import default_url, open_store

if TYPE_CHECKING:
    from agentguard._predictor.estimate import Estimate

MOST_STORES = 64
"""A store that is used again after this many others is read again."""


class LearningService:
    """Records the attempts that belong to a store, and serves the predictor that learns from them."""

    def __init__(self, store: Store, intervals: Intervals = Intervals(), load: LoadSignal = process_load) -> None:  # noqa: B008
        self.store, self.load, self._intervals = store, load, intervals
        self.history = history_for(store)
        self.alerts = Alerts(self.history, lambda row: self.refresher().shared.false_kill_rate(row))
        self.hedge_timing = HedgeTiming()
        self._refresher: Refresher | None = None
        self._virtual: Loop | None = None
        self._offset = 0.0

    def now(self, virtual: Loop | None) -> float:
        """Unix time. Each virtual clock goes on from where the last one stopped."""
        if virtual is None:
            return time.time()
        if virtual is not self._virtual:
            self._offset = max(time.time(), self.alerts.latest) - virtual.now()
            self._virtual = virtual
        return self._offset + virtual.now()

    def refresher(self) -> Refresher:
        """Made at the first prediction, so that a process which only records loads no predictor."""
        while (refresher := self._refresher) is None or refresher.model_file is not settings.model:
            with _lock:
                if self._refresher is refresher:
                    self._refresher = Refresher(self.history, self.alerts, settings.model, self._intervals)
        return refresher

    def serving(self) -> SharedPredictor:
        """The predictor, which from now on is kept current."""
        return self.refresher().use()

    def record(
        self,
        work: Work,
        ending: Ending,
        started_at: float,
        load: float | None,
        source: str = "",
        p50: float | None = None,
        p95: float | None = None,
        estimate: "Estimate | None" = None,
    ) -> None:
        row = tuple.__new__(HistoryRow, (
            started_at, work.task, ending.seconds, ending.outcome, work.tenant, work.size,
            dict(work.features) if work.features else None, ending.limit, ending.cause, ending.action, work.stage,
            work.attempt, work.run_id, work.priority, load, p50, p95, source, work.pool, work.waited, work.hedged,
            work.origin,
        ))  # fmt: skip
        # The predictor first: while it is reading the store, it must know which rows there are its own.
        if self._refresher is not None:
            self._refresher.shared.take(row, estimate)
        self.history.add(row)
        self.alerts.take(row)

    def after_fork(self) -> None:
        self.alerts.after_fork()
        if self._refresher is not None and not self._refresher.survives_fork():
            self._refresher = None


_lock = threading.RLock()
_services: dict[int, LearningService] = {}
_defaults: dict[tuple[str, bool], Store] = {}


def virtual_loop() -> Loop | None:
    """The loop with a virtual clock that this code runs under, also in the thread of a plain step."""
    loop = find_loop()
    if (loop is None or loop.blocking) and (scope := current_scope()) is not None:
        loop = next((outer.loop for outer in scope.lineage() if outer.loop and not outer.loop.blocking), None)
    return loop if loop is not None and loop.virtual else None


def service_for(work: Work, virtual: Loop | None) -> LearningService:
    store = work.store
    if store is None:
        store = work.store = _default_store(virtual is not None)  # Found once for each call.
    return _services.get(id(store)) or register(LearningService(store))


def register(service: LearningService) -> LearningService:
    """Make it the service of its store, unless the store has one."""
    with _lock:
        if len(_services) >= MOST_STORES:
            del _services[next(iter(_services))]
        return _services.setdefault(id(service.store), service)


def _default_store(virtual: bool) -> Store:
    try:
        url = default_url()
        if (store := _defaults.get((url, virtual))) is None:
            # Virtual durations must not become the history that real work is judged by.
            in_memory = virtual and not os.environ.get("AGENTGUARD_STORE")
            store = _defaults[url, virtual] = open_store(f"memory://virtual/{url}" if in_memory else None)
        return store
    except Exception as error:
        log_once("the default store cannot be opened; history is kept in memory only", error)
        return open_store("memory://no-default-store")


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    for service in _services.values():
        service.after_fork()


on_fork(in_child=_after_fork)
