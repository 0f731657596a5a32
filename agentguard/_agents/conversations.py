"""``Conversation``: one model call in a framework's own terms. Each plugin has a subclass, and so has the own loop."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from agentguard._agents.models import ModelInfo
from agentguard._agents.saving import AS_IT_IS, Form
from agentguard._agents.turns import Turn
from agentguard._spend import Usage

Message = TypeVar("Message")
Reply = TypeVar("Reply")

Edits = Mapping[str, Sequence[Any]]
"""What the guard did to tool results. By call id: how many characters it kept (None for all), and what it added."""


@dataclass(frozen=True, slots=True)
class MessageView:
    """What the guard needs to know of one message.

    Attributes:
        from_model: Whether it is the model's reply, or a part of one.
        text: The text of such a reply.
        calls: The ids of the tool calls in it.
        results: The text of each tool result in it, by call id. None for a result that must not be reworded.
    """

    from_model: bool = False
    text: str = ""
    calls: Sequence[str] = ()
    results: Mapping[str, str | None] = field(default_factory=dict)


class Conversation(ABC, Generic[Message, Reply]):
    """One model call in a framework's own terms. A plugin subclasses it, and gives it to ``AgentGuard.reply_to``.

    Attributes:
        messages: The conversation so far, as the model has seen it.
        model: The first model, in the framework's own form. A backup has the same form.
        instructions: The instructions, as plain values.
        tools: The tools, output schemas and whatever else is sent beside the messages and the instructions.
        may_call_tools: False if the model has no tool that would lead to another turn.
        form: How a reply is saved.
        held_by_server: Whether the provider holds the history. No backup is then asked.
        has_hosted_tools: Whether the provider runs tools itself.
        may_race: Whether a second request may be sent while one is open.
        next_model: The model that the framework itself will try if this call fails. ``on_late`` and the guard's
            backups then wait for that call.
        spans_budgets: Whether the agent may go on after the budget around this call has ended.
        first: A turn that the first request has been built for already.
        shown: The text that has been streamed so far.
    """

    messages: Sequence[Message]
    model: Any = None
    instructions: Any = None
    tools: Sequence[object] = ()
    may_call_tools = True
    form: Form = AS_IT_IS
    held_by_server = False
    has_hosted_tools = False
    may_race = True
    next_model: Any = None
    spans_budgets = False
    first: Turn | None = None
    shown = ""

    @abstractmethod
    async def ask(self, turn: Turn) -> Reply:
        """Send one request as ``turn`` says, and tell ``turn.report`` what it used."""

    @abstractmethod
    def describe(self, model: Any) -> ModelInfo:
        """Describe ``model``, which is the first one or a backup."""

    @abstractmethod
    def key(self, messages: Sequence[Message]) -> object:
        """Return plain values that identify, in a run, a call with these ``messages``."""

    @abstractmethod
    def setup(self) -> object:
        """Return the instructions and the tools' names, which tell apart agents that are given the same messages."""

    @abstractmethod
    def view(self, message: Message) -> MessageView:
        """Read ``message``."""

    @abstractmethod
    def with_results(self, message: Message, texts: Mapping[str, str]) -> Message:
        """Return a copy of ``message`` whose tool results have these ``texts``, which are by call id."""

    @abstractmethod
    def as_messages(self, reply: Reply) -> Sequence[Message]:
        """Return the messages that ``reply`` adds to the conversation."""

    @abstractmethod
    def wants_tools(self, reply: Reply) -> bool | None:
        """Return whether ``reply`` calls a tool that leads to another turn, or None if that is not known."""

    @abstractmethod
    def late_reply(self, answer: Any) -> Reply:
        """Make a reply of the ``answer`` that ``on_late`` gave."""

    @abstractmethod
    async def keep(self, reply: Reply, edits: Edits) -> None:
        """Make the ``edits`` that ``reply`` was given part of the history, so that later requests repeat them."""

    def agent(self) -> object:
        """Return what stays the same while only the instructions' wording changes, such as the tools' names."""
        return None

    def plain(self, piece: object) -> object:
        """Return what the model reads of ``piece``, a message or one of ``tools``, so that it can be measured."""
        return piece

    def history(self) -> object:
        """Return the messages to give to ``on_late``."""
        return self.messages

    def with_usage(self, reply: Reply, others: Sequence[Usage | None]) -> Reply:
        """Return ``reply``, counting also the ``others``: requests whose replies were dropped, or never arrived."""
        return reply

    def edited(self, messages: Sequence[Message], edits: Edits) -> list[Message]:
        """Return ``messages`` with ``edits`` made. Those that need no change are the same objects."""
        changed, waiting = list(messages), set(edits)
        for position in reversed(range(len(changed) if waiting else 0)):
            texts = {}
            for call_id, text in self.view(changed[position]).results.items():
                if call_id in waiting and text is not None:
                    waiting.remove(call_id)
                    kept, added = edits[call_id]
                    if not text.endswith(added):
                        texts[call_id] = text[:kept] + added
            if texts:
                changed[position] = self.with_results(changed[position], texts)
            if not waiting:
                break
        return changed

    def restored(self, messages: Sequence[Message], edits_of: Callable[[Message], Edits | None]) -> list[Message]:
        """Return ``messages`` as the model saw them. ``edits_of`` gives the edits that ``keep`` put on a reply."""
        seen: list[Message] = []
        start = 0
        for message in messages:
            if edits := edits_of(message):
                seen[start:] = self.edited(seen[start:], edits)
                start = len(seen)
            seen.append(message)
        return seen

    def not_yet_shown(self, answer: str) -> str:
        """Return ``answer`` without the text that has been streamed, which ``on_late`` may have included."""
        if answer.startswith(self.shown):
            return answer[len(self.shown) :]
        return re.sub(rf"(?<!\w){re.escape(self.shown.strip())}(?!\w)", "", answer, count=1)


def text_of(content: object) -> str:
    """Read the text of a message's content.

    Args:
        content: A string, or a list of strings and of blocks such as ``{"type": "text", "text": ...}``.
    """
    if isinstance(content, str):
        return content
    return "".join(_block_text(block) or "" for block in content) if isinstance(content, list | tuple) else ""


def with_text(content: object, text: str, block: Mapping[str, str]) -> object:
    """Change the text of a message's content, keeping its other blocks.

    Args:
        content: As for ``text_of``.
        text: The new text.
        block: The other fields of a text block, such as ``{"type": "text"}``.
    """
    if not isinstance(content, list | tuple):
        return text
    before = text_of(content)
    if text.startswith(before):
        return [*content, {**block, "text": text[len(before) :]}]
    if text_of(content[:-1]) == text:
        return list(content[:-1])
    return [*(each for each in content if _block_text(each) is None), {**block, "text": text}]


def _block_text(block: object) -> str | None:
    text = block.get("text") if isinstance(block, dict) else getattr(block, "text", block)
    return text if isinstance(text, str) else None
