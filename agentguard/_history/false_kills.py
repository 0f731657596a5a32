"""Timeouts that cut healthy work.

A mark is one more row in the log: the run as it would have finished. So it is followed, exported and dropped like any.
"""

import hashlib
from dataclasses import dataclass

import numpy as np

from agentguard._base import checks
from agentguard._history.arrays import Indexes, Mask
from agentguard._history.rows import FALSE_KILL, FINISHED, LONGEST, HistoryRow, as_columns
from agentguard._history.segments import format as segments
from agentguard._history.segments import index
from agentguard._history.table import Table
from agentguard._stores.protocol import Store

ASSUMED_OVERRUN = 1.5


@dataclass(frozen=True, slots=True)
class RecordedTimeout:
    """An attempt that timed out, and the id by which ``mark_false_kill`` knows it."""

    id: str
    row: HistoryRow
    false_kill: bool
    """Whether it has been marked as one."""


@dataclass(frozen=True, slots=True)
class FalseKills:
    """Masks over a table. No row is in two of them."""

    marked: Mask
    """Timeouts that a person marked."""
    retried: Mask
    """Timeouts whose retry finished, and needed longer than the cut attempt was given."""
    shadow: Mask
    """Finished runs that a learned limit would have cut, had it been in force."""

    @property
    def proven(self) -> Mask:
        """The timeouts known to have cut healthy work."""
        return self.marked | self.retried


def find_false_kills(table: Table) -> FalseKills:
    """Select the rows of ``table`` in which a limit cut healthy work, or would have."""
    marked = _marked(table)
    shadow = table.labels("cause").among("shadow") & table.labels("outcome").among(*FINISHED)
    return FalseKills(marked, _outrun_by_retry(table) & ~marked, shadow)


def _marked(table: Table) -> Mask:
    marked = np.zeros(len(table), dtype=bool)
    marks = np.flatnonzero(table.labels("cause").among(FALSE_KILL))
    if len(marks):
        started = table.numbers("started_at")
        candidates = np.flatnonzero(table.labels("outcome").among("timeout"))
        candidates = candidates[np.isin(started[candidates], started[marks])]
        wanted = set(_ids(table, marks, "limit"))
        marked[candidates] = [timeout_id in wanted for timeout_id in _ids(table, candidates, "duration")]
    return marked


def _outrun_by_retry(table: Table) -> Mask:
    """Rows do not name their call, so a retry is paired with the last cut attempt of like work that ended before it."""
    found = np.zeros(len(table), dtype=bool)
    outcome = table.labels("outcome")
    cut = np.flatnonzero(outcome.among("timeout") & table.labels("action").among("retry"))
    if not len(cut):
        return found
    attempt, duration = table.numbers("attempt"), table.numbers("duration")
    rows = np.concatenate([cut, np.flatnonzero(outcome.among("ok") & (attempt > 1))])
    is_cut = np.arange(len(rows)) < len(cut)
    work = np.stack(
        [
            attempt[rows] + is_cut,
            np.nan_to_num(table.numbers("size")[rows], nan=-1),
            *(table.labels(field).codes[rows] for field in ("task", "tenant")),
        ]
    )
    # Just short of its end, since a start and a duration come from different clocks.
    order = np.lexsort([table.numbers("started_at")[rows] + 0.99 * duration[rows] * is_cut, *work])
    before, after = order[:-1], order[1:]
    pairs = is_cut[before] & ~is_cut[after] & (work[:, before] == work[:, after]).all(axis=0)
    found[rows[before[pairs & (duration[rows[after]] > duration[rows[before]])]]] = True
    return found


def _ids(table: Table, indexes: Indexes, cut_after: str) -> list[str]:
    tasks, tenants = table.labels("task"), table.labels("tenant")
    return [
        hashlib.blake2b(ascii((tasks.names[task], tenants.names[tenant], at, cut)).encode(), digest_size=6).hexdigest()
        for task, tenant, at, cut in zip(
            tasks.codes[indexes].tolist(),
            tenants.codes[indexes].tolist(),
            np.rint(table.numbers("started_at")[indexes] * 1e6).tolist(),
            table.numbers(cut_after)[indexes].tolist(),
            strict=True,
        )
    ]


def list_timeouts(table: Table, *, within: Mask | None = None, limit: int = 20) -> list[RecordedTimeout]:
    """List the latest timeouts, newest first.

    Args:
        table: The history.
        within: Selects the rows to look in.
        limit: How many to list.
    """
    timed_out = table.labels("outcome").among("timeout")
    indexes = np.flatnonzero(timed_out if within is None else timed_out & within)
    indexes = indexes[np.argsort(table.numbers("started_at")[indexes], kind="stable")[::-1][:limit]]
    described = zip(
        _ids(table, indexes, "duration"), table.rows(indexes), _marked(table)[indexes].tolist(), strict=True
    )
    return [RecordedTimeout(*fields) for fields in described]


def mark_false_kill(store: Store, timeout_id: str, *, took: checks.Seconds | None = None) -> bool:
    """Record that a timeout cut healthy work.

    Args:
        store: The store that holds the history.
        timeout_id: An id from ``list_timeouts``.
        took: The seconds that the work needed. By default, half as long again as it got.

    Returns:
        False if it was marked already.

    Raises:
        ValueError: No timeout has this id, or ``took`` is less than the work got.
    """
    table = Table.load(store)
    indexes = np.flatnonzero(table.labels("outcome").among("timeout"))
    ids = _ids(table, indexes, "duration")
    if timeout_id not in ids:
        raise ValueError(f"no timeout has the id {timeout_id!r}; `agentguard history timeouts` lists them")
    row_index = indexes[ids.index(timeout_id)]
    (row,) = table.rows(np.array([row_index]))
    needed = row.duration * ASSUMED_OVERRUN if took is None else checks.seconds("took", took)
    if not row.duration <= needed < LONGEST:
        raise ValueError(f"took must be finite, and at least the {row.duration:g} s after which the run was cut")
    if _marked(table)[row_index]:
        return False
    healthy = row._replace(duration=needed, outcome="ok", limit=row.duration, cause=FALSE_KILL, action="")
    index.write(store, segments.build(as_columns([healthy]), index.new_first_id()))
    return True
