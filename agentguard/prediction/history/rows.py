"""One attempt, as history remembers it."""

from agentguard._history.rows import HistoryRow

__all__ = ["HistoryRow"]
