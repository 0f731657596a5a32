"""``@step``."""

import functools
import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine
from types import MethodType
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, Unpack, overload

from agentguard._steps.call import call_step
from agentguard._steps.options import Spec, StepOptions, receiver_name, unwrap_partial

P = ParamSpec("P")
Q = ParamSpec("Q")
T = TypeVar("T")
R = TypeVar("R", covariant=True)


class Step(Protocol[P, R]):
    """A function wrapped by ``@step``. ``R`` is what a call returns: a coroutine, or an async generator."""

    __name__: str
    __qualname__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...

    def with_options(self, **options: Unpack[StepOptions]) -> Self:
        """A variant with some options changed. None removes one."""

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(self: "Step[Concatenate[Any, Q], T]", instance: object, owner: type, /) -> "Step[Q, T]": ...


class _Decorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Awaitable[T]], /) -> Step[P, Coroutine[Any, Any, T]]: ...
    @overload
    def __call__(self, function: Callable[P, AsyncIterator[T]], /) -> Step[P, AsyncGenerator[T, None]]: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, function: Callable[P, T], /) -> Step[P, Coroutine[Any, Any, T]]: ...


@overload
def step(function: Callable[P, Awaitable[T]], /, **options: Unpack[StepOptions]) -> Step[P, Coroutine[Any, Any, T]]: ...
@overload
def step(  # type: ignore[overload-overlap]
    function: Callable[P, AsyncIterator[T]], /, **options: Unpack[StepOptions]
) -> Step[P, AsyncGenerator[T, None]]: ...
@overload
def step(function: Callable[P, T], /, **options: Unpack[StepOptions]) -> Step[P, Coroutine[Any, Any, T]]: ...
@overload
def step(**options: Unpack[StepOptions]) -> _Decorator: ...
def step(function: Any = None, /, **options: Unpack[StepOptions]) -> Any:
    """Make a function a step: a named budget that can be retried, replaced by a fallback and remembered by a run.

    It wraps an async or plain function or method as a coroutine function, and an async generator as one.
    ``timeout`` and ``idle`` bound one attempt. Only ``idempotent=True`` steps are retried or hedged.
    ``fallback(error, *args, **kwargs)`` supplies the result when time or retries run out.
    """
    if function is None:
        # Mistakes show at once, except those that depend on the function.
        Spec(_a_stream if options.get("first_item") is not None else _a_function, options)
        return lambda function: step(function, **options)
    if isinstance(function, classmethod):
        return _ClassMethod(_wrap(Spec(function.__func__, options)))
    if type(function) is staticmethod:
        return staticmethod(_wrap(Spec(function.__func__, options)))
    if not callable(function):
        raise TypeError(f"@step takes its options by name, such as step(timeout=5), not {function!r}")
    wrapper = _wrap(Spec(function, options))
    return _Method(wrapper) if receiver_name(function) else wrapper


async def _a_function() -> None: ...


async def _a_stream() -> AsyncIterator[None]:
    yield


def spec_of(function: object) -> Spec | None:
    """The options of the step that ``function`` is, or stands in front of as a partial or with ``functools.wraps``."""
    marker = getattr(unwrap_partial(function), "_agentguard_step", None)
    return marker[0] if isinstance(marker, tuple) else None


def options_of(function: object) -> StepOptions | None:
    """The options that a step was given. None if ``function`` is not a step."""
    spec = spec_of(function)
    return None if spec is None else spec.options.copy()


def _wrap(spec: Spec, *bound: object) -> Any:
    wrapper: Any
    if spec.is_stream:
        from agentguard._steps.streams import stream_function

        wrapper = stream_function(spec, bound)
    elif bound:

        async def wrapper(*args: Any, **kwargs: Any) -> Any:
            return await call_step(spec, bound + args, kwargs)
    else:

        async def wrapper(*args: Any, **kwargs: Any) -> Any:
            return await call_step(spec, args, kwargs)

    def with_options(**options: Unpack[StepOptions]) -> Any:
        return _wrap(Spec(spec.function, spec.options | options, spec), *bound)

    original = MethodType(spec.function, *bound) if bound else spec.function
    functools.update_wrapper(wrapper, original, updated=("__dict__",) if inspect.isfunction(original) else ())
    if not hasattr(original, "__name__"):
        wrapper.__name__ = spec.name
    wrapper.with_options = with_options
    wrapper._agentguard_step = spec, bound
    return wrapper


class _Method(staticmethod):  # type: ignore[type-arg]
    """Binds ``with_options`` too, which a plain function would not. A staticmethod, as pydantic passes over those."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self.__func__ if instance is None else _wrap(self._agentguard_step[0], instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__, name)


class _ClassMethod(_Method):
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return super().__get__(owner or type(instance))
