"""LangChain's messages and LangGraph's commands as plain values."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from langchain_core.documents import Document
from langchain_core.messages import BaseMessage, SystemMessage, messages_from_dict
from langgraph.types import Command, Send
from pydantic_core import to_json

from agentguard.agents import if_it_can_be_saved, without_surrogates

_TAG = "agentguard_langchain"


def lower(value: Any) -> Any:
    """Other classes stay as they are, for the store to keep exactly or refuse."""
    if isinstance(value, BaseMessage):
        data = value.model_dump(exclude={"artifact"}, warnings=False)
        if (artifact := getattr(value, "artifact", None)) is not None:
            data["artifact"] = if_it_can_be_saved(lower(artifact), "a tool's artifact")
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
    with suppress(ValueError):
        return to_json(read, bytes_mode="base64", serialize_unknown=True)
    return to_json(without_surrogates(read), bytes_mode="base64", serialize_unknown=True)
