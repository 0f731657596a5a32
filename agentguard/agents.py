"""Guards an agent's loop, whatever runs it: tool calls, model calls, and what the model is told.

A hand-written loop needs only ``AgentGuard``. Most of the other names are for writing a plugin.
"""

from agentguard._agents.blocking import abandonable, in_thread
from agentguard._agents.conversations import Conversation, Edits, MessageView, text_of, with_text
from agentguard._agents.guard import AgentGuard
from agentguard._agents.models import ModelInfo
from agentguard._agents.options import GuardOptions
from agentguard._agents.saving import Form, NotSaved, if_it_can_be_saved, without_surrogates
from agentguard._agents.streams import ModelStream
from agentguard._agents.tool_calls import NoResult
from agentguard._agents.turns import Turn
from agentguard._spend import Usage

__all__ = [
    "AgentGuard",
    "Conversation",
    "Edits",
    "Form",
    "GuardOptions",
    "MessageView",
    "ModelInfo",
    "ModelStream",
    "NoResult",
    "NotSaved",
    "Turn",
    "Usage",
    "abandonable",
    "if_it_can_be_saved",
    "in_thread",
    "text_of",
    "with_text",
    "without_surrogates",
]
