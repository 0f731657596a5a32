"""A run's journal while this process owns it."""

import os
import shlex
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from typing import Protocol

from agentguard._base.errors import CheckpointError
from agentguard._base.logs import log
from agentguard._budgets.scope import current_scope
from agentguard._codec.fingerprints import fingerprint
from agentguard._runs import leases, records
from agentguard._runs.failures import Failures
from agentguard._runs.known_steps import KnownSteps
from agentguard._runs.records import Record
from agentguard._runs.state import Effect, State
from agentguard._runs.writer import TICK, Log
from agentguard._runtime.loop import Flag, Loop, running_loop
from agentguard._stores.protocol import Store
from agentguard._stores.urls import is_default

_ARGUMENTS = "the arguments of the task"

WRITE_GRACE = 0.4
"""How long a cancelled step or run still waits for its store. The write goes on in the background after that."""


async def outlast(loop: Loop, written: Flag) -> None:
    """Wait for the store. A deadline that passes meanwhile does not undo work that had finished."""
    with loop.real_work(takes_no_time=True):
        try:
            await written.wait()
        except loop.cancelled:
            # A scope cancels again at the next await, so nothing is lost by returning. task.cancel() does not.
            cancels_again = loop.is_cancelling()
            await loop.wait(written, WRITE_GRACE, shielded=True)
            if not (cancels_again and written.is_set()):
                raise
    # Also with no cancellation seen: the store's answer and the deadline can arrive in one turn of the loop.
    scope = current_scope()
    if scope is not None and scope.deadline != inf and scope.now() >= scope.deadline:
        for budget in scope.lineage():
            budget.cancelled_during_save = budget.now() >= budget.deadline


@dataclass(frozen=True, slots=True)
class EngineRetry:
    """For ``resumable(retry=...)``: a task engine is trying the run again, because of the error that last ended it.

    The calls that caused that error are made again, even if it had been acted on. Other failures still replay.

    Args:
        attempt: The engine's count of retries, from 0. Each number takes effect once, so a retry that is delivered
            twice replays the second time.
        refresh: Also make again the idempotent calls that no effect followed, as a task that polls needs.
        arguments: The task's arguments, if a retry may bring others. Other effects than before are then allowed.
    """

    attempt: int
    refresh: bool = False
    arguments: object = None


class RunningCall(Protocol):
    key: bytes

    def overdue_records(self, before: float) -> list[Record]: ...


class Journal:
    """Creating and releasing one block, and happen away from the event loop."""

    def __init__(
        self,
        store: Store,
        run_id: str,
        version: str | int | None,
        fresh: bool,
        lease_seconds: float,
        retry: bool | EngineRetry = False,
    ) -> None:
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
        self.session = state.sessions + 1
        self.lock = threading.RLock()
        """Held while a call is given its id, as threads may share a run."""
        self.steps = KnownSteps(run_id, state, self.record)
        self.failures = Failures(self.record)
        self.running: dict[RunningCall, None] = {}
        self.scratch: dict[object, object] = {}
        self.moved_steps: set[bytes] = set()
        """Steps whose saved calls have proved to be in other places now, so that nobody else is waited for."""
        self.met_unplaced: set[bytes] = set()
        self.unplaced_effects: dict[bytes, dict[bytes, Effect]] = {}
        for call, effect in state.effects.items():
            if isinstance(effect.scope, bytes):
                self.unplaced_effects.setdefault(effect.scope, {})[call] = effect
        self.closed = False
        self.on_retry: Callable[[Exception, bytes], None] | None = None
        """Told of each error that makes a step start over, and of that step's call."""
        self.is_engine_retry = isinstance(retry, EngineRetry) and retry.attempt > state.engine_attempt
        self._told: set[object] = set()
        self.log = Log(store, lease, lease_seconds, position, acquired_at)
        self.log.on_tick = self._overdue_records
        if not position:
            state.nonce = os.urandom(16)
            self.log.write((records.OPEN, records.FORMAT, version, state.nonce))
        if retry is True:
            self.record((records.RETRY, time.time()))
        elif retry:
            self._retry_for_engine(retry)
        state.stop_reading()

    def _retry_for_engine(self, retry: EngineRetry) -> None:
        earlier = now = self.state.kept.get(_ARGUMENTS)
        with suppress(CheckpointError):
            now = None if retry.arguments is None else fingerprint(retry.arguments)
        if self.is_engine_retry:
            self.record((records.RETRY, time.time(), retry.attempt, retry.refresh, earlier not in (None, now)))
        if now is not None and now != earlier:
            self.record((records.KEPT, _ARGUMENTS, now))

    def end(self, outcome: str, finished: bool) -> None:
        if not self.closed:
            self.closed, self.on_retry = True, None
            self.log.finish((records.CLOSE, time.time(), outcome, finished))

    def release(self, finished: bool) -> None:
        self.log.drain()
        self.store.release(self.log.lease, finished=finished and self.log.error is None)

    def _overdue_records(self) -> list[Record]:
        """Called by the writer's thread, so that a quick call pays nothing for the notice that a slow one gets."""
        before = time.time() - TICK
        return [record for call in self.running.copy() for record in call.overdue_records(before)]

    def check_open(self) -> None:
        if self.closed:
            raise CheckpointError(
                f"run {self.run_id!r} has ended, so this step cannot be saved: await its task inside the "
                "resumable() block, or start the task outside it"
            )
        if self.log.error is not None:
            self.log.raise_if_broken()

    def is_surely_ours(self) -> bool:
        """If not, committing None either makes sure or says what is wrong."""
        return not (self.closed or self.log.error or self.log.may_have_lapsed())

    def note(self, record: Record) -> None:
        """Write without waiting: the record is durable before any that is committed later."""
        if not self.closed:
            self.log.write(record)

    def record(self, record: Record) -> None:
        """Note a record that this session goes by too."""
        self.state.apply(record)
        self.note(record)

    def send(self, record: Record | None, loop: Loop, effect: bool) -> Flag:
        """Returns a flag that is set once the record is durable, or ``log.error`` says why it is not."""
        self.check_open()
        landed = loop.flag()
        self.log.write(record, (loop, landed), effect)
        return landed

    async def commit(self, record: Record | None, *, effect: bool = False) -> None:
        """Make a record durable. With None, only make sure that we still own the run."""
        loop = running_loop()
        with loop.real_work(takes_no_time=True):
            await self.send(record, loop, effect).wait()
        self.log.raise_if_broken()

    def is_news(self, subject: object) -> bool:
        """True once in a session for each subject."""
        is_new = subject not in self._told
        self._told.add(subject)
        return is_new

    def command(self, verb: str, *arguments: str) -> str:
        """The shell command that does something to this run."""
        words = [self.run_id, *arguments]
        store = [] if is_default(self.store) else ["--store", self.store.url]
        words = [*store, "--", *words] if self.run_id.startswith("-") else [*words, *store]
        return shlex.join(["agentguard", "runs", verb, *words])

    def tell_of_replay(self, what: str, error: Exception) -> None:
        text = (
            f"Run {self.run_id!r} replayed {what}, because it had acted on it. To try again, enter with retry=True, or "
            f"run `{self.command('retry')}`."
        )
        vars(error)["__notes__"] = [*getattr(error, "__notes__", ()), text]  # As add_note(), also if it is frozen.
        if self.is_news("replayed failure"):
            log.warning("%s", text)
