"""The blocking forms of plain async functions, with their signatures and their docstrings."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, ParamSpec, TypeVar

from agentguard._blocking.portal import on_loop
from agentguard._budgets.blocking_loop import drive

P = ParamSpec("P")
T = TypeVar("T")


def driven(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """For a function that waits only through ``Loop``."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return drive(function(*args, **kwargs))

    return call


def with_own_loop(function: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    """For a function that starts tasks or watches pipes."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        return on_loop(function, *args, **kwargs)

    return call
