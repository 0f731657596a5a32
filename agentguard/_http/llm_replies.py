"""Reads the usage out of a model's reply, whole or streamed, as its bytes pass."""

import json
import re
from typing import Any

from agentguard._base.error_facts import attribute

_EVENT_END = re.compile(rb"\r?\n\r?\n")
_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class ReplyReader:
    """Feed it the decoded body. Once ``complete``, ``reply`` has the model and the final usage, if it was sent."""

    def __init__(self, *, streamed: bool, hide_usage: bool) -> None:
        self.reply: dict[str, Any] = {}
        self.complete = False
        self._streamed, self._hide_usage = streamed, hide_usage and streamed
        self._unread = bytearray()
        self._was_cut = self._calls_tools = False

    @property
    def cut_a_tool_call(self) -> bool:
        """Whether it reached its output limit after beginning to call tools."""
        return self._was_cut and self._calls_tools

    def feed(self, chunk: bytes) -> bytes:
        """Returns what the caller should get in the chunk's place."""
        if self._streamed and not self._unread and chunk.endswith(b"\n\n") and not _is_notable(chunk):
            return chunk
        searched = max(0, len(self._unread) - 3)
        self._unread += chunk
        if not self._streamed:
            return chunk
        shown, start = [], 0
        for end in [match.end() for match in _EVENT_END.finditer(self._unread, searched)]:
            event, start = bytes(self._unread[start:end]), end
            if not (_is_notable(event) and self._read_event(event)):
                shown.append(event)
        del self._unread[:start]
        return b"".join(shown) if self._hide_usage else chunk

    def finish(self) -> bytes:
        """The body has ended. Returns what was held back."""
        rest, self._unread = bytes(self._unread), bytearray()
        if self._streamed:
            hidden = self._read_event(rest)
            self.complete = self.complete or "choices" in self.reply
            return rest if self._hide_usage and not hidden else b""
        self.reply, self.complete = _decode(rest), True
        self._note_ending(self.reply)
        return b""

    def _read_event(self, event: bytes) -> bool:
        """Returns whether it carries nothing but a chat stream's usage."""
        data = b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:"))
        fields = _decode(data)
        kind, usage = fields.get("type"), fields.get("usage")
        if data.strip() == b"[DONE]":
            self.complete = True
        elif kind in _LAST_EVENTS and isinstance(fields.get("response"), dict):
            self.reply, self.complete = fields["response"], True
            self._note_ending(self.reply)
        elif kind == "message_start" and isinstance(fields.get("message"), dict):
            self.reply = fields["message"]
        elif kind == "content_block_start":
            self._note_ending({"content": [fields.get("content_block")]})
        elif kind == "message_delta" and isinstance(usage, dict):
            totals = {name: count for name, count in usage.items() if count is not None}
            self.reply["usage"] = {**(self.reply.get("usage") or {}), **totals}
            self.complete = attribute(fields, "delta", "stop_reason") is not None
            self._note_ending(fields.get("delta"))
        elif kind is None:
            self._note_ending(fields)
            if isinstance(usage, dict):
                self.reply = {"choices": [], **fields}
                self.complete = not fields.get("choices")
                return self.complete
        return False

    def _note_ending(self, reply: object) -> None:
        choices = _items(reply, "choices")
        reasons = [attribute(reply, "stop_reason"), attribute(reply, "incomplete_details", "reason")]
        reasons += [attribute(choice, "finish_reason") for choice in choices]
        self._was_cut |= any(reason in ("length", "max_tokens", "max_output_tokens") for reason in reasons)
        kinds = [attribute(part, "type") for part in _items(reply, "content") + _items(reply, "output")]
        self._calls_tools |= any(kind in ("tool_use", "function_call", "custom_tool_call") for kind in kinds) or any(
            attribute(choice, part, "tool_calls") for choice in choices for part in ("message", "delta")
        )


def _is_notable(events: bytes) -> bool:
    """Most events are a word of text, and are not worth decoding."""
    return b'_tokens"' in events or b'"tool_' in events or b'"length"' in events or b"[DONE]" in events


def _items(reply: object, name: str) -> list[object]:
    items = attribute(reply, name)
    return items if isinstance(items, list) else []


def _decode(data: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError):
        return {}
    return fields if isinstance(fields, dict) else {}
