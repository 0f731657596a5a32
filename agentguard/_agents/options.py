"""A guard's options, checked once."""

from collections.abc import Callable, Mapping
from math import inf
from typing import Any, TypedDict

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._budgets.scope import Scope
from agentguard._steps.decorator import step
from agentguard._steps.options import StepOptions

DEFAULT_RESERVE_SHARE = 0.25
MAX_DEFAULT_RESERVE = 60.0

_MODEL_OPTIONS = ("timeout", "idle", "attempts", "backoff", "retry_on", "breaker", "pool", "priority")


class GuardOptions(TypedDict, total=False):
    """The options of ``AgentGuard`` and of each plugin.

    Attributes:
        reserve: The time kept for the final answer. By default a quarter of the budget, and at most 60 seconds.
        tools: Step options by tool name, over ``tool_defaults``.
        tool_defaults: Step options for every tool.
        model: ``timeout``, ``idle``, ``attempts``, ``backoff``, ``retry_on``, ``breaker``, ``pool`` and ``priority``
            for requests. Each model has its own breaker and its own learned limit.
        backup: A model, or a list of them, to ask when the first is overloaded, unreachable or unusually slow.
        on_late: Called with the error and the messages when the model is late, behind an open breaker or
            unaffordable. It returns the answer, or None to raise the error.
    """

    reserve: Seconds | None
    tools: Mapping[str, StepOptions] | None
    tool_defaults: StepOptions | None
    model: StepOptions | None
    backup: object
    on_late: Callable[[Any, Any], object] | None


class Policy:
    def __init__(self, options: GuardOptions) -> None:
        if unknown := options.keys() - GuardOptions.__optional_keys__:
            known = ", ".join(GuardOptions.__annotations__)
            raise TypeError(f"a guard has no option {min(unknown)!r}; its options are {known}")
        reserve = options.get("reserve")
        self._reserve = None if reserve is None else checks.seconds("reserve", reserve)
        if self._reserve == inf:
            raise ValueError("reserve must be finite")
        self.tool_defaults = _tool_options("tool_defaults", _mapping("tool_defaults", options.get("tool_defaults")))
        self.tools = {
            checks.text("each name in tools", name): _tool_options(
                f"tools[{name!r}]", self.tool_defaults | _mapping(f"tools[{name!r}]", given)
            )
            for name, given in _mapping("tools", options.get("tools")).items()
        }
        model = _mapping("model", options.get("model"))
        if unknown := model.keys() - _MODEL_OPTIONS:
            raise TypeError(f"model has no option {min(unknown)!r}; its options are {', '.join(_MODEL_OPTIONS)}")
        self.model = _step_options("model", {"idempotent": True, **model}) if model else StepOptions()
        backup = options.get("backup")
        self.backups = list(backup) if isinstance(backup, list | tuple) else [] if backup is None else [backup]
        if any(each is None or isinstance(each, bool | int | float) for each in self.backups):
            raise TypeError(f"backup must be a model or a list of models, not {backup!r}")
        self.on_late = options.get("on_late")
        if self.on_late is not None:
            checks.function("on_late", self.on_late)

    def reserve_in(self, budget: Scope | None) -> float:
        """The seconds kept for the answer, by an agent that runs inside ``budget``."""
        if budget is None or budget.deadline == inf:
            return 0.0
        if self._reserve is not None:
            return self._reserve
        # Rounded, so that runs with about the same limit share their steps.
        return float(f"{min(budget.limiting_scope().limit * DEFAULT_RESERVE_SHARE, MAX_DEFAULT_RESERVE):.2g}")


def _mapping(option: str, value: object) -> Any:
    if value is not None and not isinstance(value, Mapping):
        raise TypeError(f"{option} must be a dict, not {type(value).__name__}")
    return dict(value or {})


def _tool_options(option: str, options: Any) -> StepOptions:
    for refused in ("name", "isolate", "stall", "first_item"):
        if refused in options:
            raise TypeError(f"{option} cannot set {refused}: put @step({refused}=...) on the tool's function")
    return _step_options(option, options)


def _step_options(option: str, options: Any) -> StepOptions:
    try:
        step(**options)
    except (TypeError, ValueError) as error:
        raise type(error)(f"in {option}, {error}") from None
    checked: StepOptions = options
    return checked
