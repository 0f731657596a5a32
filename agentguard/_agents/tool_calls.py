"""A tool call as a step, and what the model gets in place of a result."""

import functools
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from agentguard._agents import failures, messages
from agentguard._agents.options import Policy
from agentguard._agents.saving import Keeper
from agentguard._agents.turns import only_reserve_left
from agentguard._base import checks
from agentguard._base.errors import BreakerOpen, BudgetExceeded, CheckpointError, OutcomeUnknown, TooManyStrays, leaves
from agentguard._budgets.scope import Scope, current_scope
from agentguard._steps.attempt import Attempt
from agentguard._steps.decorator import step
from agentguard._steps.options import StepOptions
from agentguard._steps.plain import call_hook

Kind = Literal["function", "step", "agent"]

_NO_RESULT = (BudgetExceeded, OutcomeUnknown, BreakerOpen, TooManyStrays)
_STEPS_KEPT = 1024


@dataclass(frozen=True, slots=True)
class NoResult:
    """Stands for a tool's result when there is none. Give the model its ``text``, which is also its ``str``."""

    reason: Literal["timeout", "unknown", "repeat", "unavailable"]
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(slots=True)
class ToolCall:
    name: str
    kind: Kind
    arguments: Mapping[str, Any]
    run: Callable[[], Awaitable[Any]]
    call_id: str | None
    content: Callable[[], object]
    """What identifies the call, beside its id."""
    keeper: Keeper
    control_flow: tuple[type[BaseException], ...]
    outer: Scope | None
    reserve: float
    harmless: bool
    """Whether the tool is known to be safe to repeat."""
    started: bool = False
    repeats: bool = False

    def no_result(self, error: BaseException) -> NoResult:
        if isinstance(error, OutcomeUnknown):
            # With no time in it, as it may be given again in a later session and must then read the same.
            return NoResult("unknown", messages.outcome_unknown(self.name))
        left = float("inf") if self.outer is None else self.outer.remaining
        if not isinstance(error, BudgetExceeded):
            assert isinstance(error, Exception)
            return NoResult("unavailable", messages.with_time_left(messages.unavailable(self.name, error), left))
        kept = self.reserve if error.reason == "deadline" and only_reserve_left(left, self.reserve) else None
        text = messages.timed_out(self.name, error, kept, self.started, self.started and not self.harmless)
        return NoResult("timeout", messages.with_time_left(text, left))

    def pack_no_result(self, error: BaseException) -> object:
        missing = self.no_result(error)
        return self.keeper.pack((missing.reason, missing.text), ours=True)


class _Passing(BaseException):
    """Carries a framework's control flow past the step, which would take an ``Exception`` for a failure."""


async def _run_tool(call: ToolCall) -> object:
    if call.repeats:
        return call.keeper.pack(("repeat", messages.not_repeated(call.name)), ours=True)
    call.started = True
    try:
        value = await call.run()
    except TooManyStrays as error:
        return call.pack_no_result(error)
    except call.control_flow as signal:
        _may_run_again()
        if call.kind == "step":
            _own_step_may_run_again()
        raise _Passing(signal) from None
    except Exception as error:
        _replay_if_the_model_hears_of(error, call)
        raise
    return call.keeper.pack(value)


def _repeats_earlier_session(call: ToolCall) -> bool:
    """A resumed run whose conversation has changed gets new ids from the model, for what may be the same effects."""
    branch = call.outer and call.outer.call and call.outer.call.branch
    if branch and call.call_id is not None:
        with suppress(CheckpointError):  # The step will say what cannot be fingerprinted.
            return bool(branch.repeats((call.name, call.content()), str(call.call_id)))
    return False


def _may_run_again() -> None:
    """Has the effect of ``NotPerformed``, while the tool's own exception goes on its way."""
    scope = current_scope()
    if scope is not None and isinstance(scope.call, Attempt):
        scope.call.performed = False


def _own_step_may_run_again() -> None:
    """A tool that is a step knows nothing of control flow, and has taken the pause for an unknown outcome."""
    scope = current_scope()
    if scope is None or not isinstance(scope.call, Attempt) or (entry := scope.call.entry) is None:
        return
    journal = entry.journal
    for call in list(journal.state.unsettled):
        if (effect := journal.state.effects.get(call)) and effect.ancestors[-1:] == (entry.key,):
            journal.clear(call, effect)


def _replay_if_the_model_hears_of(error: Exception, call: ToolCall) -> None:
    """The caller may turn the error into a message and go on. If it ends the agent instead, it is no result."""
    scope = current_scope()
    if scope is not None and isinstance(scope.call, Attempt) and (entry := scope.call.entry) is not None:
        entry.settle_if_acted_on(call.keeper.pack(("error", failures.describe(error)), ours=True))


async def _tell_the_model(error: Exception, call: ToolCall) -> object:
    found = list(leaves(error))
    if not all(isinstance(leaf, _NO_RESULT) for leaf in found):
        raise error
    return call.pack_no_result(found[0])


def _on_arguments(function: Callable[..., Any]) -> Callable[[ToolCall], Any]:
    return lambda call: function(**call.arguments)


def _as_fallback(function: Callable[..., Any]) -> Callable[..., Awaitable[object]]:
    async def fallback(error: Exception, call: ToolCall) -> object:
        return call.keeper.pack(await call_hook(function, error, **call.arguments))

    return fallback


class ToolSteps:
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

    async def call(self, call: ToolCall, span: bool) -> Any:
        tool_step, call.reserve, given = self._variant(call.name, call.kind, span, call.reserve)
        if call.kind == "function":
            call.harmless = bool(given.get("idempotent"))
        if not call.harmless and not given.get("key"):
            call.repeats = _repeats_earlier_session(call)
        try:
            packed = await tool_step(call)
        except _Passing as passing:
            signal = passing.args[0]
        except OutcomeUnknown as error:  # Its one fallback was used up in an earlier session.
            return call.no_result(error)
        else:
            value, ours = call.keeper.unpack(packed)
            if ours and value[0] == "error":
                raise failures.rebuild(value[1])
            return NoResult(*value) if ours else value
        raise signal
