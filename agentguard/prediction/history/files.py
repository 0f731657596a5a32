"""Read history from a file."""

from agentguard._history.files.read import read_rows

__all__ = ["read_rows"]
