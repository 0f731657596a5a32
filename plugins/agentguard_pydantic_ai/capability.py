"""``Guard``."""

from typing import Any, Unpack

from pydantic_ai.capabilities import AbstractCapability, CapabilityOrdering
from pydantic_ai.models import Model
from pydantic_ai.toolsets import AbstractToolset

from agentguard.agents import AgentGuard, GuardOptions
from agentguard_pydantic_ai.models import GuardedModel
from agentguard_pydantic_ai.tools import GuardedToolset


class Guard(AbstractCapability[Any]):
    """Holds the agent to the current budget, keeping ``reserve`` for its answer, and journals it in the current run."""

    def __init__(self, **options: Unpack[GuardOptions]) -> None:
        self._guard = AgentGuard(**options)

    def get_ordering(self) -> CapabilityOrdering:
        # Next to the real calls, so that other capabilities see a replayed or late one like any other.
        return CapabilityOrdering(position="innermost")

    def get_wrapper_model(self, model: Model) -> Model:
        return GuardedModel(model, self._guard)

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return GuardedToolset(toolset, self._guard)
