"""The publishing side and the worker's side of a guarded task."""

import asyncio
import inspect
import math
from collections.abc import Callable, Coroutine
from typing import Any

import celery
from celery import signals

import agentguard as ag
from agentguard.budgets import current_budget
from agentguard.runs import Run
from agentguard.stores import Store, open_store
from agentguard.stores.codec import KnownTypes
from agentguard.telemetry import continue_trace, flush_traces, trace_headers
from agentguard_celery import deadlines, replies
from agentguard_celery.remote import RUN_ID, remote_step

TRACE = "agentguard_trace"
LOCK_POLL = 0.5


class Guard:
    """Make the tasks of ``app`` that are declared with ``@guard.task`` continue their caller's budget and trace.

    ``store`` must be one that all workers share. ``lease`` is how long a dead worker's task stays locked. ``skew``
    is how far a worker's clock may be ahead of a caller's; it is not needed with a Redis broker.
    """

    def __init__(self, app: Any, *, store: str | Store | None = None, lease: float = 15, skew: float = 0) -> None:
        if not 0 <= skew < math.inf:
            raise ValueError(f"skew must be zero or more seconds, not {skew!r}")
        ag.resumable("check", store=store, lease=lease)  # Refuses bad options now, not in a worker.
        self.app = app
        self._store, self._lease, self._skew = store, lease, skew
        self._clock = deadlines.BrokerClock(app)
        self._types: dict[str, KnownTypes] = {}
        self._remotes: dict[str, Any] = {}
        guard = self

        class GuardedTask(app.Task):  # type: ignore[misc]
            def __call__(self, *args: Any, **kwargs: Any) -> Any:
                if self.request.called_directly:
                    return self.run(*args, **kwargs)
                return guard._work(self, args, kwargs)

        self._base = GuardedTask
        signals.before_task_publish.connect(self._stamp, weak=False)
        signals.worker_process_shutdown.connect(_flush, weak=False)

    def task(self, function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
        """Declare a task, like ``@app.task``. An async function or a step runs inside a resumable run."""
        if function is None:
            return lambda function: self.task(function, **options)
        if inspect.iscoroutinefunction(function):
            # Safe only where finished work is remembered.
            options = {"acks_late": True, "reject_on_worker_lost": True, **options}
        task = self.app.task(function, base=self._base, **options)
        self._types[task.name] = KnownTypes.of(inspect.unwrap(function))
        return task

    def remote(self, task: Any) -> "ag.Step[..., Coroutine[Any, Any, Any]]":
        """A step that runs ``task`` on a worker and returns its result: await it, or give it to ``scan``."""
        if getattr(task, "name", None) not in self._types or not inspect.iscoroutinefunction(task.run):
            raise TypeError("remote() needs a step or an async function that was declared with @guard.task")
        if task.name not in self._remotes:
            self._remotes[task.name] = remote_step(task, self._types[task.name], open_store(self._store))
        return self._remotes[task.name]  # type: ignore[no-any-return]

    def _stamp(self, sender: str, headers: dict[str, Any], **_: Any) -> None:
        seconds = ag.remaining()
        trace = trace_headers()
        if current_budget() is None and celery.current_task:
            # The next link of a chain is sent after its predecessor's budget has been left.
            request = celery.current_task.request
            left = deadlines.time_left(request, self._clock, 0)
            seconds, trace = math.inf if left is None else left, trace or getattr(request, TRACE, None) or {}
        headers.pop(deadlines.DEADLINE, None)
        headers.update(deadlines.stamp(seconds, self._clock), **{TRACE: trace})

    def _work(self, task: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        request = task.request
        scope = ag.budget(deadlines.time_left(request, self._clock, self._skew), name=task.name)
        with continue_trace(getattr(request, TRACE, None) or {}):
            if not inspect.iscoroutinefunction(task.run):
                with scope:
                    return task.run(*args, **kwargs)
            if (run_id := getattr(request, RUN_ID, None)) is not None:
                return asyncio.run(self._answer(task, scope, run_id, args[0]))
            return asyncio.run(self._resume(task, scope, args, kwargs))

    def _run(self, run_id: str) -> Run:
        return ag.resumable(run_id, store=self._store, lease=self._lease)

    async def _resume(self, task: Any, scope: ag.Budget, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with scope:
            while True:
                entered = False
                try:
                    async with self._run(f"celery-{task.request.id}"):
                        entered = True
                        return await task.run(*args, **kwargs)
                except ag.RunLocked:
                    if entered:
                        raise
                # An earlier delivery is still at work, or its worker died and its lease has yet to run out.
                await asyncio.sleep(LOCK_POLL)

    async def _answer(self, task: Any, scope: ag.Budget, run_id: str, arguments: str) -> dict[str, Any]:
        types = self._types[task.name]
        try:
            args, kwargs = replies.unpack(arguments, types)
            with scope:
                async with self._run(run_id) as run:
                    result = await task.run(*args, **kwargs)
            return {"result": replies.pack(result, types), "final": run.finished}
        except Exception as error:
            return {**replies.describe(error), "expired": scope.expired}


def _flush(**_: Any) -> None:
    flush_traces()
