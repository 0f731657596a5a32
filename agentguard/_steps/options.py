"""A step's options, checked once, in the form that each call reads."""

import functools
import inspect
import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from math import inf
from typing import Any, Literal, TypedDict

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._budgets.context import Consumer
from agentguard._budgets.protocols import AdaptiveLimit, Slots
from agentguard._isolation.threads import is_async
from agentguard._learning.limit import origin_of
from agentguard._steps.breaker import Breaker
from agentguard._steps.errors import RetryRule, is_transient, retry_rule
from agentguard._steps.quota import RetryQuota

DEFAULT_ATTEMPTS = 4
MAX_MARGIN = 2.0

Invoke = Callable[..., Awaitable[Any]]


class StepOptions(TypedDict, total=False):
    """The options of ``@step`` and ``with_options``. docs/steps.md describes each."""

    name: str | None
    timeout: Seconds | AdaptiveLimit | None
    idle: Seconds | None
    first_item: Seconds | None
    stall: Seconds | None
    idempotent: bool | None
    attempts: int | None
    backoff: Seconds | None
    retry_on: type[BaseException] | Sequence[type[BaseException]] | Callable[[Exception], bool] | None
    fallback: Callable[..., object] | Sequence[Callable[..., object]] | None
    hedge: Seconds | Literal["p95"] | bool | None
    breaker: Breaker | bool | None
    reserve: Seconds | None
    isolate: Literal["process", "task", "inline"] | None
    key: Callable[..., object] | None
    size: Callable[..., float | None] | None
    tenant: Callable[..., object] | None
    features: Callable[..., Mapping[str, object] | None] | None
    priority: int
    pool: Slots | None
    refuse_hopeless: bool
    span: bool


def margin_before(left: float, reserve: float | None) -> float:
    """How far ahead of a deadline to stop, so that whatever comes next gets to run."""
    if reserve is not None:
        return reserve
    return MAX_MARGIN if left > 10 * MAX_MARGIN else max(0.0, left / 10)


def unwrap_partial(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def signature_of(function: Callable[..., object], *, follow_wrapped: bool = True) -> inspect.Signature:
    """Its annotations are not evaluated: from Python 3.14 they may name what does not exist yet."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF)
    return inspect.signature(function, follow_wrapped=follow_wrapped)


def receiver_name(function: object) -> str | None:
    """``self`` or ``cls``, if the function was defined in a class and takes that first."""
    if not inspect.isfunction(function) or function.__qualname__.rpartition(".")[0][-1:] in ("", ">"):
        return None
    first = next(iter(signature_of(function).parameters), None)
    return first if first in ("self", "cls") else None


class Spec:
    """A step's function with its checked options, and the breaker and the retry quota that its calls share."""

    invoke: Invoke
    """Calls the function in the way that its options ask for."""
    remake: "Callable[[Callable[..., Any], StepOptions], Spec]"
    identifier: object = None
    """Made by its first call in a run."""
    consumer: Consumer | None = None
    """Set on the copy that serves one call of a stream."""
    is_work = True
    """False for our own bookkeeping, which costs nothing to do again, and so does not wait for the store."""
    warned_of_hints = False

    def __init__(self, function: Callable[..., Any], options: StepOptions, base: "Spec | None" = None) -> None:
        if unknown := options.keys() - StepOptions.__optional_keys__:
            known = ", ".join(StepOptions.__annotations__)
            raise TypeError(f"a step has no option {min(unknown)!r}; its options are {known}")
        self.function = function
        self.options = options
        self.is_stream = inspect.isasyncgenfunction(function)
        if inspect.isgeneratorfunction(function):
            raise TypeError("a plain generator cannot be a step: make it an async generator, or return a list")

        inner = unwrap_partial(function)
        self.bound = (*function.args, *function.keywords.values()) if isinstance(function, functools.partial) else ()
        """The arguments that a partial adds."""
        self.name: str = self._given("name", checks.text) or getattr(inner, "__name__", type(inner).__name__)
        self.origin = "" if options.get("name") else origin_of(inner)
        timeout = options.get("timeout")
        self.adaptive = timeout if isinstance(timeout, AdaptiveLimit) else None
        self.timeout = inf if timeout is None or self.adaptive else checks.seconds("timeout", timeout)
        self.idle: float | None = self._given("idle", checks.positive_seconds)
        self.first_item: float | None = self._given("first_item", checks.positive_seconds)
        self.stall: float | None = self._given("stall", checks.positive_seconds)
        self.reserve: float | None = self._given("reserve", checks.seconds)
        self.idempotent = bool(self._given("idempotent", checks.flag))
        self.attempts: int = self._given("attempts", checks.count) or (DEFAULT_ATTEMPTS if self.idempotent else 1)
        self.backoff: float | None = self._given("backoff", checks.seconds)
        self.retries_on: RetryRule = self._given("retry_on", _predicate) or is_transient
        self.fallbacks: tuple[Callable[..., Any], ...] = self._given("fallback", _functions) or ()
        self.hedge: float | Literal["p95", True] | None = self._given("hedge", _delay)
        self.key, self.size, self.tenant, self.features = (
            self._given(option, _function) for option in ("key", "size", "tenant", "features")
        )
        self.priority: int = self._given("priority", _whole_number) or 0
        self.pool: Slots | None = self._given("pool", _pool)
        self.refuse_hopeless = bool(self._given("refuse_hopeless", checks.flag))
        self.traced = self._given("span", checks.flag) is not False
        self._refuse_contradictions()

        # Variants of a step share its failures.
        self.quota: RetryQuota = base.quota if base else RetryQuota()
        self.breaker: Breaker | None = self._given("breaker", _breaker)
        if base is not None and options.get("breaker") is base.options.get("breaker"):
            self.breaker = base.breaker
        self.inline = options.get("isolate") == "inline"
        self.may_start_over = self.attempts > 1 or self.hedge is not None or bool(self.fallbacks)
        self.has_margin = bool(self.fallbacks) or self.reserve is not None
        learns_delay = self.hedge == "p95" or self.hedge is True
        self.is_predicted = bool(self.adaptive or self.pool or learns_delay or self.refuse_hopeless)
        self.is_watched = bool(self.idle or self.stall or self.first_item)

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker makes a step that it cannot import again from its options. A pool's slots stay here."""
        return self.remake, (self.function, {**self.options, "pool": None})

    def __copy__(self) -> "Spec":
        twin = Spec.__new__(Spec)
        vars(twin).update(vars(self))
        return twin

    def _given(self, option: str, check: Callable[[str, Any], Any]) -> Any:
        value = self.options.get(option)
        return None if value is None else check(option, value)

    def _refuse_contradictions(self) -> None:
        options = self.options
        if not self.idempotent:
            asked = [option for option in ("backoff", "retry_on") if options.get(option) is not None]
            asked += ["hedge"] * (self.hedge is not None)
            if asked or self.attempts > 1:
                option = "attempts" if self.attempts > 1 else asked[0]
                raise ValueError(f"{option} needs idempotent=True: only a step that is safe to repeat is repeated")
        isolate = options.get("isolate")
        if isolate not in (None, "process", "task", "inline"):
            raise ValueError(f'isolate must be "process", "task" or "inline", not {isolate!r}')
        if isolate == "inline" and self.hedge is not None:
            raise ValueError('hedge cannot be used with isolate="inline": one thread cannot run two attempts at once')
        if self.stall is not None and isolate != "process":
            raise ValueError('stall needs isolate="process": only a process can be seen to be doing nothing')
        if self.first_item is not None and not self.is_stream:
            raise ValueError("first_item is for async generators")
        if self.is_stream and (self.hedge is not None or isolate == "process"):
            raise ValueError(f"{'isolate' if self.hedge is None else 'hedge'} cannot be used on an async generator")


def _function(option: str, value: Any) -> Any:
    checks.function(option, value)
    if is_async(value):
        raise TypeError(f"{option} must be a plain function of the step's arguments")
    return value


def _functions(option: str, value: object) -> tuple[Callable[..., Any], ...]:
    functions = tuple(value) if isinstance(value, list | tuple) else (value,)
    for function in functions:
        checks.function(option, function)
    return functions


def _predicate(option: str, value: object) -> RetryRule:
    if callable(value) and not isinstance(value, type):
        return retry_rule(_function(option, value))
    kinds = tuple(value) if isinstance(value, list | tuple | set) else (value,)
    if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
        raise TypeError(f"{option} must be exception types or a function of the error, not {value!r}")
    return retry_rule(kinds)


def _delay(option: str, value: object) -> float | Literal["p95", True] | None:
    if isinstance(value, bool):
        return value or None
    if value == "p95":
        return "p95"
    if isinstance(value, str):
        raise ValueError(f'{option} must be True, seconds or "p95", not {value!r}')
    return checks.seconds(option, value)


def _whole_number(option: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{option} must be a whole number, not {value!r}")
    return value


def _pool(option: str, value: object) -> Slots:
    if not isinstance(value, Slots):
        raise TypeError(f"{option} must be an agentguard.scheduling.Pool, not {type(value).__name__}")
    return value


def _breaker(option: str, value: object) -> Breaker | None:
    if isinstance(value, bool):
        return Breaker() if value else None
    if not isinstance(value, Breaker):
        raise TypeError(f"{option} must be True or an agentguard.Breaker, not {type(value).__name__}")
    return value
