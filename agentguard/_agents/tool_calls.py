"""A tool call as a step, and what the model gets in place of a result."""

import functools
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from agentguard._agents import messages
from agentguard._agents.accounts import parked
from agentguard._agents.options import Policy
from agentguard._agents.saving import SavedValue, rebuild_error, run_of
from agentguard._agents.turns import only_reserve_left
from agentguard._base import checks
from agentguard._base.errors import (
    BreakerOpen,
    BudgetExceeded,
    CheckpointError,
    OutcomeUnknown,
    RunCancelled,
    RunLocked,
    SpendExceeded,
    StoreError,
    TooManyStrays,
    leaves,
)
from agentguard._budgets.context import RunContext
from agentguard._budgets.scope import Scope, current_scope
from agentguard._isolation.threads import call_hook
from agentguard._runs.waits import clear_waiting, mark_waiting
from agentguard._runtime.loop import running_loop
from agentguard._steps.decorator import step
from agentguard._steps.errors import gave_no_answer, is_transient, retry_rule
from agentguard._steps.options import StepOptions

Kind = Literal["function", "step", "agent"]

_NO_RESULT = (BudgetExceeded, OutcomeUnknown, BreakerOpen, TooManyStrays, SpendExceeded)
_ENDS_THE_RUN = (CheckpointError, StoreError, RunLocked, RunCancelled)
_STEPS_KEPT = 1024


@dataclass(frozen=True, slots=True)
class NoResult:
    """Stands for a tool's result when there is none.

    Attributes:
        reason: Why there is none.
        text: What to give to the model. It is also the ``str`` of this object.
    """

    reason: Literal["timeout", "unknown", "repeat", "unavailable", "failed"]
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(slots=True)
class ToolCall:
    name: str
    kind: Kind
    arguments: Mapping[str, object]
    run: Callable[[], Awaitable[object]]
    call_id: str | None
    content: Callable[[], object]
    """What identifies the call, beside its id."""
    saved: SavedValue
    control_flow: tuple[type[BaseException], ...]
    seen: Callable[[str], bool]
    outer: Scope | None
    reserve: float
    harmless: bool
    """Whether the tool is known to be safe to repeat."""
    started: bool = False
    held_back: NoResult | None = None

    def no_result(self, error: BaseException) -> NoResult:
        may_have_acted = self.started and not self.harmless
        if isinstance(error, OutcomeUnknown):
            return NoResult("unknown", messages.outcome_unknown(self.name))
        if isinstance(error, BreakerOpen | TooManyStrays):
            return NoResult("unavailable", messages.unavailable(self.name, error))
        if not isinstance(error, BudgetExceeded):
            cause = f"{type(error).__name__}: {error}".rstrip(".: ")
            return NoResult("failed", messages.failed(self.name, cause, may_have_acted))
        left = float("inf") if self.outer is None else self.outer.remaining
        kept = self.reserve if error.reason == "deadline" and only_reserve_left(left, self.reserve) else None
        return NoResult("timeout", messages.timed_out(self.name, error, kept, self.started, may_have_acted))

    def pack(self, missing: NoResult) -> object:
        return self.saved.pack((missing.reason, missing.text), ours=True)


class _Passing(BaseException):
    """Carries a framework's control flow past the step, which would take an ``Exception`` for a failure."""


class _Seen:
    """The ids of the calls that the model can see. Most calls never ask."""

    def __init__(self, test: Callable[[str], bool]) -> None:
        self._test = test

    def __contains__(self, call_id: object) -> bool:
        return self._test(str(call_id))


async def _run_tool(call: ToolCall) -> object:
    if call.held_back is not None:
        return call.pack(call.held_back)
    call.started = True
    loop, scope = running_loop(), current_scope()
    assert scope is not None and scope.call is not None
    try:
        value = await call.run()
    except TooManyStrays as error:
        return call.pack(call.no_result(error))
    except call.control_flow as signal:
        scope.call.not_performed()
        raise _Passing(signal) from None
    except loop.cancelled:
        # Only on asyncio can something that the tool awaits be cancelled while the tool's own task is not.
        if scope.expired or getattr(loop.current_task(), "cancelling", lambda: True)():
            raise
        cause = "something that it was waiting for was cancelled"
        return call.pack(NoResult("failed", messages.failed(call.name, cause, not call.harmless)))
    return call.saved.pack(value)


async def _tell_the_model(error: Exception, call: ToolCall) -> object:
    """The last fallback. Only errors that say nothing of the answer get here, and only after any retries."""
    found = list(leaves(error))
    if not call.harmless and not all(isinstance(leaf, _NO_RESULT) for leaf in found):
        raise error
    return call.pack(call.no_result(found[0]))


def _on_arguments(function: Callable[..., object]) -> Callable[[ToolCall], object]:
    return lambda call: function(**call.arguments)


def _as_fallback(function: Callable[..., object]) -> Callable[..., Awaitable[object]]:
    async def fallback(error: Exception, call: ToolCall) -> object:
        return call.saved.pack(await call_hook(function, error, **call.arguments))

    return fallback


class ToolCalls:
    """Makes each tool's step when it is first called."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._step = functools.lru_cache(_STEPS_KEPT)(self._make_step)
        self._variant = functools.lru_cache(_STEPS_KEPT)(self._make_variant)

    def _options(self, name: str, kind: Kind) -> StepOptions:
        policy = self._policy
        if kind == "step":
            if name in policy.tools:
                raise ValueError(f"tool {name!r} is already a step: give its options to @step, not to tools=")
            # The tool's own step has the span, the limits and the retries. This one keeps what the model was told.
            return {"name": f"{name} (call)", "idempotent": True, "attempts": 1, "span": False}
        options = policy.tools.get(name, policy.tool_defaults)
        if kind == "agent" and options.get("idempotent") is None:
            return options | {"idempotent": True, "attempts": 1}  # Its own effects are journaled one by one.
        return options

    def _make_step(self, name: str, kind: Kind) -> tuple[Any, StepOptions]:
        given = self._options(name, kind)
        options: Any = {"name": name, "isolate": "task", "key": lambda call: (call.call_id, call.content())}
        for option, value in given.items():
            if value is not None:
                options[option] = _on_arguments(value) if option in ("key", "size", "tenant", "features") else value  # type: ignore[arg-type]
        fallbacks = options.get("fallback", ())
        fallbacks = fallbacks if isinstance(fallbacks, list | tuple) else (fallbacks,)
        options["fallback"] = [*map(_as_fallback, fallbacks), _tell_the_model]
        return step(_run_tool, **options), given

    def _make_variant(self, name: str, kind: Kind, span: bool, reserve: float) -> tuple[Any, float, StepOptions]:
        base, given = self._step(name, kind)
        reserve = max(reserve, checks.seconds("reserve", given.get("reserve") or 0))
        variant = base.with_options(reserve=reserve, span=given.get("span", span))
        return variant, reserve, given

    def handles(self, name: str, kind: Kind, error: Exception) -> bool:
        if all(isinstance(leaf, _NO_RESULT + _ENDS_THE_RUN) for leaf in leaves(error)):
            return True
        options = self._options(name, kind)
        if kind != "function" or not (options.get("idempotent") or options.get("fallback")):
            return False
        given: Any = options.get("retry_on")
        rule = is_transient if given is None else retry_rule((given,) if isinstance(given, type) else given)
        return gave_no_answer(error, rule)

    async def call(self, call: ToolCall, span: bool) -> object:
        tool_step, call.reserve, given = self._variant(call.name, call.kind, span, call.reserve)
        if call.kind == "function":
            call.harmless = bool(given.get("idempotent"))
        account = parked.waiting_for(call.call_id)
        if account is not None and account.refuses_calls:
            call.held_back = NoResult("unavailable", messages.refused(call.name))
        elif call.call_id and (run := run_of(call.outer)):
            clear_waiting(str(call.call_id))
            if not call.harmless and not given.get("key") and _repeats_earlier_entry(call, run):
                call.held_back = NoResult("repeat", messages.not_repeated(call.name))
        try:
            packed = await tool_step(call)
        except _Passing as passing:
            signal = passing.args[0]
        except OutcomeUnknown as error:  # Its one fallback was used up in an earlier entry.
            return call.no_result(error)
        else:
            value = call.saved.unpack(packed)
            if not call.saved.is_ours(packed):
                return value
            if value[0] == "error":
                raise rebuild_error(value[1])
            return NoResult(*value)
        if call.call_id:
            mark_waiting(str(call.call_id), f"tool {call.name!r} is paused")
        raise signal


def _repeats_earlier_entry(call: ToolCall, run: RunContext) -> bool:
    """A resumed run whose conversation has changed gets new ids from the model, for what may be the same effects."""
    with suppress(CheckpointError):  # The step will say what cannot be fingerprinted.
        return run.repeats((call.name, call.content()), str(call.call_id), _Seen(call.seen))
    return False
