"""Runs one attempt of a step in a process that can really be killed. The worker's side is child.py."""

import asyncio
import os
import pickle
import signal
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn

import anyio.lowlevel

from agentguard._base.errors import AgentGuardError, WorkerDied
from agentguard._budgets import timings
from agentguard._budgets.api import beat
from agentguard._budgets.context import NOTHING, CallContext, Cleanup
from agentguard._budgets.scope import Scope, current_scope, internal_scope
from agentguard._isolation.process import priority
from agentguard._isolation.process.child import see_through
from agentguard._isolation.process.environment import environment, without_deadline
from agentguard._isolation.process.pipes import Reader, Writer
from agentguard._isolation.process.stalls import watch_for_stall
from agentguard._isolation.worker import definitions, pickling
from agentguard._isolation.worker.channel import BEAT_SECONDS, Surroundings, pack, take_messages
from agentguard._isolation.worker.definitions import Definition, Outbound
from agentguard._isolation.worker.pool import LOADING_SECONDS, Worker, pool
from agentguard._runtime.loop import Loop, Timer, running_loop
from agentguard._spend.charges import WorkerTab
from agentguard._telemetry.events import emit
from agentguard._telemetry.spans import trace_headers

QUICK_CALL = 0.00015
"""For this many seconds, a call looks for its reply at each turn of the loop."""
LONGEST_POLL_PAUSE = 128
"""After that has failed, up to this many calls to the worker do not try."""


class RemoteTraceback(Exception):
    """The cause of an error from a worker: its traceback there."""


async def run_in_process(
    function: Callable[..., object],
    args: tuple[object, ...],
    kwargs: Mapping[str, object],
    *,
    stall: float | None = None,
) -> Any:
    """Call a plain or async function in a worker, under the current budget. Cancellation ends the worker's tree."""
    if pickling.loading:
        raise RuntimeError(
            "a worker imported the module of an isolated step, and that import calls an isolated step: "
            'put the call under `if __name__ == "__main__":`'
        )
    loop = running_loop()
    attempt = current_scope()
    if attempt is not None and attempt.loop is loop and attempt.on_move is None:
        return await _Call(loop, attempt, attempt, function, args, kwargs).run(stall)
    # A scope of its own holds the call to a deadline that was set on no loop, or on another.
    with internal_scope(reschedulable=stall is not None) as scope:
        return await _Call(loop, attempt or scope, scope, function, args, kwargs).run(stall)


class _Call:
    _worker: Worker
    _tab: WorkerTab | None = None

    def __init__(
        self,
        loop: Loop,
        attempt: Scope,
        scope: Scope,
        function: Callable[..., object],
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
    ) -> None:
        self._loop, self._attempt, self._scope, self._function = loop, attempt, scope, function
        self._call = scope.call or CallContext()
        self._key = getattr(function, "__code__", None) or type(function)
        self._call.note_performed(False)
        self._pickler = Outbound()
        try:
            self._pickled = self._pickler.dumps((function, args, dict(kwargs)))
        except Exception as error:
            pickling.dumps(function, f"{self._title()}, or a variable that it uses,", Outbound)
            raise pickling.unsendable(f"an argument of {self._title()}", error) from error
        self._number = 0
        self._changed = loop.flag()
        self._notices: Writer | None = None
        self._is_running = self._has_beaten = False
        self._beat_timer: Timer | None = None
        self._reply: tuple[Any, ...] = ()

    def _title(self) -> str:
        return f"step {self._attempt.path or getattr(self._function, '__name__', '')!r}"

    async def run(self, stall: float | None) -> object:
        await anyio.lowlevel.checkpoint_if_cancelled()
        with self._loop.real_work():
            await self._exchange(stall)
        if self._reply[0] == "expired":
            await self._expire()
        return self._result()

    async def _exchange(self, stall: float | None) -> None:
        loop = self._loop
        if self._attempt.idle is not None:
            self._attempt.last_beat = loop.now() + LOADING_SECONDS  # Waiting for a worker is not the step's silence.
        worker = self._worker = await pool.acquire(loop, self._key, niced=priority.is_low(self._scope))
        reader = Reader(loop, worker.replies, self._receive, later=True)
        writer = Writer(loop, worker.calls)
        stalling = None
        can_wait = True
        try:
            if stall is not None:
                stalled = self._attempt if self._attempt.reschedulable else self._scope
                stalling = watch_for_stall(worker.child.tree, stalled, stall)
            if worker.loading or self._key not in worker.loaded:
                reader.watch()
                await self._load(writer)
            # Starting is charged to the budget, and no body starts once time is up.
            if self._scope.remaining == 0:
                self._reply = ("expired",)
            if not self._reply:
                self._start(writer)
                await self._await_reply(reader)
        except GeneratorExit:
            can_wait = False
            raise
        finally:
            self._scope.on_move, self._is_running = None, False
            if stalling is not None:
                stalling.set()
            writer.stop()
            # A worker that has not begun the call is kept: otherwise a short timeout would never find a warm one.
            answered = self._reply[0] not in ("died", "failed") if self._reply else not self._number
            reusable = answered and not writer.unsent and not (self._notices and self._notices.unsent)
            try:
                if not reusable and can_wait:
                    await see_through(loop, self._end_worker, worker.child.release)
                elif not reusable:
                    worker.child.close()
            finally:
                self._hang_up(reader, reusable)

    async def _await_reply(self, reader: Reader) -> None:
        worker = self._worker
        # Watching a pipe and being woken by it takes longer than a quick call does.
        if self._number >= worker.polled_from:
            while not self._reply and time.monotonic() - worker.since < QUICK_CALL:
                await self._loop.checkpoint()
                reader.read()
            # In vain: its calls are slow, or the machine is busy and we have kept it from its core.
            worker.poll_pause = 0 if self._reply else min(2 * worker.poll_pause + 2, LONGEST_POLL_PAUSE)
            worker.polled_from = self._number + worker.poll_pause
        if not self._reply:
            reader.watch()
            await self._changed.wait()

    def _end_worker(self) -> None:
        self._worker.child.end()
        for mailbox in self._worker.mailboxes:
            mailbox.fetch()
        self._worker.child.withdraw_folder()

    def _hang_up(self, reader: Reader, reusable: bool) -> None:
        worker = self._worker
        try:
            if not reusable:
                reader.drain()
            if self._has_beaten or not reusable:
                self._take_beat(announced=False)
        finally:
            reader.stop()
            if self._tab is not None:
                self._tab.close()
            if self._notices is not None:
                self._notices.stop()
            pool.release(self._loop, worker, reusable=reusable)

    # To the worker

    async def _load(self, writer: Writer) -> None:
        worker = self._worker
        if self._key not in worker.loaded:
            if len(worker.loaded) >= definitions.MAX_KEPT:
                worker.loaded.clear()
            pickler = Outbound()
            pickled = pickler.dumps(self._function)
            writer.send(pack(*self._news(pickler.needs), pickled, None))
            worker.loaded.add(self._key)
            worker.loading.append(self._key)
        self._handle_messages()
        if worker.loading and not self._reply:
            await self._changed.wait()
        self._changed = self._loop.flag()

    def _start(self, writer: Writer) -> None:
        worker, scope = self._worker, self._scope
        news = self._news(self._pickler.needs)
        self._number = worker.calls_made = worker.calls_made + 1
        worker.since = time.monotonic()
        on_trio = not isinstance(self._loop.native, asyncio.AbstractEventLoop)
        terms = self._number, self._deadline(), scope.reschedulable, scope.path, trace_headers(), on_trio
        self._call.note_performed(True)
        if self._attempt.idle is not None:
            self._attempt.last_beat = self._loop.now()
        writer.send(pack(*news, self._pickled, terms))
        self._is_running = True
        if scope.reschedulable:
            scope.on_move = lambda: self._loop.call_soon(self._tell_deadline)

    def _news(self, needs: list[Definition]) -> tuple[object, ...]:
        """What the worker does not know yet."""
        worker = self._worker
        cwd, variables, changed = os.getcwd(), environment(), None
        if (cwd, variables, sys.path, sys.argv) != worker.surroundings:
            worker.surroundings = Surroundings(cwd, variables, sys.path.copy(), sys.argv.copy())
            changed = worker.surroundings._replace(variables=without_deadline(variables | worker.child.marks))
        if not needs:
            return changed, (), False
        if forget := len(worker.versions) >= definitions.MAX_KEPT:
            worker.versions.clear()
        new = [each for each in needs if worker.versions.get(each.token) != each.version]
        worker.versions.update((each.token, each.version) for each in new)
        return changed, [(each.token, each.pickled) for each in new], forget

    def _deadline(self) -> float:
        """On the monotonic clock, which all processes share."""
        return self._scope.remaining + time.monotonic()

    def _tell_deadline(self) -> None:
        if self._is_running:
            self._notify("deadline", self._number, self._deadline())

    def _notify(self, *message: object) -> None:
        self._notices = self._notices or Writer(self._loop, self._worker.notices)
        self._notices.send(pack(*message))

    # From the worker

    def _receive(self, data: bytes) -> None:
        self._worker.unread += data
        self._handle_messages()
        if not data:
            self._end_with("died")

    def _handle_messages(self) -> None:
        try:
            for kind, number, *content in take_messages(self._worker.unread):
                self._handle(kind, number, content)
        except Exception as error:
            self._end_with("failed", self._blame("a clean-up callback or event", error))

    def _handle(self, kind: str, number: int, content: list[Any]) -> None:
        if kind == "ready":
            self._worker.loading.popleft()
            if not self._worker.loading:
                self._changed.set()
        elif kind == "ask":
            self._answer(number, *content)
        elif number != self._number:
            pass  # From a thread that an earlier call left behind.
        elif kind == "beat":
            self._has_beaten = True
            self._take_beat()
            # Beats that follow closely are not announced.
            self._beat_timer = self._loop.call_at(self._loop.now() + BEAT_SECONDS + 0.002, self._take_beat)
        elif kind == "cleanup":
            self._call.add_cleanup(Cleanup(*pickle.loads(content[0])))
        elif kind == "degrade":
            self._call.degrade()
        elif kind == "event":
            emit(pickle.loads(content[0]), self._scope.call)
        else:
            self._end_with(kind, *content)

    def _end_with(self, *reply: object) -> None:
        self._reply = self._reply or reply
        self._changed.set()

    def _answer(self, number: int, question: str, *args: Any) -> None:
        answer: object = None
        failure = None
        try:
            if question == "module":
                module = sys.modules.get(args[0])
                answer = module and (getattr(module, "__file__", None), list(getattr(module, "__path__", ())))
            elif number != self._number or self._scope.expired:
                raise RuntimeError("the isolated call has ended")
            elif question == "spend":
                self._tab = self._tab or WorkerTab(self._scope)
                answer = self._tab.answer(*args)
            elif question == "last_partial":
                answer = self._call.last_partial
            else:
                answer = getattr(self._call, question)(*args)
            pickler = Outbound()
            pickled = pickler.dumps((answer, None))
        except Exception as error:
            failure = error
        if failure is not None:
            pickler = Outbound()
            pickled = pickler.dumps((None, failure))
        self._worker.versions.update((each.token, each.version) for each in pickler.needs)
        self._notify("answer", [(each.token, each.pickled) for each in pickler.needs], pickled)

    def _take_beat(self, *, announced: bool = True) -> None:
        if self._beat_timer is not None:
            self._beat_timer.cancel()
            self._beat_timer = None
        progress, partial, offered = (mailbox.take() for mailbox in self._worker.mailboxes)
        try:
            done, total = (None, None) if progress is None else pickle.loads(progress)
            value = NOTHING if partial is None else pickle.loads(partial)
            if announced or progress or partial:
                beat(self._attempt, done, total, value)
            if offered is not None:
                self._call.offer(value if offered == partial else pickle.loads(offered))
        except Exception as error:
            self._end_with("failed", self._blame("a partial result", error))

    def _blame(self, what: str, error: Exception) -> Exception:
        # The run's journal may refuse a partial result, and says why itself.
        return error if isinstance(error, AgentGuardError) else pickling.unsendable(f"{what} of {self._title()}", error)

    # The outcome

    async def _expire(self) -> NoReturn:
        """The worker's copy of the deadline has passed, so the real one ends the call."""
        scope = self._scope
        if scope.reschedulable and scope.remaining > 0.05 and not self._loop.virtual:
            self._attempt.expire()  # It was extended too late for the worker.
        await self._loop.sleep(scope.remaining)
        while scope.remaining:  # uvloop's timers can fire up to a millisecond early.
            await self._loop.sleep(max(scope.remaining, 0.001))
        raise (scope.expired_scope() or scope.limiting_scope()).error()

    def _result(self) -> object:
        kind, *content = self._reply
        if kind == "failed":
            raise content[0]
        if kind == "died":
            raise WorkerDied(f"the process of {self._title()} {_fate(self._worker.child.process.returncode)}")
        pickled, trace, tally = content
        if tally:
            self._attempt.tally = self._attempt.tally or {}
            timings.merge(self._attempt.tally, tally)
        try:
            value = pickle.loads(pickled)
        except Exception as error:
            error.__cause__ = RemoteTraceback(trace) if trace else error.__cause__
            raise pickling.unsendable(f"the {kind} of {self._title()}", error) from error
        if kind == "result":
            return value
        raised, cause = value
        # At the end of the chain, since retries are decided by an error's own cause.
        (cause or raised).__cause__ = RemoteTraceback(trace)
        if cause is not None:
            raised.__cause__ = cause
        raise raised


def _fate(code: int | None) -> str:
    if code is None or code >= 0:
        return f"exited with code {code} before it answered"
    name = f"signal {-code}"
    with suppress(ValueError):
        name = signal.Signals(-code).name
    return f"was killed by {name}" + (", perhaps for lack of memory" if name == "SIGKILL" else "")
