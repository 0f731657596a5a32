"""One call's path: replay, attempt, retry, hedge, fallback, record."""

from agentguard.steps.decorator import Step, options_of, step
from agentguard.steps.options import StepOptions
from agentguard.steps.transient import is_transient

__all__ = ["Step", "StepOptions", "is_transient", "options_of", "step"]
