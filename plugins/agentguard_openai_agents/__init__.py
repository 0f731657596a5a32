"""Makes an OpenAI Agents SDK agent finish on time: ``Runner.run(guard(agent, reserve=10), ...)``."""

from agentguard import needs_extra

with needs_extra("openai-agents"):
    from agentguard_openai_agents.guarding import guard

__all__ = ["guard"]
