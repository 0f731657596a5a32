"""Carries our context variables, and nobody else's, into work that is given to a ``ThreadPoolExecutor``."""

import contextvars
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, ParamSpec, TypeVar

from agentguard._base.settings import settings

P = ParamSpec("P")
T = TypeVar("T")

Lend = Callable[[], Callable[[], object] | None]
"""Prepares the current context for the pool's thread. Returns what to call afterwards, or None to carry nothing."""

_OURS = "agentguard."
hooked = False


def hook(lend: Lend) -> None:
    """Wrap ``submit``, which ``map`` and ``run_in_executor`` go through too."""
    global hooked
    hooked = True
    from concurrent.futures import ThreadPoolExecutor

    plain_submit = ThreadPoolExecutor.submit

    def submit(pool: ThreadPoolExecutor, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        context = contextvars.copy_context()
        give_back = context.run(lend) if settings.thread_pools and _shares_memory(type(pool)) else None
        if give_back is None:
            return plain_submit(pool, function, *args, **kwargs)
        try:
            future = plain_submit(
                pool, _call_with, our_variables(context), functools.partial(function, *args, **kwargs)
            )
        except BaseException:
            give_back()
            raise
        future.add_done_callback(lambda _: give_back())
        return future

    submit.__doc__ = plain_submit.__doc__
    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign, assignment]


def our_variables(context: contextvars.Context) -> dict[contextvars.ContextVar[Any], object]:
    return {variable: value for variable, value in context.items() if variable.name.startswith(_OURS)}


def _shares_memory(pool: type) -> bool:
    """Python 3.14's ``InterpreterPoolExecutor`` is a subclass that pickles its work."""
    return all(base.__name__ != "InterpreterPoolExecutor" for base in pool.__mro__)


def _call_with(values: dict[contextvars.ContextVar[Any], object], call: Callable[[], T]) -> T:
    tokens = [variable.set(value) for variable, value in values.items()]
    try:
        return call()
    finally:
        for token in tokens:
            token.var.reset(token)
