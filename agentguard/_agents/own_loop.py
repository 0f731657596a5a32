"""A model call of a hand-written loop, whose messages are in the form of the provider's own API."""

import copy
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from agentguard._agents.blocking import abandonable
from agentguard._agents.conversations import Conversation, Edits, MessageView, text_of, with_text
from agentguard._agents.models import ModelInfo
from agentguard._agents.saving import Form
from agentguard._agents.turns import Turn
from agentguard._base.error_facts import attribute
from agentguard._spend import Usage

_CUT = ("length", "max_tokens", "max_output_tokens")


class _Result(NamedTuple):
    """Where a tool result is in a message."""

    call_id: str
    holder: dict[str, Any]
    field: str
    text_block: Mapping[str, str]


def _blocks(message: object) -> Sequence[Any]:
    content = attribute(message, "content")
    return content if isinstance(content, list) else ()


def _results(message: object) -> list[_Result]:
    """Those of OpenAI's chat and responses APIs, of Anthropic's messages API and of Bedrock's Converse."""
    if not isinstance(message, dict):
        return []
    if message.get("role") == "tool":
        call_id = message.get("tool_call_id") or message.get("id") or ""
        return [_Result(str(call_id), message, "content", {"type": "text"})]
    if message.get("type") in ("function_call_output", "custom_tool_call_output"):
        return [_Result(str(message.get("call_id")), message, "output", {"type": "input_text"})]
    found = []
    for block in _blocks(message):
        if isinstance(block, dict) and block.get("type") == "tool_result":
            found.append(_Result(str(block.get("tool_use_id")), block, "content", {"type": "text"}))
        elif isinstance(block, dict) and isinstance(result := block.get("toolResult"), dict):
            found.append(_Result(str(result.get("toolUseId")), result, "content", {}))
    return found


def _calls(message: object) -> list[str]:
    ids = [attribute(call, "id") for call in _listed(attribute(message, "tool_calls"))]
    for block in _blocks(message):
        is_use = attribute(block, "type") == "tool_use"
        ids.append(attribute(block, "id") if is_use else attribute(block, "toolUse", "toolUseId"))
    if str(attribute(message, "type")).endswith("_call"):
        ids.append(attribute(message, "call_id"))
    return [str(each) for each in ids if each is not None]


def _listed(value: object) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else ()


def view(message: object) -> MessageView:
    kind = str(attribute(message, "type"))
    if attribute(message, "role") == "assistant" or kind == "reasoning" or kind.endswith("_call"):
        return MessageView(True, text_of(attribute(message, "content")), _calls(message))
    contents = {result.call_id: result.holder.get(result.field, "") for result in _results(message)}
    return MessageView(
        results={call: text_of(each) if isinstance(each, str | list) else None for call, each in contents.items()}
    )


def mentions(messages: object, call_id: str) -> bool:
    """Whether the model can see the call, also in messages of a form that is not known here."""
    views = [view(message) for message in _listed(messages)]
    if any(each.calls or each.results for each in views):
        return any(call_id in each.calls or call_id in each.results for each in views)
    return repr(call_id) in repr(messages)


@dataclass
class OwnLoop(Conversation[Any, Any]):
    send: Callable[[Turn], Awaitable[Any]]
    given: object
    given_key: Callable[[], object] | None
    given_setup: Callable[[], object] | None
    as_reply: Callable[[Any], Any] | None
    given_wants_tools: Callable[[Any], bool] | None
    max_output: int | None
    form: Form

    def __post_init__(self) -> None:
        self.messages = self.given if isinstance(self.given, list | tuple) else [self.given]
        self.spans_budgets = True

    async def ask(self, turn: Turn) -> Any:
        is_own_function = callable(turn.model) and turn.model is not self.model
        reply = await (abandonable(turn.model) if is_own_function else self.send)(turn)
        if turn.usage is None and (usage := Usage.from_reply(reply)) is not None:
            choice = next(iter(_listed(attribute(reply, "choices"))), None)
            why = attribute(choice, "finish_reason") or attribute(reply, "incomplete_details", "reason")
            turn.report(usage, cut=(why or attribute(reply, "stop_reason")) in _CUT)
        return reply

    def describe(self, model: object) -> ModelInfo:
        if not isinstance(model, ModelInfo):
            name = model if isinstance(model, str) else attribute(model, "name") or attribute(model, "__name__")
            model = ModelInfo(name if isinstance(name, str) else "" if model is None else type(model).__name__)
        return model if self.max_output is None else replace(model, max_output=self.max_output)

    def key(self, messages: Sequence[Any]) -> object:
        if self.given_key is not None:
            return self.given_key()
        return self.given if messages is self.messages else messages

    def setup(self) -> object:
        if self.given_setup is not None:
            return self.given_setup()
        return None if self.instructions is None and not self.tools else (self.instructions, self.agent())

    def agent(self) -> object:
        return [attribute(tool, "function", "name") or attribute(tool, "name") for tool in self.tools]

    def history(self) -> object:
        return self.given

    def view(self, message: object) -> MessageView:
        return view(message)

    def with_results(self, message: Any, texts: Mapping[str, str]) -> Any:
        changed = copy.deepcopy(message) if _blocks(message) else dict(message)
        for call_id, holder, field, text_block in _results(changed):
            if call_id in texts:
                holder[field] = with_text(holder.get(field), texts[call_id], text_block)
        return changed

    def as_messages(self, reply: Any) -> Sequence[Any]:
        if choices := _listed(attribute(reply, "choices")):
            return [attribute(choices[0], "message")]
        converse = attribute(reply, "output", "message")
        return _listed(reply) or _listed(attribute(reply, "output")) or [converse or reply]

    def wants_tools(self, reply: Any) -> bool | None:
        if self.given_wants_tools is not None:
            return bool(self.given_wants_tools(reply))
        views = [view(message) for message in self.as_messages(reply)]
        return any(each.calls for each in views) if any(each.from_model for each in views) else None

    def late_reply(self, answer: Any) -> Any:
        return answer if self.as_reply is None else self.as_reply(answer)

    async def keep(self, reply: Any, edits: Edits) -> None:
        # In the messages themselves, as the caller's list may have been put together for this call only.
        for before, after in zip(self.messages, self.edited(self.messages, edits), strict=True):
            if after is not before:
                before.update(after)
