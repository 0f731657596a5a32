"""A LangChain middleware that makes an agent finish on time: ``create_agent(..., middleware=[Guard(reserve=10)])``."""

from agentguard import needs_extra

with needs_extra("langchain"):
    from agentguard_langchain.middleware import Guard

__all__ = ["Guard"]
