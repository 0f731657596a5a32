"""Celery tasks that continue their caller's budget and trace, and resume when they are delivered again."""

from agentguard import needs_extra

with needs_extra("celery"):
    from agentguard_celery.guard import Guard
    from agentguard_celery.messages import RemoteError

__all__ = ["Guard", "RemoteError"]
