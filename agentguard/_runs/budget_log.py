"""The named budgets that ended inside a run, for people to look at. A resume does not read them."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from math import inf

from agentguard._budgets.scope import Scope
from agentguard._runs import records
from agentguard._runs.records import Record

TAG = "budget"
"""Of the ``CONTROL`` record, whose other fields are those of ``BudgetInfo`` without ``session``."""
_MOST = 200
_MOST_WITH_FAILURES = 250


@dataclass(frozen=True, slots=True)
class BudgetInfo:
    """A named budget that ended. Each session keeps its first 200, and 50 more that did not end well.

    Attributes:
        path: Its name, after those of the budgets around it.
        started_at: A Unix time.
        seconds: How long it lasted.
        limit: The seconds that it had, if it or a budget around it had a deadline.
        outcome: ``ok``, ``error``, ``timeout`` or ``cancelled``.
        error_type: The name of the class of the error that left it.
        session: The index of the session that it ran in.
    """

    path: str
    started_at: float
    seconds: float
    limit: float | None
    outcome: str
    error_type: str | None
    session: int


class BudgetLog:
    def __init__(self, note: Callable[[Record], object]) -> None:
        self._note = note
        self._count = 0

    def add(self, scope: Scope, error_type: str | None) -> None:
        if self._count < (_MOST if scope.outcome == "ok" else _MOST_WITH_FAILURES):
            self._count += 1
            seconds, limit = scope.elapsed, None if scope.limit == inf else scope.limit
            self._note(
                (records.CONTROL, TAG, scope.path, time.time() - seconds, seconds, limit, scope.outcome, error_type)
            )
