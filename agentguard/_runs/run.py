"""``resumable()``: the block whose steps are remembered under an id."""

import threading
import time
from math import inf
from types import TracebackType
from typing import Any, NamedTuple, Self

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._base.errors import BudgetExceeded, CheckpointError, RunLocked, leaves
from agentguard._base.logs import describe, log
from agentguard._budgets.blocking_loop import drive
from agentguard._budgets.scope import Scope, current_scope
from agentguard._codec.decoding import decode
from agentguard._codec.encoding import encode
from agentguard._runs import inbox, leases, records, retention
from agentguard._runs.context import TopOfRun
from agentguard._runs.control import Parked, RunControl, RunParked, run_cancelled
from agentguard._runs.journal import EngineRetry, Journal, outlast
from agentguard._runs.spending import RunSpendBook
from agentguard._runs.states import AFTER_SESSION
from agentguard._runs.store_calls import StoreCall
from agentguard._runtime.loop import running_loop
from agentguard._stores.protocol import Label, Store
from agentguard._stores.urls import open_store
from agentguard._telemetry import conventions as names
from agentguard._telemetry import metrics, spans

_MAX_ID_LENGTH = 512
_SWEEP_GRACE = 0.2
_HUNG_AFTER = 0.35
"""Once the deadline has passed, a store that has been silent for this long is not waited for."""
_LONGEST_REASON = 500


def checked_id(run_id: str) -> str:
    if len(checks.text("run_id", run_id)) > _MAX_ID_LENGTH or not run_id.isprintable():
        raise ValueError(f"run_id must be at most {_MAX_ID_LENGTH} printable characters")
    return run_id


class _Options(NamedTuple):
    version: str | int | None
    fresh: bool
    lease: float
    wait: float
    inputs: bytes | None
    retry: bool | EngineRetry


def resumable(
    run_id: str,
    *,
    store: str | Store | None = None,
    version: str | int | None = None,
    fresh: bool = False,
    retry: bool | EngineRetry = False,
    inputs: object = None,
    lease: Seconds = 15,
    wait: Seconds = leases.LEAVING_TAKES,
) -> "Run":
    """Remember the steps inside a block, so that entering the same id again goes on where it stopped.

    Args:
        run_id: Up to 512 printable characters. A finished run replays too.
        store: A store or its URL. The default is ``AGENTGUARD_STORE``, or else a SQLite file under ``.agentguard``.
        version: A run that was saved under another version is refused.
        fresh: Start over, also after the run was cancelled or deleted. Its effects will be made again.
        retry: Try again what failed, although the run has acted on the failure, and let other effects take the place
            of those that followed it. Saved effects still replay. A task engine passes a ``runs.EngineRetry``.
        inputs: What to save with the run for whoever resumes it. The first that are given stay.
        lease: How long another machine must wait for the run after this one goes silent.
        wait: How long to wait for another owner to leave.

    Raises:
        RunLocked: On entry, if another owner still holds the run after ``wait``.
        RunCancelled: On entry or from the block, if the run is cancelled.
        CheckpointError: On entry, if the version differs, or the run made effects and was deleted.
    """
    checked_id(run_id)
    if isinstance(version, bool) or not isinstance(version, str | int | None):
        raise TypeError(f"version must be a string or a whole number, not {type(version).__name__}")
    seconds = checks.seconds("lease", lease)
    if not 0.5 <= seconds < inf:
        raise ValueError(f"lease must be finite and at least 0.5 s, not {lease!r}")
    try:
        saved = None if inputs is None else encode(inputs)
    except CheckpointError as error:
        raise CheckpointError(f"the inputs of run {run_id!r} cannot be saved: {error}") from error
    if not isinstance(retry, EngineRetry):
        checks.flag("retry", retry)
    options = _Options(version, checks.flag("fresh", fresh), seconds, checks.seconds("wait", wait), saved, retry)
    return Run(run_id, open_store(store), options)


class Run:
    """What ``resumable()`` returns. Enter it once, with ``async with``, or ``with`` in blocking code.

    Args:
        run_id: The run's id.
        store: Its store.
        options: The checked options of ``resumable()``, which is the way to make one.

    Attributes:
        id: The run's id.
        store: Its store.
        resumed: Whether the id had been entered before.
        finished: After the block, whether nothing is left to do.
        parked: After the block, whether a wait with ``park=True`` left it.
    """

    def __init__(self, run_id: str, store: Store, options: _Options) -> None:
        self.id = run_id
        self.store = store
        self.resumed = False
        self.finished = False
        self.parked = False
        self._options = options
        self._scope: _RunScope | None = None
        self._top: TopOfRun
        self._journal: Journal | None = None
        self._control: RunControl | None = None
        self._span: spans.Span | None = None
        self._sweep: threading.Thread | None = None
        self._opening = threading.Lock()

    @property
    def inputs(self) -> Any:
        """The inputs that the run was started with, or None."""
        saved = self._options.inputs if self._control is None else self._control.steering.inputs
        return None if saved is None else decode(saved)

    def __enter__(self) -> Self:
        return drive(self.__aenter__())

    def __exit__(
        self, exc_type: type[BaseException] | None, exc: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        return drive(self.__aexit__(exc_type, exc, traceback))

    async def __aenter__(self) -> Self:
        if self._scope is not None:
            raise RuntimeError("a run can be entered only once: call resumable() again")
        self._scope = scope = _RunScope()
        try:
            journal = await self._take()
            outer = current_scope()
            scope.call = self._top = TopOfRun(journal, outer.call if outer else None)
            scope.__enter__()
            scope.spend_book = RunSpendBook(
                journal.state.spending, scope.path, journal.note, journal.commit, _branch_id
            )
        except BaseException:
            await self._leave("cancelled", False)
            raise
        self.resumed = journal.state.sessions > 0
        if spans.recording():
            self._start_span(journal)
        journal.record((records.SESSION, time.time(), spans.trace_headers()))
        self._control = control = RunControl(journal, scope)
        control.start(self._options.inputs)
        if self._options.retry is True:
            control.record("retry")
        metrics.run_entered()
        return self

    async def _take(self) -> Journal:
        loop = running_loop()
        give_up, pause = loop.now() + self._options.wait, 0.005
        while True:
            self._opening.acquire()
            try:
                await StoreCall(self.store, "open", self._open).wait()
            except RunLocked as locked:
                if loop.now() >= give_up:
                    message = f"{locked}. Stop that owner, or wait for it with resumable(..., wait=seconds)"
                    raise RunLocked(message, run_id=self.id, owner=locked.owner) from None
            else:
                assert self._journal is not None
                return self._journal
            await loop.sleep(min(pause, max(0.0, give_up - loop.now())))
            pause = min(2 * pause, 0.25)

    def _open(self) -> None:
        store, (version, fresh, lease, *_) = self.store, self._options
        try:
            starts_over = fresh and store.entry(self.id) is not None
            self._journal = journal = Journal(store, self.id, version, fresh, lease, self._options.retry)
            if fresh:
                # A signal that came before the run ever did is meant for it. Any other was for the run that was.
                inbox.discard(store, self.id, signals=starts_over, deletion=True)
            else:
                self._check_admission(journal)
            self._sweep = retention.sweep_if_due(store)
        finally:
            self._opening.release()

    def _check_admission(self, journal: Journal) -> None:
        store, state = self.store, journal.state
        if not journal.log.lease.created and (why := inbox.cancellation(store, self.id)) is not None:
            if not state.finished:
                journal.log.label(Label("cancelled"))
                raise run_cancelled(self.id, why)
            inbox.discard(store, self.id, signals=False, deletion=False)  # It came as the run was finishing.
        if not state.sessions and (refusal := retention.refusal_if_deleted(store, self.id)):
            journal.end("error", False)
            journal.log.drain()
            store.delete(journal.log.lease)
            raise refusal

    def _start_span(self, journal: Journal) -> None:
        state = journal.state
        attributes = {names.RUN_ID: self.id, names.RESUMES: state.sessions}
        self._span = spans.Span(f"{'resume' if self.resumed else 'run'} {self.id}", attributes, continues=state.trace)
        for _, _, _, name, _, started, *_ in state.interrupted.values():
            # Its own span died with its process, and nobody knows when that was.
            attributes = {**spans.tool_attributes(name), names.INTERRUPTED: True}
            spans.add_past(
                names.TOOL_SPAN_PREFIX + name, 0, "cancelled", attributes, "Interrupted", time.time() - started
            )

    async def __aexit__(
        self, exc_type: type[BaseException] | None, exc: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        assert self._scope is not None and self._control is not None
        error = exc
        try:
            self._scope.__exit__(exc_type, exc, traceback)  # It has no limit of its own, so it swallows nothing.
        except BaseException as raised:
            error = raised
        if self._control.parked and error is not None:
            ours = Parked, RunParked
            self.parked = all(isinstance(leaf, ours) for leaf in leaves(error))
        elif self._control.cancellation is not None and isinstance(error, Exception):
            error = self._control.cancellation  # Whatever the work made of being cut off.
        # An abandoned generator is closed in another task, which is no failure of the run.
        await self._end(None if self.parked else exc if exc_type is GeneratorExit else error)
        if error is not None and error is not exc and not self.parked:
            raise error
        return self.parked

    async def _end(self, error: BaseException | None) -> None:
        journal, control, top = self._journal, self._control, self._top
        assert journal is not None and control is not None and self._scope is not None
        has_loose_ends, reason = top.leave(error), None
        if error is not None:
            outcome = "timeout" if isinstance(error, BudgetExceeded) else "error"
            if not isinstance(error, Exception) or self._scope.cut_by is not None:
                outcome = "cancelled"
            reason = _reason(error, self._scope)
        elif control.steering.waiting:
            outcome = "waiting"
        elif top.provisional:
            outcome, reason = "degraded", "a fallback, an optional budget or a scan left work undone"
        else:
            outcome = "ok"
            if has_loose_ends:
                reason = "a step failed or was cut off, and the run went on without its result"
        finished = outcome == "ok" and reason is None and not journal.state.unsettled
        state = "finished" if finished else "unsettled" if journal.state.unsettled else AFTER_SESSION[outcome]
        state = "cancelled" if control.cancellation and not finished else state
        control.stop(state, reason, error)
        metrics.run_left(self._scope.elapsed, state, resumed=self.resumed)
        if (top.provisional or outcome == "waiting") and top.parent is not None:
            top.parent.degrade()
        try:
            await self._leave(outcome, finished)
            if error is None:
                journal.log.raise_if_broken()
            self.finished = finished
        finally:
            if self._span is not None:
                error_type = type(error).__name__ if isinstance(error, Exception) else None
                spent = self._scope.meter.span_attributes() if self._scope.meter else {}
                self._span.end(outcome, error_type, {names.FINISHED: self.finished, **spent})

    async def _leave(self, outcome: str, finished: bool) -> None:
        def close() -> None:
            with self._opening:  # We may have been cancelled while the run was still being taken.
                journal = self._journal
            if journal is not None:
                journal.end(outcome, finished)
                if self._control is not None:
                    journal.log.drain()
                    self._control.delete_spent()
                # An entry that never began leaves the run as it found it.
                journal.release(finished if self._control else journal.state.finished)
            if self._sweep is not None:
                self._sweep.join(_SWEEP_GRACE)

        if self._journal is not None:
            finished = finished if self._control else self._journal.state.finished
            # Queued now, so that the last records of runs that end together share a commit.
            self._journal.end(outcome, finished)
        await self._wait_unless_hung(closing := StoreCall(self.store, "close", close))
        # Either way every result is durable already, and the lease runs out by itself.
        if not closing.has_ended:
            closing.leave_behind()
            log.warning(
                "the store %s does not answer, so run %r is left without waiting for it", self.store.url, self.id
            )
        elif closing.error is not None:
            log.warning("run %r could not be released: %s", self.id, describe(closing.error))

    async def _wait_unless_hung(self, closing: StoreCall) -> None:
        assert self._scope is not None
        loop = closing.loop
        left = min(
            (scope.deadline - scope.now() for scope in (current_scope(), self._scope.last_inner) if scope), default=inf
        )
        deadline = loop.now() + left
        timer = None

        def look() -> None:
            nonlocal timer
            silence = max(closing.store_silent_for(), self._journal.log.stalled_for() if self._journal else 0.0)
            if silence >= _HUNG_AFTER and loop.now() >= deadline:
                closing.done.set()
            else:
                timer = loop.call_at(max(deadline, loop.now() + max(_HUNG_AFTER - silence, 0.01)), look)

        if left != inf:
            look()
        try:
            await outlast(loop, closing.done)
        finally:
            if timer is not None:
                timer.cancel()


def _branch_id() -> bytes:
    scope = current_scope()
    return b"" if scope is None or scope.call is None or scope.call.run is None else scope.call.run.branch_id()


def _reason(error: BaseException, scope: Scope) -> str:
    if scope.cut_by is not None and scope.cut_by is not scope:
        return "the budget around it ran out, or was cancelled"
    error = next(leaves(error), error)
    try:
        text = str(error)
    except Exception:
        text = ""
    return f"{type(error).__name__}{': ' if text else ''}{text}"[:_LONGEST_REASON]


class _RunScope(Scope):
    __slots__ = ("last_inner",)

    def __init__(self) -> None:
        super().__init__()
        self.internal = self.reschedulable = True
        self.last_inner: Scope | None = None
        """Its deadline is the one that the caller had in mind when the run is left."""

    def _adopt_child(self, child: Scope) -> None:
        super()._adopt_child(child)
        self.last_inner = child
