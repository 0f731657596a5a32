"""Temporal activities that finish ahead of their timeouts, and whose retries go on where the last attempt stopped."""

from agentguard import needs_extra

with needs_extra("temporal"):
    from agentguard_temporal.guard import Guard, current_run_id

__all__ = ["Guard", "current_run_id"]
