"""A pydantic-ai capability that makes an agent finish on time: ``Agent(..., capabilities=[Guard(reserve=10)])``."""

from agentguard import needs_extra

with needs_extra("pydantic-ai"):
    from agentguard_pydantic_ai.capability import Guard

__all__ = ["Guard"]
