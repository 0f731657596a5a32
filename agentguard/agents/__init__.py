"""Guards an agent's loop, whatever runs it: tool calls, model calls, and what the model is told about time."""

from agentguard.agents.blocking import abandonable, in_thread
from agentguard.agents.forms import Form
from agentguard.agents.guard import AgentGuard
from agentguard.agents.options import GuardOptions
from agentguard.agents.streams import ModelStream
from agentguard.agents.tools import NoResult
from agentguard.agents.turns import Turn

__all__ = ["AgentGuard", "Form", "GuardOptions", "ModelStream", "NoResult", "Turn", "abandonable", "in_thread"]
