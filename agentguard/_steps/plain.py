"""Calling a function that is not a coroutine function."""

import inspect
from collections.abc import Callable
from typing import Any

from agentguard._budgets.scope import current_scope
from agentguard._isolation import threads
from agentguard._steps.attempt import Attempt
from agentguard._steps.options import is_async


async def run_plain_step(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    scope = current_scope()
    assert scope is not None and isinstance(scope.call, Attempt)
    attempt = scope.call
    attempt.performed = False
    threads.check_room()
    attempt.performed = True
    job = attempt.job = threads.start(function, args, kwargs)
    return await _resolve(await threads.finish(job))


async def call_hook(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a fallback or a clean-up. A plain one runs in a thread, so that it too is held to the deadline."""
    if is_async(function):
        return await function(*args, **kwargs)
    return await _resolve(await threads.finish(threads.start(function, args, kwargs)))


async def _resolve(result: Any) -> Any:
    # A lambda, or a decorator's plain wrapper, may hand back a coroutine.
    return await result if inspect.isawaitable(result) else result
