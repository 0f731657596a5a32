"""Calls that can be left behind: frameworks' own threads block exit, and their tasks wait for ever."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from agentguard._isolation import threads
from agentguard._isolation.tasks import run_in_task
from agentguard._steps.options import is_async
from agentguard._steps.plain import call_hook

T = TypeVar("T")


async def in_thread(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a plain function in a thread that is counted as a stray, and not waited for, once its caller has gone."""
    threads.check_room()
    result: T = await call_hook(function, *args, **kwargs)
    return result


def abandonable(function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """``function`` as a coroutine function of the same signature, which frees its caller when it is cancelled."""
    in_task = is_async(function)

    @functools.wraps(function)
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        return await (run_in_task(function, args, kwargs) if in_task else in_thread(function, *args, **kwargs))

    return wrapper
