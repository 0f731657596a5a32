"""Reads a request to OpenAI's or Anthropic's API: the most that it can cost, and how to limit its output."""

import json
import marshal
import re
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal
from urllib.parse import unquote

from agentguard._base.error_facts import attribute
from agentguard._spend import ModelRequest, Usage

Api = Literal["chat", "responses", "messages", "embeddings"]

_PATHS: dict[str, Api] = {
    "/completions": "chat",
    "/responses": "responses",
    "/messages": "messages",
    "/embeddings": "embeddings",
    # Claude on Bedrock and on Vertex
    "/invoke": "messages",
    "/invoke-with-response-stream": "messages",
    ":rawPredict": "messages",
    ":streamRawPredict": "messages",
}
_ENDINGS = tuple(_PATHS)
_MODEL_IN_PATH = re.compile(r"/models?/(.+)(/invoke|:(streamR|r)awPredict)")
_LIMIT_NAMES = ("max_completion_tokens", "max_output_tokens", "max_tokens")
_NOT_INPUT = {*_LIMIT_NAMES, "messages", "input", "stream", "stream_options", "metadata"}
_SERVER_SIDE = ("previous_response_id", "conversation", "web_search_options", "mcp_servers", "container", "audio")
_MEDIA = ("image", "image_url", "input_image", "input_audio", "file", "input_file", "document", "item_reference")
_SIGNATURES = ("signature", "content-digest", "digest", "content-md5", "x-amz-content-sha256")

TOOL_PREAMBLE = 800
"""Tokens of the provider's own instructions for using tools, which are in no request."""
FRAMING = 32
"""Tokens that the provider puts around each message."""
MEDIA_TOKENS = 2000
"""Held for an image or a file, whose bytes say nothing of its tokens."""
_REMEMBERED = 8192
_known_sizes: OrderedDict[int, Usage] = OrderedDict()
"""For the start of a conversation, by its hash: the usage of a request that began so."""


def api_of(path: str) -> Api | None:
    if not path.endswith(_ENDINGS):
        return None
    return next(api for ending, api in _PATHS.items() if path.endswith(ending))


def is_signed(headers: Mapping[str, str]) -> bool:
    return any(name.lower() in _SIGNATURES or value[:5] == "AWS4-" for name, value in headers.items())


class RequestBody:
    """The JSON of a model request."""

    def __init__(self, api: Api, model: str, content: bytes, fields: dict[str, Any]) -> None:
        self._api, self._model, self._content, self._fields = api, model, content, fields
        self._keys: list[int] = []
        self._has_media = False
        self.asked_for_usage = False
        """Whether the stream's usage chunk is ours, and not the caller's."""

    @classmethod
    def read(cls, api: Api, path: str, content: bytes) -> "RequestBody | None":
        """None if it is some other service's request."""
        try:
            fields = json.loads(content)
        except (ValueError, RecursionError):
            return None
        if not isinstance(fields, dict) or fields.keys().isdisjoint(("messages", "input", "prompt")):
            return None
        model = fields.get("model")
        if "anthropic_version" in fields and (match := _MODEL_IN_PATH.search(path)):
            model = unquote(match[1])
        return cls(api, model, content, fields) if isinstance(model, str) else None

    def describe(self, url: str, *, signed: bool) -> ModelRequest:
        fields = self._fields
        limits = [limit for name in _LIMIT_NAMES if (limit := _whole(fields.get(name)))]
        tools = fields.get("tools") if isinstance(fields.get("tools"), list) else None
        has_hosted_tools = any(attribute(tool, "type") not in (None, "function", "custom") for tool in tools or ())
        effort = fields.get("reasoning_effort") or attribute(fields, "reasoning", "effort")
        tier = fields.get("speed") or fields.get("service_tier")
        input_tokens = self._input_bound(url)
        return ModelRequest(
            self._model,
            input_tokens,
            0 if self._api == "embeddings" else min(limits, default=None),
            url=url,
            thinking_budget=_whole(attribute(fields, "thinking", "budget_tokens")),
            reasoning=effort not in (None, "none") or attribute(fields, "thinking", "type") == "adaptive",
            service_tier=tier if isinstance(tier, str) else None,
            long_cache=self._api == "messages" and b'"1h"' in self._content,
            unbounded=self._has_media or has_hosted_tools or any(fields.get(name) for name in _SERVER_SIDE),
            choices=_whole(fields.get("n")) or 1,
            fixed_output=signed,
        )

    def _input_bound(self, url: str) -> int:
        """What an earlier request of this conversation came to, and a token for each byte that is new since."""
        head = {name: value for name, value in self._fields.items() if name not in _NOT_INPUT}
        items = self._fields.get("messages", self._fields.get("input"))
        parts = [head, *items] if isinstance(items, list) else [head, items]
        digest, prefixes = hash(url), list[int]()
        for part in parts:
            # Version 2 of marshal gives equal bytes for equal values, many times faster than JSON.
            packed = marshal.dumps(part, 2)
            prefixes.append(digest := hash((digest, packed)))
        # A client moves its cache mark on from the last message, so the conversation is known without that one too.
        # A first message is no such case: what comes before it may begin many conversations.
        self._keys = prefixes[-2 if len(parts) > 3 and b"cache_control" in packed else -1 :]
        for count in range(len(parts), 1, -1):
            if (known := _known_sizes.get(prefixes[count - 1])) is not None:
                return known.input + (known.output + self._size(parts[count:]) if count < len(parts) else 0)
        return self._size(parts) + (TOOL_PREAMBLE if head.get("tools") else 0)

    def _size(self, parts: list[object]) -> int:
        media: list[object] = []
        text = json.dumps(_without_media(parts, media), ensure_ascii=False)
        self._has_media = bool(media)
        return len(text.encode(errors="surrogatepass")) + FRAMING * len(parts) + MEDIA_TOKENS * len(media)

    def remember(self, usage: Usage) -> None:
        _known_sizes.update(dict.fromkeys(self._keys, usage))
        with suppress(KeyError):
            while len(_known_sizes) > _REMEMBERED:
                _known_sizes.popitem(last=False)

    def limited(self, max_output: int) -> bytes | None:
        """The body with this output limit, asking for a stream's usage. None if it needs no change."""
        fields, changes = self._fields, dict[str, object]()
        if self._api == "embeddings":
            return None
        given = [name for name in _LIMIT_NAMES if _whole(fields.get(name))]
        for name in given or [self._limit_name()]:
            if not given or fields[name] > max_output:
                changes[name] = max_output
        options = fields.get("stream_options") or {}
        if self._api == "chat" and fields.get("stream") and not attribute(options, "include_usage"):
            changes["stream_options"] = {**options, "include_usage": True}
            self.asked_for_usage = True
        if not changes:
            return None
        if fields.keys().isdisjoint(changes) and self._content.endswith(b"}"):
            # Writing a long conversation out again would take longer than all the rest.
            return b",".join((memoryview(self._content)[:-1], json.dumps(changes).encode()[1:]))
        return json.dumps(fields | changes, separators=(",", ":")).encode()

    def _limit_name(self) -> str:
        if self._api == "responses":
            return "max_output_tokens"
        # OpenAI's newer models refuse the old name, and many compatible servers ignore the new one.
        is_openai = self._api == "chat" and "messages" in self._fields and re.match(r"gpt-\d|o\d", self._model)
        return "max_completion_tokens" if is_openai else "max_tokens"


def _whole(value: object) -> int:
    return value if type(value) is int and value > 0 else 0


def _without_media(value: object, media: list[object], depth: int = 6) -> object:
    if depth and isinstance(value, list):
        return [_without_media(item, media, depth - 1) for item in value]
    if depth and isinstance(value, dict):
        if value.get("type") in _MEDIA and attribute(value, "source", "type") not in ("text", "content"):
            media.append(value)
            return None
        for name in ("content", "output"):
            if isinstance(value.get(name), list | dict):
                return {**value, name: _without_media(value[name], media, depth - 1)}
    return value
