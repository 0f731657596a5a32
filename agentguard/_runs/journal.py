"""A run's journal while this process owns it."""

import os
import time
from math import inf
from typing import TYPE_CHECKING

import anyio

from agentguard._base.errors import CheckpointError
from agentguard._budgets.scope import current_scope
from agentguard._runs import leases, records
from agentguard._runs.divergence import Ledger
from agentguard._runs.records import Record
from agentguard._runs.state import Effect, State
from agentguard._runs.writer import TICK, Log
from agentguard._runtime.loop import Flag, Loop, running_loop
from agentguard._stores.protocol import Store

if TYPE_CHECKING:
    from agentguard._runs.calls import Entry

WRITE_GRACE = 0.4
"""How long a cancelled step or run still waits for its store. The write goes on in the background after that."""


async def outlast(clock: Loop, written: Flag) -> None:
    """Wait for the store. A deadline that passes meanwhile does not undo work that had finished."""
    with clock.real_work(takes_no_time=True):
        try:
            await written.wait()
        except clock.cancelled:
            # A scope cancels again at the next await, so nothing is lost by returning. task.cancel() does not.
            cancels_again = anyio.current_effective_deadline() == -inf
            with anyio.move_on_after(WRITE_GRACE, shield=True):
                await written.wait()
            if not (cancels_again and written.is_set()):
                raise
    # Also with no cancellation seen: the store's answer and the deadline can arrive in one turn of the loop.
    scope = current_scope()
    if scope is not None and scope.deadline != inf and scope.now() >= scope.deadline:
        for budget in scope.lineage():
            budget.cancelled_during_save = budget.now() >= budget.deadline


class Journal:
    """Creating and releasing one block, and happen away from the event loop."""

    def __init__(self, store: Store, run_id: str, version: str | int | None, fresh: bool, lease_seconds: float) -> None:
        self.store = store
        self.run_id = run_id
        acquired_at = time.time()
        lease = leases.acquire(store, run_id, lease_seconds)
        state = State()
        try:
            if fresh:
                store.clear(lease)
            position = 0
            for record in () if lease.created else records.read(store, run_id):
                state.apply(record)
                position += 1
            if position and state.version != version:
                raise CheckpointError(
                    f"run {run_id!r} was saved with version={state.version!r}, not {version!r}. Its data is intact: "
                    "resume it with that version, use another id, or pass fresh=True to start over"
                )
        except BaseException:
            store.release(lease, finished=state.finished)
            raise
        self.state = state
        self.ledger = Ledger(state.effects)
        self.running: dict[Entry, None] = {}
        self.unacted: dict[bytes, None] = {}
        """Provisional results handed out since the last effect."""
        self.unacted_failures: dict[bytes, bytes] = {}
        self.acts = 0
        self.closed = False
        self.log = Log(store, lease, lease_seconds, position, acquired_at)
        self.log.on_tick = self._overdue_records
        if not position:
            state.nonce = os.urandom(16)
            self.log.write((records.OPEN, records.FORMAT, version, state.nonce))

    def end(self, outcome: str, finished: bool) -> None:
        if not self.closed:
            self.closed = True
            self.log.finish((records.CLOSE, time.time(), outcome, finished))

    def release(self, finished: bool) -> None:
        self.log.drain()
        self.store.release(self.log.lease, finished=finished and self.log.error is None)

    def _overdue_records(self) -> list[Record]:
        """Called by the writer's thread, so that a quick call pays nothing for the notice that a slow one gets."""
        before = time.time() - TICK
        return [record for entry in self.running.copy() for record in entry.overdue_records(before)]

    def check_open(self) -> None:
        if self.closed:
            raise CheckpointError(
                f"run {self.run_id!r} has ended, so this step cannot be saved: await its task inside the "
                "resumable() block, or start the task outside it"
            )
        if self.log.error is not None:
            self.log.raise_if_broken()

    def note(self, record: Record) -> None:
        """Write without waiting: the record is durable before any that is committed later."""
        if not self.closed:
            self.log.write(record)

    async def commit(self, record: Record | None, *, outlast_cancellation: bool = False) -> None:
        """Make a record durable. With None, only make sure that we still own the run."""
        self.check_open()
        clock = running_loop()
        landed = clock.flag()
        self.log.write(record, (clock, landed))
        if outlast_cancellation:
            await outlast(clock, landed)
        else:
            with clock.real_work(takes_no_time=True):
                await landed.wait()
        if self.log.error is not None:
            self.log.raise_if_broken()

    def acted_on(self) -> None:
        """The provisional results handed out so far have had consequences, so they must replay from now on."""
        self.acts += 1
        if self.unacted:
            self._apply_and_note((records.PINNED, tuple(self.unacted)))
            self.unacted = {}
        while self.unacted_failures:
            self._apply_and_note((records.SETTLED, *self.unacted_failures.popitem()))

    def clear(self, call: bytes, effect: Effect) -> None:
        """An effect did not happen after all."""
        self.ledger.remove(call, effect)
        self._apply_and_note((records.CLEARED, call))

    def _apply_and_note(self, record: Record) -> None:
        self.state.apply(record)
        self.note(record)
