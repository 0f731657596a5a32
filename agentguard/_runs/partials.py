"""The partial results of one running call, saved now and then."""

import time
from collections.abc import Callable

from agentguard._budgets.context import NOTHING
from agentguard._runs import records
from agentguard._runs.journal import Journal
from agentguard._runs.records import Record

INTERVAL = 1.0
SHARE = 0.02
"""Partial results are saved at most once a second, and at most once per this share of the time taken so far."""


class Partials:
    _pending: object = NOTHING
    _due = 0.0

    def __init__(self, journal: Journal, call: bytes, started: float, encode: Callable[[object], bytes]) -> None:
        self._journal, self._call, self._started, self._encode = journal, call, started, encode

    def offer(self, partial: object) -> None:
        if time.time() < self._due:
            self._pending = partial
        else:
            self._journal.note(self._record(partial))

    def overdue_records(self) -> list[Record]:
        return self._pending_records() if time.time() >= self._due else []

    def flush(self) -> None:
        for record in self._pending_records():
            self._journal.note(record)

    def _record(self, partial: object) -> Record:
        self._pending = NOTHING
        value = self._journal.state.partials[self._call] = self._encode(partial)
        now = time.time()
        self._due = now + max(INTERVAL, SHARE * (now - self._started))
        return records.PARTIAL, self._call, value

    def _pending_records(self) -> list[Record]:
        partial = self._pending
        try:
            return [] if partial is NOTHING else [self._record(partial)]
        except Exception:
            self._due = 0.0  # So that the next heartbeat raises, where the user sees it.
            return []
