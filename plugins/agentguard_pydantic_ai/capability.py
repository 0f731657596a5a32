"""``Guard``."""

import copy
from typing import Any, Self, Unpack

from pydantic_ai import AgentRunResult, DeferredToolRequests, RunContext
from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering, ModelFallback, WrapRunHandler
from pydantic_ai.models import Model, infer_model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.toolsets import AbstractToolset
from pydantic_ai.usage import RunUsage

from agentguard.agents import AgentGuard, GuardOptions
from agentguard.runs import mark_waiting
from agentguard_pydantic_ai.models import GuardedModel
from agentguard_pydantic_ai.tools import GuardedToolset


class Guard(AbstractCapability[Any]):
    """Holds a pydantic-ai agent to the current budget and its caps, and saves its calls in the current run.

    Args:
        **options: See ``agentguard.agents.GuardOptions``. A ``backup`` is a ``Model``, or a name such as
            ``"openai:gpt-5"``.
    """

    _totals: RunUsage | None = None
    _root: AbstractCapability[Any] | None = None

    def __init__(self, **options: Unpack[GuardOptions]) -> None:
        self._guard = AgentGuard(**options)
        self._guard.convert_backups(_as_model)

    async def for_run(self, ctx: RunContext[Any]) -> Self:
        return copy.copy(self)

    def get_ordering(self) -> CapabilityOrdering:
        # Next to the real calls, so that other capabilities see a replayed or late one like any other.
        return CapabilityOrdering(position="innermost")

    async def wrap_run(self, ctx: RunContext[Any], *, handler: WrapRunHandler) -> AgentRunResult[Any]:
        """pydantic-ai calls this around each run.

        Args:
            ctx: The run's context.
            handler: Runs the agent.
        """
        self._totals, self._root = ctx.usage, ctx.root_capability
        with self._guard.one_agent():
            result = await handler()
        if isinstance(waiting := result.output, DeferredToolRequests):
            for calls, what in ((waiting.approvals, "approval"), (waiting.calls, "the result")):
                for call in calls:
                    mark_waiting(call.tool_call_id, f"waiting for {what} of tool {call.tool_name!r}")
        return result

    def get_wrapper_model(self, model: Model) -> Model:
        return self._guarded(model, model.model_name, self._fallback_after(model))

    def _guarded(self, model: Model, name: str, next_model: Model | None) -> Model:
        if not isinstance(model, FallbackModel):
            return GuardedModel(model, self._guard, self._totals, name, next_model)
        # Each of its models has limits, a breaker and a price of its own.
        chain = copy.copy(model)
        following = [*model.models[1:], next_model]
        chain.models = [self._guarded(each, name, after) for each, after in zip(model.models, following, strict=True)]
        return chain

    def _fallback_after(self, model: Model) -> Model | None:
        found: list[AbstractCapability[Any]] = []
        if self._root is not None:
            self._root.apply(found.append)
        models = [each for capability in found if isinstance(capability, ModelFallback) for each in capability.models]
        tried = [n for n, each in enumerate(models, 1) if each is model or each == model.model_id]
        following = models[max(tried, default=0) :]
        return infer_model(following[0]) if following else None

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return GuardedToolset(toolset, self._guard)


def _as_model(backup: object) -> Model:
    if not isinstance(backup, Model | str):
        raise TypeError(f"backup must be a pydantic-ai model or a model's name, not {type(backup).__name__}")
    return infer_model(backup)
