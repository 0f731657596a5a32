"""``sync.step``: a step whose call blocks. Behind each stands the async step with the same options."""

import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Generator
from typing import Any, ParamSpec, Protocol, TypeVar, Unpack, overload

from agentguard._blocking.portal import iterate, on_loop
from agentguard._budgets.blocking_loop import drive
from agentguard._isolation import threads
from agentguard._isolation.generators import as_async_generator
from agentguard._isolation.threads import is_async
from agentguard._steps import decorator
from agentguard._steps.decorator import Step, spec_of
from agentguard._steps.options import Spec, StepOptions
from agentguard._steps.twins import async_twin

P = ParamSpec("P")
T = TypeVar("T")

_REPORT_GRACE = 0.1


class _BlockingDecorator(Protocol):
    @overload
    def __call__(self, function: Callable[P, Awaitable[T]], /) -> Step[P, T]: ...
    @overload
    def __call__(self, function: Callable[P, AsyncIterator[T]], /) -> Step[P, Generator[T, None, None]]: ...
    @overload
    def __call__(self, function: Callable[P, T], /) -> Step[P, T]: ...


@overload
def step(function: Callable[P, Awaitable[T]], /, **options: Unpack[StepOptions]) -> Step[P, T]: ...
@overload
def step(
    function: Callable[P, AsyncIterator[T]], /, **options: Unpack[StepOptions]
) -> Step[P, Generator[T, None, None]]: ...
@overload
def step(function: Callable[P, T], /, **options: Unpack[StepOptions]) -> Step[P, T]: ...
@overload
def step(**options: Unpack[StepOptions]) -> _BlockingDecorator: ...
def step(function: Any = None, /, **options: Unpack[StepOptions]) -> Any:
    """Make a function a step whose call blocks and returns the result. A generator gives a generator.

    The body runs in another thread when a deadline applies, so that its caller is freed on time. With
    ``isolate="inline"`` it stays in the caller's thread, and stops only at ``check()`` and guarded calls.

    Args:
        function: A function, method or generator, plain or async.
        **options: Those of ``agentguard.step``.
    """
    if function is None:
        decorator.step(**options)  # Mistakes show at once.
        return lambda function: step(function, **options)
    if isinstance(function, classmethod | staticmethod) and inspect.isgeneratorfunction(function.__func__):
        function = type(function)(as_async_generator(function.__func__))
    elif inspect.isgeneratorfunction(function):
        function = as_async_generator(function)
    made: Any = decorator.step(function, **options)
    return _BlockingMethod(made) if isinstance(made, staticmethod) else _block(made)


step.__signature__ = inspect.signature(decorator.step)  # type: ignore[attr-defined]


class _BlockingMethod(staticmethod):  # type: ignore[type-arg]
    """Lets the async step's own descriptor do the binding."""

    def __init__(self, descriptor: Any) -> None:
        super().__init__(_block(descriptor.__func__))
        self._descriptor = descriptor

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        twin = self._descriptor.__get__(instance, owner)
        return self.__func__ if twin is self._descriptor.__func__ else _block(twin)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__, name)


def _block(twin: Any) -> Any:
    spec = spec_of(twin)
    assert spec is not None
    call: Any
    if spec.is_stream:

        def call(*args: object, **kwargs: object) -> Generator[object, None, None]:
            yield from iterate(twin(*args, **kwargs))
    elif _needs_tasks(spec):

        def call(*args: object, **kwargs: object) -> object:
            return on_loop(twin, *args, **kwargs)
    else:

        def call(*args: object, **kwargs: object) -> object:
            return drive(twin(*args, **kwargs))

    functools.update_wrapper(call, twin)
    call.__wrapped__ = twin.__wrapped__
    call.with_options = lambda **options: _block(twin.with_options(**options))
    call.agentguard_twin = twin
    return call


def _needs_tasks(spec: Spec) -> bool:
    isolated = spec.options.get("isolate") in ("process", "task")
    return isolated or spec.hedge is not None or any(map(is_async, (spec.function, *spec.fallbacks)))


def as_async(function: Callable[..., T]) -> Callable[..., Awaitable[T]]:
    """Any function as one to await on a portal's loop. A plain one then runs in a thread."""
    if twin := async_twin(function):
        return twin
    if is_async(function):
        return function  # type: ignore[return-value]

    async def call(*args: object, **kwargs: object) -> Any:
        if threads.runs_in_place():
            return await threads.call_in_place(function, args, kwargs)
        job = threads.start(function, args, kwargs)
        try:
            await job.done.wait()
        except BaseException:
            # A step inside it is being cut too, and has yet to say whether its effect may have happened.
            job.scope.expire()
            try:
                await job.loop.wait(job.done, _REPORT_GRACE, shielded=True)
            finally:
                threads.abandon(job)
            raise
        return await threads.resolve(await threads.finish(job))

    return functools.update_wrapper(call, function, updated=())
