"""Guards an agent's loop, whatever runs it: tool calls, model calls, and what the model is told about time."""

from agentguard._agents.blocking import abandonable, in_thread
from agentguard._agents.guard import AgentGuard
from agentguard._agents.options import GuardOptions
from agentguard._agents.saving import Form
from agentguard._agents.streams import ModelStream
from agentguard._agents.tool_calls import NoResult
from agentguard._agents.turns import Turn

__all__ = ["AgentGuard", "Form", "GuardOptions", "ModelStream", "NoResult", "Turn", "abandonable", "in_thread"]
