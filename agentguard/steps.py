"""What an adapter needs to know about steps: their options, and which errors they retry."""

from agentguard._steps.decorator import Step, options_of
from agentguard._steps.errors import is_transient
from agentguard._steps.options import StepOptions

__all__ = ["Step", "StepOptions", "is_transient", "options_of"]
