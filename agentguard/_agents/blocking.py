"""Calls that can be left behind: frameworks' own threads block exit, and their tasks wait for ever."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from agentguard._isolation import threads
from agentguard._isolation.tasks import run_in_task
from agentguard._isolation.threads import is_async

T = TypeVar("T")


async def in_thread(function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
    """Call a plain function in a thread. A caller that is cancelled does not wait, and leaves it as a stray.

    Args:
        function: What to call.
        *args: Its arguments.
        **kwargs: Its keyword arguments.
    """
    threads.check_room()
    result: T = await threads.call_hook(function, *args, **kwargs)
    return result


def abandonable(function: Callable[..., Any]) -> Callable[..., Awaitable[Any]]:
    """Wrap a function so that a cancelled caller is freed at once, whatever the function does.

    Args:
        function: A plain or async function.

    Returns:
        A coroutine function with the same signature.
    """
    in_task = is_async(function)

    @functools.wraps(function)
    async def wrapper(*args: Any, **kwargs: Any) -> Any:
        return await (run_in_task(function, args, kwargs) if in_task else in_thread(function, *args, **kwargs))

    return wrapper
