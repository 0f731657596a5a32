"""The end of a conversation: the last reply and the tool results since, which are all that the guard may reword."""

from collections.abc import Iterable, Sequence
from typing import Any

from agentguard._agents import messages
from agentguard._agents.conversations import Conversation, Edits, MessageView

AnyConversation = Conversation[Any, Any]


def link_of(reply: Sequence[MessageView]) -> str | None:
    """What ties a model call to the next one of its conversation: the reply's first call id, or else its text."""
    calls = (call for view in reply for call in view.calls)
    return next(calls, None) or "".join(view.text for view in reply) or None


class NewResults:
    def __init__(self, conversation: AnyConversation) -> None:
        self._conversation = conversation
        since: list[MessageView] = []
        reply: list[MessageView] = []
        for view in map(conversation.view, reversed(conversation.messages)):
            if view.from_model:
                reply.insert(0, view)
            elif reply:
                break
            else:
                since.insert(0, view)
        self.link = link_of(reply)
        self.answered = [call_id for view in since for call_id in view.results]
        """The ids of the calls that have a result."""
        texts = {call_id: text for view in since for call_id, text in view.results.items() if text is not None}
        self._noted = {
            call_id: bare for call_id, text in texts.items() if (bare := messages.without_note(text)) is not text
        }
        # Results that have a note have been in an answered request.
        self._texts = {} if self._noted else texts
        # Otherwise the newest result ended an earlier turn of a chat, and may be that turn's output.
        self._takes_note = bool(since and since[-1].results)

    def without_note(self) -> Sequence[Any]:
        """The messages as they were before any request with these results, which identifies all such requests."""
        conversation = self._conversation
        if not self._noted:
            return conversation.messages
        bare = list(conversation.messages)
        for position in reversed(range(len(bare))):
            if (view := conversation.view(bare[position])).from_model:
                break
            if texts := {call_id: self._noted[call_id] for call_id in view.results if call_id in self._noted}:
                bare[position] = conversation.with_results(bare[position], texts)
        return bare

    def sizes(self) -> dict[str, int]:
        """The bytes of each result that may be shortened."""
        return {call_id: len(_encoded(text)) for call_id, text in self._texts.items()}

    def edits(self, note: str | None, most_bytes: int | None = None) -> Edits:
        """Add ``note`` to the newest result, and cut each one to ``most_bytes``."""
        edits: dict[str, tuple[int | None, str]] = {}
        for call_id, text in () if most_bytes is None else self._texts.items():
            kept = len(_encoded(text)[:most_bytes].decode(errors="ignore"))
            if len(marker := messages.shortened(len(text) - kept)) < len(_encoded(text[kept:])):
                edits[call_id] = kept, marker
        if note is not None and self._takes_note and self._texts:
            newest = next(reversed(self._texts))
            length, added = edits.get(newest, (None, ""))
            edits[newest] = length, added + messages.as_suffix(note)
        return edits


def _encoded(text: str) -> bytes:
    return text.encode(errors="replace")


def call_ids(conversation: AnyConversation, among: Iterable[object]) -> list[str]:
    return [call_id for view in map(conversation.view, among) for call_id in view.calls]
