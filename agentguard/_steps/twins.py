"""Finds the async step that stands behind a blocking one."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any


def async_twin(function: Callable[..., object]) -> Callable[..., Awaitable[Any]] | None:
    """The async step behind a blocking one, or behind a partial of one."""
    if isinstance(function, functools.partial):
        twin = async_twin(function.func)
        return twin and functools.partial(twin, *function.args, **function.keywords)
    twin = getattr(function, "agentguard_twin", None)
    # functools.wraps copies the attribute to a decorator around a step, which must not be skipped.
    return None if twin is getattr(getattr(function, "__wrapped__", None), "agentguard_twin", None) else twin
