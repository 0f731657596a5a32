"""The worker's side: one message, from its arrival to its result."""

import asyncio
import inspect
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from celery import states
from celery.app.task import Context
from celery.exceptions import Ignore, Reject, Retry, SoftTimeLimitExceeded, TimeLimitExceeded

import agentguard as ag
from agentguard.budgets import NOTHING, on_heartbeat, read_caps, spend_report
from agentguard.stores import Store, open_store
from agentguard.telemetry import continue_trace
from agentguard_celery import deadlines, messages
from agentguard_celery.messages import header
from agentguard_celery.stops import Stops
from agentguard_celery.worker_loop import Job, current_task

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 30.0
"""The seconds after which a parked task looks at its run again."""
STOP_POLL = 0.2
DUPLICATE_WAIT = 0.5

current_delivery: ContextVar["Delivery | None"] = ContextVar("agentguard_celery.delivery", default=None)


@dataclass(frozen=True)
class Settings:
    """What a ``Guard`` gives to each of its tasks."""

    store: str | Store | None
    lease: float
    skew: float
    clock: deadlines.BrokerClock


class Delivery:
    """An ordinary call of a task, such as one by ``delay()``."""

    lock_wait = math.inf
    """An earlier delivery may still be at work, or its worker died and its lease has yet to run out."""
    run: ag.runs.Run

    def __init__(self, task: Any, run_id: str, sent_as: Any) -> None:
        """``sent_as`` is the request that carries the caller's deadline and trace."""
        self.task, self.request = task, task.request
        self.run_id = run_id
        self.settings: Settings = task.guard_settings
        self.started = self._ended = False
        self.retries: list[Callable[[], object]] = []
        """Each sends this message again, once the try has ended."""
        self._pause: float = header(sent_as, messages.PARKED) or 0.0
        left = deadlines.time_left(sent_as, self.settings.clock, self.settings.skew)
        self.budget = ag.budget(left, name=task.name)
        self._caps: dict[str, Any] = read_caps(header(sent_as, messages.CAPS))
        self.spending = ag.budget()
        self._trace = header(sent_as, messages.TRACE) or {}

    def serve(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """``call`` leads through Celery's own wrappers, such as that of ``autoretry_for``, to ``run_body``."""
        with self._as_current(), continue_trace(self._trace), self.budget:
            return call(*args, **kwargs)

    def holds_back(self, options: dict[str, Any]) -> bool:
        """Whether a message with these options is a retry that must wait for the end of this try."""
        is_own = options.get("task_id") == self.request.id
        return is_own and not self._ended and (options.get("retries") or 0) > self.request.retries

    def end(self) -> list[Callable[[], object]]:
        self._ended = True
        return self.retries

    @contextmanager
    def _as_current(self) -> Iterator[None]:
        delivery, task = current_delivery.set(self), current_task.set(self.task)
        try:
            yield
        finally:
            current_task.reset(task)
            current_delivery.reset(delivery)

    def run_body(self, body: Callable[[], Any]) -> Any:
        self.started, self.request = True, self.task.request
        while True:
            if not self._is_still_parked():
                result = self._run_once(body)
                if not self.run.parked:
                    return result
            self._come_back_later()

    def _run_once(self, body: Callable[[], Any]) -> Any:
        arguments = list(self.request.args or ()), self.request.kwargs or {}
        self.run = ag.resumable(
            self.run_id,
            store=self.settings.store,
            lease=self.settings.lease,
            wait=self.lock_wait,
            retry=ag.runs.EngineRetry(self.request.retries, refresh=True, arguments=arguments),
        )
        # Entered inside the run, which then remembers what earlier deliveries spent.
        self.spending = ag.budget(**self._caps)
        if inspect.iscoroutinefunction(self.task.guarded_function):
            return self._wait(Job(lambda: self._run_async(body)))
        with self._time_limit(), self.run, self.spending:
            return body()

    async def _run_async(self, body: Callable[[], Any]) -> Any:
        with self._time_limit():
            async with self.run, self.spending:
                return await body()

    def _wait(self, job: Job[Any]) -> Any:
        return job.run()

    @contextmanager
    def _time_limit(self) -> Iterator[None]:
        # Needed with no limit too: the delivery's budget was entered in another thread, and cancels nothing here.
        limit = ag.budget(deadlines.ahead_of_time_limit(self.task))
        try:
            with limit:
                yield
        except ag.BudgetExceeded as error:
            if limit.expired and not self.budget.expired:
                raise TimeLimitExceeded(self.request.time_limit or self.task.time_limit) from error
            raise

    def _is_still_parked(self) -> bool:
        """Entering the run only to park again would lengthen its journal each time."""
        return bool(self._pause) and ag.runs.inspect_run(self.run_id, store=self.settings.store).state == "waiting"

    def _come_back_later(self) -> None:
        """As ``retry()`` does, but it counts as none."""
        self._pause = min(LONGEST_PAUSE, max(FIRST_PAUSE, 1.5 * self._pause))
        if self.request.is_eager or self.request.called_directly:  # There is no message to send again.
            time.sleep(min(FIRST_PAUSE, self.budget.remaining))
            ag.check()
            return
        message = self.task.signature_from_request(self.request, countdown=self._pause)
        message.options["headers"][messages.PARKED] = self._pause
        self.retries.append(message.apply_async)
        raise Retry("its run is parked", when=self._pause, sig=message)


class _Duplicate(Ignore):  # type: ignore[misc]
    """Another worker has this call, and will answer it."""


class _Stopped(Ignore):  # type: ignore[misc]
    """The caller no longer waits for this call."""


class RemoteDelivery(Delivery):
    """A call by ``guard.remote``: its caller hears its heartbeats, can stop it, and gets exact values."""

    result: Any = None

    def __init__(self, task: Any, run_id: str) -> None:
        super().__init__(task, run_id, task.request)
        if not self.request.retries:  # A retry may follow a worker that died, and still holds the run.
            self.lock_wait = DUPLICATE_WAIT
        self._stops = Stops(open_store(self.settings.store))
        self._looked_at = -math.inf
        self._stopped = False
        self._latest: list[Any] = [None, None, NOTHING]
        self._beats = self._beats_sent = 0

    def serve(self, call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        request, types = self.request, self.task.guarded_types()
        try:
            if not request.is_eager:
                args, kwargs = request.args, request.kwargs = messages.unpack(args[0], types)
                if self._is_stopped():
                    raise _Stopped
            on_heartbeat(self.budget, self._note_beat)
            request.agentguard_result = super().serve(call, args, kwargs)
            return {"result": messages.pack(self.result, types), "final": self.run.finished, **self._news()}
        except _Duplicate:
            self._publish(request.id, None, messages.DUPLICATE)
            raise
        except (_Stopped, Retry):
            if self._stopped:  # The request to stop has been used up, so a retry would not see it.
                self.retries.clear()
            raise
        except Exception as error:
            if isinstance(error, Reject) and error.requeue:
                raise
            reply = {**messages.describe(error), "expired": self.budget.expired, **self._news()}
            if request.is_eager:
                return reply
            if isinstance(error, Ignore | Reject):  # Celery records neither, and the caller would wait for ever.
                self._publish(request.id, reply, states.SUCCESS)
            else:
                self._publish(messages.failure_id(request.id), reply, states.SUCCESS)
            raise

    def _wait(self, job: Job[Any]) -> Any:
        try:
            self.result = job.run(None if self.request.is_eager else lambda: self._keep_in_touch(job))
        except asyncio.CancelledError:
            if self._stopped:
                raise _Stopped from None
            raise
        except ag.RunLocked as error:
            if error.run_id == self.run_id:
                raise _Duplicate from None
            raise
        return self.result

    def _keep_in_touch(self, job: Job[Any]) -> None:
        if self._stopped:
            return
        if self._is_stopped():
            job.cancel()
        elif self._beats != self._beats_sent:
            self._beats_sent = self._beats
            with _unless_it_fails("a heartbeat could not be sent to the caller"):
                self._publish(self.request.id, self._news(), messages.BEATING)

    def _is_stopped(self) -> bool:
        if time.monotonic() - self._looked_at >= STOP_POLL:
            self._looked_at = time.monotonic()
            with _unless_it_fails("the store could not say whether the caller still waits"):
                self._stopped = self._stops.take(header(self.request, messages.STOP_KEY))
        return self._stopped

    def _note_beat(self, done: float | None, total: float | None, partial: object) -> None:
        """Called from any thread."""
        for place, (value, absent) in enumerate([(done, None), (total, None), (partial, NOTHING)]):
            if value is not absent:
                self._latest[place] = value
        self._beats += 1

    def _news(self) -> dict[str, Any]:
        done, total, partial = self._latest
        news = {"beats": self._beats, "done": done, "total": total, "spent": spend_report(self.spending)}
        if partial is not NOTHING:
            with suppress(ag.CheckpointError):
                news["partial"] = messages.pack(partial, self.task.guarded_types())
        return news

    def _publish(self, result_id: str, value: object, state: str) -> None:
        request = Context(id=result_id, reply_to=self.request.reply_to)
        self.task.backend.store_result(result_id, value, state, request=request)


@contextmanager
def _unless_it_fails(problem: str) -> Iterator[None]:
    """The work itself may well succeed, so it goes on."""
    try:
        yield
    except SoftTimeLimitExceeded:
        raise
    except Exception as error:
        logging.getLogger("agentguard").warning("%s: %s", problem, type(error).__name__)
