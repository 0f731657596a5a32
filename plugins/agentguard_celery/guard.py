"""``Guard``: declares tasks, and puts the sender's deadline and trace on each message."""

import functools
import inspect
import logging
import math
from collections.abc import Callable, Coroutine
from typing import Any

import celery
from celery import signals

import agentguard as ag
from agentguard.budgets import current_budget, lend_spend
from agentguard.prediction import live
from agentguard.steps import options_of
from agentguard.stores import Store, open_store
from agentguard.stores.codec import KnownTypes
from agentguard.telemetry import flush_traces, trace_headers
from agentguard_celery import deadlines, messages
from agentguard_celery.delivery import Settings
from agentguard_celery.remote import remote_step
from agentguard_celery.task import WRAPPED_HOOKS, GuardedTask, as_plain_function
from agentguard_celery.worker_loop import why_no_loop

_REDELIVERY = ("acks_late", "reject_on_worker_lost")


class Guard:
    """Makes the tasks that are declared with ``@guard.task`` continue their caller's budget and trace, and resume.

    Args:
        app: The Celery app.
        store: A store that all workers and callers share, or its URL. ``None`` means the default store.
        lease: The seconds for which a dead worker's task stays locked.
        skew: The seconds by which a worker's clock may be ahead of a caller's. A Redis broker needs none.
    """

    def __init__(self, app: Any, *, store: str | Store | None = None, lease: float = 15, skew: float = 0) -> None:
        if not 0 <= skew < math.inf:
            raise ValueError(f"skew must be zero or more seconds, not {skew!r}")
        ag.resumable("check", store=store, lease=lease)  # Refuses bad options now, not in a worker.
        self.app = app
        self._settings = Settings(store, lease, skew, deadlines.BrokerClock(app))
        self._remotes: dict[str, Any] = {}
        signals.before_task_publish.connect(self._stamp, weak=False)
        signals.worker_ready.connect(_warn_of_pool)
        signals.worker_process_shutdown.connect(_flush, weak=False)

    def task(self, function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
        """Declare a task, like ``@app.task``. An async function or a step runs inside a resumable run.

        Args:
            function: A plain function, an async function or a step.
            **options: Any options of ``@app.task``.

        Returns:
            The Celery task, or a decorator if there is no ``function``.
        """
        if function is None:
            return lambda function: self.task(function, **options)
        if not callable(function):
            raise TypeError(f"@guard.task takes its options by name, such as task(name=...), not {function!r}")
        if inspect.isasyncgenfunction(function):
            raise TypeError("a task must return its result, so it cannot be an async generator")
        base = options.pop("base", None) or self.app.Task
        members = {
            "guard_settings": self._settings,
            "guarded_function": staticmethod(function),
            "guarded_types": staticmethod(functools.cache(lambda: KnownTypes.of(inspect.unwrap(function)))),
            "takes_task": bool(options.get("bind")),
        }
        run = function
        if inspect.iscoroutinefunction(function) or options_of(function) is not None:
            run = as_plain_function(function)
            # Safe only where finished work is remembered.
            members |= {name: True for name in _REDELIVERY if not _is_chosen(base, name)}
        if hooks := {name: options.pop(name) for name in WRAPPED_HOOKS if name in options}:
            base = type(base)(base.__name__, (base,), hooks)  # As options, they would replace ours.
        bases = (GuardedTask,) if issubclass(GuardedTask, base) else (GuardedTask, base)
        return self.app.task(run, base=type(base)("GuardedTask", bases, members), **options)

    def remote(self, task: Any) -> "ag.Step[..., Coroutine[Any, Any, Any]]":
        """Make a step that runs ``task`` on a worker and returns its result.

        Args:
            task: An async function or an async step that was declared with ``@guard.task``.

        Returns:
            A step with the task's parameters. Await it, or give it to ``scan``.

        Raises:
            ValueError: If the app has no result backend.
        """
        if not inspect.iscoroutinefunction(getattr(task, "guarded_function", None)):
            raise TypeError("remote() needs an async function or an async step that was declared with @guard.task")
        if task.name not in self._remotes:
            self._remotes[task.name] = remote_step(self.app.tasks[task.name], open_store(self._settings.store))
        return self._remotes[task.name]  # type: ignore[no-any-return]

    def _stamp(self, sender: str, headers: dict[str, Any], body: Any, **_: Any) -> None:
        message = body if isinstance(body, dict) else headers  # Celery's first protocol has these in the body.
        clock, seconds, trace = self._settings.clock, ag.remaining(), trace_headers()
        request = celery.current_task.request if celery.current_task else None
        # The next link of a chain is sent after the budget has been left, and a retry may be sent from a shorter one.
        if request is not None and (current_budget() is None or message.get("id") == request.id):
            left = deadlines.time_left(request, clock, 0)
            seconds, trace = math.inf if left is None else left, trace or messages.header(request, messages.TRACE)
        if message.get("eta"):
            seconds = math.inf  # It is meant for later, when its sender will not be waiting.
        if messages.RUN_ID not in headers:
            _warn_if_capped(sender)
        headers.pop(deadlines.DEADLINE, None)
        headers.update(deadlines.stamp(seconds, clock), **{messages.TRACE: trace or {}})


_warned_of: set[str] = set()


def _warn_if_capped(name: str) -> None:
    """Nobody waits for this message's reply, so nothing can charge its spending to the sender's caps."""
    if name not in _warned_of:
        with lend_spend(f"Celery task {name!r}, sent without guard.remote(),") as loan:
            loan.settle(None)
        if loan.caps:
            _warned_of.add(name)


def _is_chosen(base: type, option: str) -> bool:
    """Whether a task class of the user's sets the option. Celery fills in those that it has bound to an app."""
    own = [vars(each) for each in base.__mro__ if not vars(each).get("__bound__")]
    return any(members.get(option) is not None for members in own)


def _warn_of_pool(sender: Any, **_: Any) -> None:
    """The worker goes on, since it may be meant for other queues."""
    functions = (getattr(task, "guarded_function", None) for task in sender.app.tasks.values())
    if (problem := why_no_loop()) and any(map(inspect.iscoroutinefunction, functions)):
        logging.getLogger("agentguard").error(problem)


def _flush(**_: Any) -> None:
    """A prefork child ends without running exit hooks."""
    live.flush()
    flush_traces()
