"""``Budget``: what users see of a scope."""

import functools
import inspect
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self, TypeVar, cast

from agentguard._budgets.meters import Spend
from agentguard._budgets.protocols import Eta
from agentguard._budgets.scope import Scope, current_scope
from agentguard._budgets.timings import Timing

Function = TypeVar("Function", bound=Callable[..., Any])


class Budget:
    """A block with a deadline, as ``budget()`` and ``detached()`` return it. Enter it with ``with`` or ``async with``.

    Its attributes can be read inside the block and after it, from any thread. Do not make one yourself: ``scope`` is
    private.
    """

    __slots__ = ("__weakref__", "_scope")

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    @property
    def remaining(self) -> float:
        """The seconds until its deadline, never below zero. ``math.inf`` if it has none."""
        return self._scope.remaining

    @property
    def elapsed(self) -> float:
        """The seconds since it was entered, or that it took once it has ended."""
        return self._scope.elapsed

    @property
    def expired(self) -> bool:
        """Whether its time ran out before the block ended."""
        return self._scope.expired

    @property
    def path(self) -> str:
        """Its name, after those of the budgets and steps around it: ``"audit/scan"``."""
        return self._scope.path

    @property
    def eta(self) -> Eta | None:
        """When the work should end, from its history and the progress that it has reported. None without either."""
        return self._scope.eta

    @property
    def timings(self) -> Timing:
        """Where its time went: a tree of the named budgets and steps that have ended inside it."""
        return self._scope.timings

    @property
    def spent(self) -> Spend:
        """The ``tokens`` and ``dollars`` charged inside it. For a cap inside a run, that includes earlier entries."""
        return self._scope.spent

    def __enter__(self) -> Self:
        self._scope.__enter__()
        return self

    def __exit__(
        self, exc_type: type[BaseException] | None, exc: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        return self._scope.__exit__(exc_type, exc, traceback)

    async def __aenter__(self) -> Self:
        await self._scope.__aenter__()
        return self

    async def __aexit__(
        self, exc_type: type[BaseException] | None, exc: BaseException | None, traceback: TracebackType | None
    ) -> bool | None:
        return await self._scope.__aexit__(exc_type, exc, traceback)

    def __call__(self, function: Function) -> Function:
        """Give each call of a plain or async function a budget like this one. The call stays in its thread."""
        template = self._scope
        if template.started is not None or template.optional:
            why = "has no result to return if it is skipped" if template.optional else "has been entered"
            raise TypeError(f"this budget cannot decorate a function, because it {why}: use it in a with block")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function) or inspect.isclass(function):
            raise TypeError("a budget decorates a plain or async function: put @step on a generator instead")
        twin = template.twins()

        def call(*args: object, **kwargs: object) -> object:
            with twin():
                return function(*args, **kwargs)

        async def call_async(*args: object, **kwargs: object) -> object:
            async with twin():
                return await function(*args, **kwargs)

        wrapper = call_async if inspect.iscoroutinefunction(function) else call
        return cast(Function, functools.wraps(function)(wrapper))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Budget) and other._scope is self._scope

    def __hash__(self) -> int:
        return hash(self._scope)

    def __repr__(self) -> str:
        return f"<Budget {self.path!r} remaining={self.remaining:.3f}>"


def scope_of(budget: Budget) -> Scope:
    return budget._scope  # noqa: SLF001


def current_budget() -> Budget | None:
    """The innermost budget or step attempt that the caller is in, or None outside any."""
    scope = current_scope()
    return None if scope is None else Budget(scope)
