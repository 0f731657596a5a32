"""Calling a function that is not a coroutine function."""

import inspect
from collections.abc import Callable
from typing import Any

from agentguard.budgets.scope import current_budget
from agentguard.isolation import threads
from agentguard.steps.attempt import Attempt
from agentguard.steps.options import is_async


async def run_plain_step(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    scope = current_budget()
    assert scope is not None and isinstance(scope.frame, Attempt)
    attempt = scope.frame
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
