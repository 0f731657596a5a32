"""``Turn``: what to put in one request to a model."""

from collections.abc import Callable
from typing import Any

from agentguard._spend import Usage

SLACK = 0.02
"""Timers may fire a little early, and no tool is worth starting with less than this."""


def only_reserve_left(left: float, reserve: float) -> bool:
    return left <= reserve + SLACK


class Turn:
    """What to put in one request to a model. The guard makes one for each request, and gives it to ``ask``.

    Args:
        final: Whether this is the last turn.
        note: What the model is told.

    Attributes:
        final: Whether this is the last turn. Send the same tools as before, and forbid calling them.
        note: What is left of the time and of the caps, or None with no limit. ``messages`` holds it already.
        model: The model to ask: the first one, or a backup.
        instructions: The instructions to send. In a resumed run, they are those that the conversation began with.
        max_output: The output limit to send. It is None unless a cap applies, or the caller set one.
        capped: Whether a cap applies. Ask for a stream's usage then, or the request counts at its worst case.
        usage: What ``report`` was told.
        cut: Whether ``report`` was told that the reply ended at its output limit.
    """

    def __init__(self, final: bool, note: str | None) -> None:
        self.final = final
        self.note = note
        self.model: Any = None
        self.instructions: Any = None
        self.max_output: int | None = None
        self.capped = False
        self.usage: Usage | None = None
        self.cut = False
        self._messages: Callable[[], list[Any]] = list
        self._on_progress: Callable[[str], bool] = lambda text: True

    def __repr__(self) -> str:
        return f"<Turn final={self.final} note={self.note!r}>"

    @property
    def messages(self) -> list[Any]:
        """The messages to send: the conversation, with the note at the end of its newest tool result."""
        return self._messages()

    def progress(self, text: str = "") -> bool:
        """Say that a piece of a streamed reply has arrived. It may be called from any thread.

        From then on no other request is made or counts, ``idle`` starts over, and the text so far is the partial
        result.

        Args:
            text: The piece's text, if it has any.

        Returns:
            Whether to show the piece. It is false if another request has begun to answer.
        """
        return self._on_progress(text)

    def report(self, usage: object, *, cut: bool = False) -> None:
        """Say what the request used. This is needed only if the reply that ``ask`` returns does not hold its usage.

        Args:
            usage: A ``Usage``, or a whole response of OpenAI's or Anthropic's API, as a dict or an SDK object.
            cut: Whether the reply ended at its output limit.
        """
        self.usage = usage if isinstance(usage, Usage) else Usage.from_reply(usage)
        self.cut = cut

    def bind(self, messages: Callable[[], list[Any]], on_progress: Callable[[str], bool]) -> None:
        """Tie the turn to its request. The guard calls this.

        Args:
            messages: Gives ``messages``.
            on_progress: Does the work of ``progress``.
        """
        self._messages, self._on_progress = messages, on_progress
