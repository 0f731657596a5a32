"""An upper bound on a request's input tokens: those of the last exchange, and one for each new byte."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from agentguard._agents.new_results import AnyConversation

PER_MESSAGE = 48
PER_CALL = 128
"""Tokens that a provider puts around a message and around a tool call."""
PER_CONVERSATION = 600
"""Providers add instructions of their own on how to call tools."""
_MAX_DEPTH = 100

_MEDIA = ("image", "audio", "video", "file", "document", "binary", "screenshot")
_MEDIA_TYPES = {form.format(kind) for kind in _MEDIA for form in ("{}", "input_{}", "{}_url", "{}-url", "computer_{}")}


class Size(NamedTuple):
    tokens: int
    has_media: bool


def size_of(pieces: Iterable[object]) -> Size:
    """The bytes of plain values, or of objects' fields. Media is not billed by its bytes, so it is left out."""
    total, has_media = 0, False
    waiting = [(piece, 0) for piece in pieces]
    while waiting:
        value, depth = waiting.pop()
        total += 2
        if isinstance(value, str):
            total += len(value) if value.isascii() else len(value.encode(errors="replace"))
        elif isinstance(value, bytes) or _is_media(value):
            has_media = True
        elif depth < _MAX_DEPTH and (inside := _inside(value)) is not None:
            waiting += [(each, depth + 1) for each in inside]
        elif value is not None:
            total += len(str(value).encode(errors="replace"))
    return Size(total, has_media)


def _is_media(value: object) -> bool:
    if not isinstance(value, dict) or not isinstance(kind := value.get("type"), str) or kind not in _MEDIA_TYPES:
        return False
    # A document that is given as text is billed as text.
    return not (isinstance(source := value.get("source"), dict) and source.get("type") in ("text", "content"))


def _inside(value: object) -> Iterable[object] | None:
    if isinstance(value, list | tuple):
        return value
    if not isinstance(value, dict):
        is_record = dataclasses.is_dataclass(value) or hasattr(value, "model_fields_set")
        if isinstance(value, type) or not is_record or not hasattr(value, "__dict__"):
            return None
        value = vars(value)
    return [each for field in value.items() if field[1] is not None for each in field]


class Exchange:
    """A request that was answered, and the tokens that it and its reply came to: 0 if that is not known."""

    def __init__(
        self, conversation: AnyConversation, sent: Iterable[object], instructions: object, tokens: int
    ) -> None:
        self.tokens = tokens
        self._setup = [instructions, *conversation.tools]
        # A hand-written loop may change its messages in place.
        self._messages = [dict(each) if type(each) is dict else each for each in sent]

    def is_continued_by(self, conversation: AnyConversation) -> bool:
        return list(conversation.messages[: len(self._messages)]) == self._messages

    def size_of_next(self, conversation: AnyConversation, instructions: object) -> Size:
        if not self.tokens:
            return size_of_first(conversation, instructions)
        setup = [piece for piece in (instructions, *conversation.tools) if piece not in self._setup]
        is_continued = self.is_continued_by(conversation)
        if is_continued:
            new = list(conversation.messages[len(self._messages) :])
        else:
            new = list(conversation.messages)
            for known in self._messages:
                if known in new:
                    new.remove(known)
        framing = PER_MESSAGE * len(new)
        while new and (view := conversation.view(new[0])).from_model:  # It was counted as output.
            framing += PER_CALL * len(view.calls)
            del new[0]
        added = size_of(map(conversation.plain, (*setup, *new)))
        size = Size(self.tokens + framing + added.tokens, added.has_media)
        if is_continued or conversation.held_by_server:
            return size
        return min(size, size_of_first(conversation, instructions))  # The application has dropped messages.


def size_of_first(conversation: AnyConversation, instructions: object) -> Size:
    size = size_of(map(conversation.plain, (instructions, *conversation.tools, *conversation.messages)))
    framing = PER_MESSAGE * len(conversation.messages) + PER_CONVERSATION * conversation.may_call_tools
    return Size(size.tokens + framing, size.has_media)
