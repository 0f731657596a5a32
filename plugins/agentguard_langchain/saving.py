"""LangChain's messages and LangGraph's commands as plain values."""

from collections.abc import Sequence
from typing import Any

from langchain_core.documents import Document
from langchain_core.messages import BaseMessage, SystemMessage, message_to_dict, messages_from_dict
from langgraph.types import Command, Send
from pydantic_core import to_json

_TAG = "agentguard_langchain"


def lower(value: Any) -> Any:
    """Other classes stay as they are, for the store to keep exactly or refuse."""
    if isinstance(value, BaseMessage):
        data = message_to_dict(value)["data"]
        if "artifact" in data:
            data["artifact"] = lower(value.artifact)  # type: ignore[attr-defined]
        return {_TAG: "message", "type": value.type, "data": data}
    if isinstance(value, Document):
        return {
            _TAG: "document",
            **lower({"id": value.id, "page_content": value.page_content, "metadata": value.metadata}),
        }
    if isinstance(value, Command):
        return {
            _TAG: "command",
            **{name: lower(getattr(value, name)) for name in ("graph", "update", "resume", "goto")},
        }
    if isinstance(value, Send):
        return {_TAG: "send", "node": value.node, "arg": lower(value.arg)}
    if type(value) is dict:
        return {name: lower(item) for name, item in value.items()}
    return type(value)(map(lower, value)) if type(value) in (list, tuple) else value


def rebuild(value: Any) -> Any:
    if type(value) is not dict:
        return type(value)(map(rebuild, value)) if type(value) in (list, tuple) else value
    fields = {name: rebuild(item) for name, item in value.items()}
    match fields.pop(_TAG, None):
        case "message":
            return messages_from_dict([fields])[0]
        case "document":
            return Document(**fields)
        case "command":
            return Command(**fields)
        case "send":
            return Send(**fields)
    return fields


def conversation(messages: Sequence[BaseMessage]) -> bytes:
    """What the model reads, without the ids that LangGraph makes up each time."""
    read = [
        (message.type, message.content, getattr(message, "tool_calls", None), getattr(message, "tool_call_id", None))
        for message in messages
        if not isinstance(message, SystemMessage)
    ]
    return to_json(read, bytes_mode="base64", serialize_unknown=True)
