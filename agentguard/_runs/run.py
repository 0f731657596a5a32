"""``resumable()``: the block whose steps are remembered under an id."""

import logging
import threading
import time
from math import inf
from types import TracebackType
from typing import Self

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._base.errors import BudgetExceeded
from agentguard._budgets.context import CallContext
from agentguard._budgets.scope import Scope, current_scope
from agentguard._codec.encoding import encode
from agentguard._runs import records, retention
from agentguard._runs.calls import Branch
from agentguard._runs.journal import Journal, outlast
from agentguard._runs.store_calls import Errand
from agentguard._stores.protocol import Store
from agentguard._stores.urls import open_store
from agentguard._telemetry import conventions as names
from agentguard._telemetry import spans

MAX_ID_LENGTH = 512
SWEEP_GRACE = 0.2


def resumable(
    run_id: str,
    *,
    store: str | Store | None = None,
    version: str | int | None = None,
    fresh: bool = False,
    lease: Seconds = 15,
) -> "Run":
    """Remember the steps inside an ``async with`` block, so that entering ``run_id`` again goes on where it stopped.

    ``store`` is a URL. A run saved under another ``version`` is refused; ``fresh`` starts over. ``lease`` is how
    long another machine must wait for the run after this one goes silent.
    """
    if len(checks.text("run_id", run_id)) > MAX_ID_LENGTH or not run_id.isprintable():
        raise ValueError(f"run_id must be at most {MAX_ID_LENGTH} printable characters")
    if isinstance(version, bool) or not isinstance(version, str | int | None):
        raise TypeError(f"version must be a string or a whole number, not {type(version).__name__}")
    seconds = checks.seconds("lease", lease)
    if not 0.5 <= seconds < inf:
        raise ValueError(f"lease must be finite and at least 0.5 s, not {lease!r}")
    return Run(run_id, open_store(store), version, checks.flag("fresh", fresh), seconds)


class Run:
    """``resumed`` says whether the id had been entered before; ``finished``, after the block, that nothing is left."""

    def __init__(self, run_id: str, store: Store, version: str | int | None, fresh: bool, lease: float) -> None:
        self.id = run_id
        self.store = store
        self.resumed = False
        self.finished = False
        self._options = version, fresh, lease
        self._scope: Scope | None = None
        self._frame = _Top()
        self._journal: Journal | None = None
        self._span: spans.Span | None = None
        self._sweep: threading.Thread | None = None
        self._opening = threading.Lock()

    def __enter__(self) -> None:
        raise TypeError("a run is entered with `async with resumable(...)`")

    def __exit__(self, *exc_info: object) -> None: ...

    async def __aenter__(self) -> Self:
        if self._scope is not None:
            raise RuntimeError("a run can be entered only once: call resumable() again")
        self._scope = scope = Scope()
        self._opening.acquire()
        try:
            await Errand(self.store, self._open).wait()
            journal = self._journal
            assert journal is not None
            outer = current_scope()
            frame = scope.call = self._frame
            frame.parent = outer.call if outer else None
            frame.store, frame.run_id, frame.branch = self.store, self.id, Branch(journal)
            scope.internal = True
            scope.__enter__()
        except BaseException:
            await self._leave("cancelled", False)
            raise
        self.resumed = journal.state.sessions > 0
        if spans.recording():
            self._start_span(journal)
        journal.note((records.SESSION, time.time(), spans.trace_headers()))
        return self

    def _open(self) -> None:
        try:
            self._journal = Journal(self.store, self.id, *self._options)
            self._sweep = retention.sweep_if_due(self.store)
        finally:
            self._opening.release()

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
    ) -> None:
        assert self._scope is not None
        try:
            # The scope has no limit of its own, so it never swallows anything.
            self._scope.__exit__(exc_type, exc, traceback)
        except BaseException as error:
            await self._end(error)
            raise
        await self._end(exc)

    async def _end(self, error: BaseException | None) -> None:
        journal, frame = self._journal, self._frame
        assert journal is not None
        finished = not (error or frame.provisional or frame.branch.loose or journal.running or journal.state.unsettled)
        if error is None:
            outcome = "degraded" if frame.provisional else "ok"
        else:
            outcome = "error" if isinstance(error, Exception) else "cancelled"
            outcome = "timeout" if isinstance(error, BudgetExceeded) else outcome
        if frame.provisional and frame.parent is not None:
            frame.parent.degrade()
        try:
            await self._leave(outcome, finished)
            if error is None:
                journal.log.raise_if_broken()
            self.finished = finished
        finally:
            if self._span is not None:
                error_type = type(error).__name__ if isinstance(error, Exception) else None
                self._span.end(outcome, error_type, {names.FINISHED: self.finished})

    async def _leave(self, outcome: str, finished: bool) -> None:
        def close() -> None:
            with self._opening:  # We may have been cancelled while the run was still being taken.
                journal = self._journal
            if journal is not None:
                journal.end(outcome, finished)
                journal.release(finished)
            if self._sweep is not None:
                self._sweep.join(SWEEP_GRACE)

        if self._journal is not None:
            # Queued now, so that the last records of runs that end together share a commit.
            self._journal.end(outcome, finished)
        errand = Errand(self.store, close)
        await outlast(errand.loop, errand.done)
        if errand.error is not None:
            # Every result is durable already, and the lease runs out by itself.
            logging.getLogger("agentguard").warning("run %r could not be released: %s", self.id, errand.error)


class _Top(CallContext):
    is_step = False

    def note_effect(self, journal: object = None) -> None:
        if journal is not self.branch.journal:
            self.branch.journal.acted_on()  # The effect belongs to a run inside this one.
        super().note_effect(journal)


def _current_journal() -> Journal | None:
    scope = current_scope()
    branch = scope and scope.call and scope.call.branch
    return branch.journal if branch else None


def in_run() -> bool:
    """Whether the caller is inside ``resumable()``."""
    return _current_journal() is not None


def acted_on() -> None:
    """Say that the provisional results so far have had consequences (a model saw them, say), so that they replay."""
    if journal := _current_journal():
        journal.acted_on()


def note(name: str, value: object) -> None:
    """Keep a plain value with the current run, if there is one, for ``inspect_run``. The latest of a name counts."""
    if journal := _current_journal():
        journal.note((records.NOTE, checks.text("name", name), encode(value)))
