"""``@step``."""

import functools
import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from types import MethodType
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, Self, TypeVar, Unpack, cast, overload
from weakref import WeakValueDictionary

from agentguard._base.checks import Seconds
from agentguard._budgets.protocols import AdaptiveLimit, Slots
from agentguard._isolation import threads
from agentguard._isolation.tasks import run_in_task
from agentguard._steps.attempt import current_attempt
from agentguard._steps.breaker import Breaker
from agentguard._steps.call import call_step
from agentguard._steps.options import Invoke, Spec, StepOptions, receiver_name, unwrap_partial
from agentguard._steps.streams import stream_function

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
        """A variant of the step, which shares its breaker and its retry quota.

        Args:
            **options: The options of ``step`` to change. None removes one.
        """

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
def step(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    timeout: Seconds | AdaptiveLimit | None = None,
    idle: Seconds | None = None,
    first_item: Seconds | None = None,
    stall: Seconds | None = None,
    idempotent: bool | None = None,
    attempts: int | None = None,
    backoff: Seconds | None = None,
    retry_on: type[BaseException] | Sequence[type[BaseException]] | Callable[[Exception], bool] | None = None,
    fallback: Callable[..., object] | Sequence[Callable[..., object]] | None = None,
    hedge: Seconds | Literal["p95"] | bool | None = None,
    breaker: Breaker | bool | None = None,
    reserve: Seconds | None = None,
    isolate: Literal["process", "task", "inline"] | None = None,
    key: Callable[..., object] | None = None,
    size: Callable[..., float | None] | None = None,
    tenant: Callable[..., object] | None = None,
    features: Callable[..., Mapping[str, object] | None] | None = None,
    priority: int = 0,
    pool: Slots | None = None,
    refuse_hopeless: bool = False,
    span: bool = True,
) -> Any:
    """Give a function a timeout, and optionally retries and a fallback. In a resumable run, also save its result.

    An async or plain function or method becomes a coroutine function, and an async generator stays one. A plain
    function runs in a thread.

    Args:
        function: The function, when this is not used as ``@step(...)``.
        name: Names its budget, span and history. By default, the function's name.
        timeout: The limit on one attempt: seconds, or ``learned()``.
        idle: Ends an attempt after this long without a ``heartbeat()``, or without an item from a stream.
        first_item: For an async generator, the limit on its first item.
        stall: With ``isolate="process"``, ends an attempt that has used no CPU and done no I/O for this long.
        idempotent: True if the function is safe to repeat. Only such steps are retried or hedged. Any other is taken
            to have an effect, which a resumable run never makes twice.
        attempts: How many attempts an idempotent step gets. By default, 4.
        backoff: The first wait between attempts, which then doubles. By default, 1 second.
        retry_on: Exception types, or a function of the error, in place of the default rule for what is retried.
        fallback: ``fallback(error, *args, **kwargs)`` supplies the result when time or retries run out. A list of
            them is tried in order.
        hedge: Races a slow attempt with another: after so many seconds, at the learned ``"p95"``, or with True at
            moments chosen from the step's history and the time left.
        breaker: True, or a ``Breaker`` to share with other steps, to stop calling a service that keeps failing.
        reserve: How long before an inherited deadline the step stops. By default it stops early only for a fallback.
        isolate: ``"process"`` runs the function in a worker that can be killed, and ``"task"`` in a task that can be
            abandoned. ``"inline"`` keeps a plain function in its caller's thread.
        key: A function of the arguments that identifies a call in a run, in place of the arguments themselves.
        size: A function of the arguments that gives the size of the input, for prediction.
        tenant: A function of the arguments that says whose call it is, for prediction, pools and events.
        features: A function of the arguments that gives other facts to predict from.
        priority: A call with a higher priority gets a pool's slot first.
        pool: A ``Pool`` that limits how many calls run at once.
        refuse_hopeless: Do not start a call that has under a 5% chance of finishing in time.
        span: False where a framework already makes the call's span.

    Returns:
        The step, or without ``function`` a decorator that makes one.
    """
    given, defaults = locals(), step.__kwdefaults__ or {}
    options = cast(StepOptions, {option: given[option] for option in defaults if given[option] is not defaults[option]})
    if function is None:
        # Mistakes show at once, except those that depend on the function.
        Spec(_a_stream if first_item is not None else _a_function, options)
        return lambda function: step(function, **options)
    if isinstance(function, classmethod):
        return _ClassMethod(_wrap(make_spec(function.__func__, options)))
    if type(function) is staticmethod:
        return staticmethod(_wrap(make_spec(function.__func__, options)))
    if not callable(function):
        raise TypeError(f"@step takes its options by name, such as step(timeout=5), not {function!r}")
    wrapper = _wrap(make_spec(function, options))
    return _Method(wrapper) if receiver_name(function) else wrapper


def make_spec(function: Callable[..., Any], options: StepOptions, base: Spec | None = None) -> Spec:
    """``base`` is the step that this is a variant of."""
    spec = Spec(function, options, base)
    spec.invoke, spec.remake = _invoker(spec), make_spec
    return spec


def _invoker(spec: Spec) -> Invoke:
    function, isolate, stall = spec.function, spec.options.get("isolate"), spec.stall
    if isolate == "process":
        from agentguard._isolation.worker.parent import run_in_process

        return lambda *args, **kwargs: run_in_process(function, args, kwargs, stall=stall)
    is_async_stream = spec.is_stream and not inspect.isgeneratorfunction(inspect.unwrap(function))
    if spec.inline and (is_async_stream or threads.is_async(function)):
        raise ValueError('isolate="inline" is for plain functions: an async one runs in its caller\'s task already')
    if not threads.is_async(function):
        return functools.partial(_run_plain, function)
    if isolate == "task":
        return lambda *args, **kwargs: run_in_task(function, args, kwargs)
    return function


async def _run_plain(function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
    if threads.runs_in_place():
        return await threads.call_in_place(function, args, kwargs)
    attempt = current_attempt()
    attempt.note_performed(False)
    threads.check_room()
    attempt.note_performed(True)
    job = attempt.job = threads.start(function, args, kwargs)
    return await threads.resolve(await threads.finish(job))


async def _a_function() -> None: ...


async def _a_stream() -> AsyncIterator[None]:
    yield


def spec_of(function: object) -> Spec | None:
    """The options of the step that ``function`` is, or stands in front of as a partial or with ``functools.wraps``."""
    marker = getattr(unwrap_partial(function), "_agentguard_step", None)
    return marker[0] if isinstance(marker, tuple) else None


def as_bookkeeping(made: T) -> T:
    spec = spec_of(made)
    assert spec is not None and spec.idempotent
    spec.is_work = False
    return made


def options_of(function: object) -> StepOptions | None:
    """The options that a step was given, other than those left at their defaults.

    Args:
        function: A step, a partial of one, or a function that wraps one with ``functools.wraps``.

    Returns:
        A copy of the options, or None if ``function`` is not a step.
    """
    spec = spec_of(function)
    return None if spec is None else spec.options.copy()


def _wrap(spec: Spec, *bound: object) -> Any:
    wrapper: Any
    if spec.is_stream:
        wrapper = stream_function(spec, bound)
    elif bound:

        async def wrapper(*args: object, **kwargs: object) -> Any:
            return await call_step(spec, bound + args, kwargs)
    else:

        async def wrapper(*args: object, **kwargs: object) -> Any:
            return await call_step(spec, args, kwargs)

    def with_options(**options: Unpack[StepOptions]) -> Any:
        return _wrap(make_spec(spec.function, spec.options | options, spec), *bound)

    original = MethodType(spec.function, *bound) if bound else spec.function
    functools.update_wrapper(wrapper, original, updated=("__dict__",) if inspect.isfunction(original) else ())
    if not hasattr(original, "__name__"):
        wrapper.__name__ = spec.name
    wrapper.with_options = with_options
    wrapper._agentguard_step = spec, bound  # noqa: SLF001
    return wrapper


_WRAPPER_CODE = [each for each in _wrap.__code__.co_consts if inspect.iscode(each) and each.co_name == "wrapper"]


def is_step_call(coroutine: Coroutine[Any, Any, Any]) -> bool:
    return any(getattr(coroutine, "cr_code", None) is code for code in _WRAPPER_CODE)


class _Method(staticmethod):  # type: ignore[type-arg]
    """Binds ``with_options`` too, which a plain function would not. A staticmethod, as pydantic passes over those."""

    def __init__(self, wrapper: Any) -> None:
        super().__init__(wrapper)
        self._bound: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self.__func__
        # One function for as long as anyone holds it, so that it equals itself. It keeps the instance and its id.
        bound = self._bound.get(id(instance))
        if bound is None:
            bound = self._bound[id(instance)] = _wrap(self._agentguard_step[0], instance)
        return bound

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.__func__,)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__, name)


class _ClassMethod(_Method):
    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return super().__get__(owner or type(instance))
