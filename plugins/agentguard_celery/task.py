"""What ``@guard.task`` adds to a Celery task."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import celery
from celery.app.task import Context
from celery.exceptions import Retry
from celery.worker.request import Request

from agentguard.stores.codec import KnownTypes, register_type
from agentguard_celery import messages
from agentguard_celery.delivery import Delivery, RemoteDelivery, Settings, current_delivery
from agentguard_celery.messages import header

_MAPPERS = ("celery.map", "celery.starmap")
WRAPPED_HOOKS = ("on_retry", "on_success", "after_return")


class GuardedTask(celery.Task):  # type: ignore[misc]
    """Goes in front of the app's own task class, or the one given as ``base=``."""

    guard_settings: Settings
    guarded_function: Callable[..., Any]
    guarded_types: Callable[[], KnownTypes]
    takes_task: bool

    @classmethod
    def on_bound(cls, app: Any) -> None:
        super().on_bound(app)
        if cls.takes_task and cls.name:  # The task is then an argument of a step, which a run must identify.
            register_type(cls, encode=lambda task: task.name, decode=lambda name: app.tasks[name])

    @property
    def request(self) -> Any:
        """Celery keeps the request for each thread, and the body of an async task runs in other threads."""
        delivery = current_delivery.get()
        if self.request_stack.top is None and delivery is not None and delivery.task is self:
            return delivery.request
        return super().request

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        delivery = self._delivery(args)
        if delivery is None:
            return super().__call__(*args, **kwargs)
        try:
            return delivery.serve(super().__call__, args, kwargs)
        except Retry:
            self.request.agentguard_retries, delivery.retries = delivery.retries, []
            raise
        finally:
            for send in delivery.end():  # Asked for with `throw=False`, or the body caught the `Retry`.
                send()

    def on_retry(self, *args: Any, **kwargs: Any) -> Any:
        """Celery has recorded ``RETRY``. A retry that was sent before that could have its outcome overwritten."""
        for send in getattr(self.request, "agentguard_retries", ()):
            send()
        return super().on_retry(*args, **kwargs)

    def _delivery(self, args: tuple[Any, ...]) -> Delivery | None:
        """None if the application calls the task as a function, and will await what it returns."""
        request, outer = self.request, current_delivery.get()
        if outer is not None and outer.task is self and outer.started and outer.request is request:
            return None
        # Celery itself calls error callbacks, and the items of map, starmap and chunks, as functions.
        if failed := next((each for each in args[-3:-2] + args[:1] if isinstance(each, Context | Request)), None):
            return Delivery(self, f"celery-{failed.id}-{self.name}", None)
        if request.called_directly:
            if outer is not None or not celery.current_task or celery.current_task.name not in _MAPPERS:
                return None
            mapping = celery.current_task.request
            mapping.agentguard_items = getattr(mapping, "agentguard_items", 0) + 1
            return Delivery(self, f"celery-{mapping.id}-item-{mapping.agentguard_items}", mapping)
        if run_id := header(request, messages.RUN_ID):
            return RemoteDelivery(self, run_id)
        # A task that replaces another takes over its id, but not its run.
        if outer is not None and outer.request.id == request.id:
            return Delivery(self, f"{outer.run_id}-replaced", request)
        return Delivery(self, f"celery-{request.id}" + "-replaced" * (request.replaced_task_nesting or 0), request)

    def apply_async(self, *args: Any, **options: Any) -> Any:
        delivery = current_delivery.get()
        if delivery is not None and delivery.task is self and delivery.holds_back(options):
            return delivery.retries.append(functools.partial(self._send, *args, **options))
        return self._send(*args, **options)

    def _send(self, args: Any = None, kwargs: Any = None, *more: Any, **options: Any) -> Any:
        if messages.RUN_ID not in (options.get("headers") or ()) or self.app.conf.task_always_eager:
            return super().apply_async(args, kwargs, *more, **options)
        # A remote call, or its retry. One that the worker's main process retries was never unpacked.
        if header(self.request, messages.RUN_ID) or not options.get("retries"):
            args = [messages.pack((tuple(args or ()), kwargs or {}), self.guarded_types())]
        # The reply is needed whatever the task says. As an option, it would also subscribe us to that reply.
        options["headers"] = {**options["headers"], "ignore_result": False}
        return self.app.send_task(self.name, args, **{**options, "argsrepr": "(…)", "ignore_result": True})

    def replace(self, sig: Any) -> Any:
        if header(self.request, messages.RUN_ID):
            raise TypeError("replace() cannot be used in a call by guard.remote(): await the other task's remote step")
        return super().replace(sig)

    def on_success(self, retval: Any, *args: Any, **kwargs: Any) -> Any:
        return super().on_success(getattr(self.request, "agentguard_result", retval), *args, **kwargs)

    def after_return(self, status: str, retval: Any, *args: Any, **kwargs: Any) -> Any:
        return super().after_return(status, getattr(self.request, "agentguard_result", retval), *args, **kwargs)


def as_plain_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function that Celery sees, so that whatever Celery wraps around it meets its result and its errors."""

    @functools.wraps(function, updated=())
    def run(*args: Any, **kwargs: Any) -> Any:
        delivery = current_delivery.get()
        if delivery is None or delivery.started or delivery.task.guarded_function is not function:
            return function(*args, **kwargs)
        return delivery.run_body(lambda: function(*args, **kwargs))

    run.__signature__ = signature_of(function)  # type: ignore[attr-defined]
    return run


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    return inspect.signature(function)
