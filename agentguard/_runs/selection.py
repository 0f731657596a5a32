"""Finding the runs in some states: by their labels where the store keeps any, and otherwise from their journals."""

import time
from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import fields, replace
from functools import cache, lru_cache
from itertools import repeat
from operator import itemgetter
from typing import cast

from agentguard._base.errors import CorruptData
from agentguard._runs import inbox, records
from agentguard._runs.states import WHILE_HELD, Story, has_come
from agentguard._runtime.owners import has_died
from agentguard._stores.protocol import Label, RunEntry, RunIndex, Store


def select(store: Store, states: Collection[str], limit: int | None) -> list[RunEntry]:
    """The runs in these states, the most recent first."""
    if hasattr(store, "unfinished_runs"):
        index = cast(RunIndex, store)
        found = _finished(index.finished_runs(limit)) if "finished" in states else []
        if set(states) == {"finished"}:
            return found
        found += _Selection(store, states).among_labelled(index)
    else:
        entries = store.runs()
        found = [replace(entry, state="finished") for entry in entries if entry.finished and "finished" in states]
        if set(states) != {"finished"}:
            found += _Selection(store, states).among([(entry, Label()) for entry in entries if not entry.finished])
    return sorted(found, key=lambda entry: entry.updated_at, reverse=True)[:limit]


class _Selection:
    def __init__(self, store: Store, states: Collection[str]) -> None:
        self._store, self._states = store, states
        self._labels_are_kept = False
        self._has_died: Callable[[str], bool] = cache(has_died)
        self._cancelled = {inbox.run_id_in(store, key) for key in store.blob_keys(inbox.CANCELLED)}
        self._signalled: dict[str, set[str]] = {}
        if "waiting" in states or "interrupted" in states:
            for key in self._store.blob_keys(inbox.SIGNALS):
                self._signalled.setdefault(inbox.run_id_in(self._store, key), set()).add(inbox.parts(key)[1])

    def among_labelled(self, index: RunIndex) -> list[RunEntry]:
        self._labels_are_kept, states = True, self._states
        labelled = index.unfinished_runs(labels=[*WHILE_HELD, *states])
        if "interrupted" in states and "waiting" not in states:
            labelled += index.unfinished_runs(labels=["waiting"], due_by=time.time())
            labelled += index.unfinished_runs(run_ids=self._signalled) if self._signalled else []
        if "cancelled" in states and (others := self._cancelled - {entry.run_id for entry, _ in labelled}):
            labelled += index.unfinished_runs(run_ids=others)
        return self.among({entry.run_id: (entry, label) for entry, label in labelled}.values())

    def among(self, labelled: Iterable[tuple[RunEntry, Label]]) -> list[RunEntry]:
        found = []
        for entry, label in labelled:
            owner = None if entry.owner is None or self._has_died(entry.owner) else entry.owner
            if (state := self._state(entry, owner, label)) in self._states:
                found.append(RunEntry(entry.run_id, False, entry.updated_at, owner, state))
        return found

    def _state(self, entry: RunEntry, owner: str | None, label: Label) -> str:
        if entry.run_id in self._cancelled:
            return "cancelled"
        if label.name in WHILE_HELD:
            if owner is None:
                label = _label_once_left(self._store, entry.run_id, entry.updated_at)  # type: ignore[arg-type]
            elif self._labels_are_kept:
                return WHILE_HELD[label.name]
            else:
                return _label_from_journal(self._store, entry.run_id, live=True).name
        if label.name == "waiting" and has_come(label, self._signalled.get(entry.run_id, ())):
            return "interrupted"
        return label.name


def _label_from_journal(store: Store, run_id: str, *, live: bool) -> Label:
    try:
        return Story(records.read(store, run_id)).label(live=live)
    except CorruptData:
        return Label("failed")  # One damaged run must not hide the others. Inspecting it tells more.


@lru_cache(maxsize=50_000)
def _label_once_left(store: Store, run_id: str, updated_at: float) -> Label:
    """A journal changes only under a lease, and taking one changes ``updated_at``."""
    return _label_from_journal(store, run_id, live=False)


def _finished(rows: list[tuple[str, float]]) -> list[RunEntry]:
    """Most runs are finished. Filling each field for all of them at once takes a quarter of the constructor's time."""
    entries = list(map(object.__new__, repeat(RunEntry, len(rows))))
    ids, times = map(itemgetter(0), rows), map(itemgetter(1), rows)
    columns: list[Iterable[object]] = [ids, repeat(True), times, repeat(None), repeat("finished")]
    for field, column in zip(fields(RunEntry), columns, strict=True):
        deque(map(getattr(RunEntry, field.name).__set__, entries, column), maxlen=0)
    return entries
