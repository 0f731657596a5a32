"""A request to the stand-in provider, and the providers' published rules for one."""

import functools
import json
import re
from hashlib import blake2b

NOTE = re.compile(r"\n\n\[((?:Time left|Left to spend)[^\]]*)\]")


class Refusal(Exception):
    """A 400."""


def text_of(content):
    if isinstance(content, list):
        return "".join(part.get("text", "") for part in content)
    return content if isinstance(content, str) else ""


def _plain(value):
    """Without what the providers leave out when they compare prefixes."""
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if not isinstance(value, dict):
        return value
    plain = {name: _plain(each) for name, each in value.items() if name != "cache_control" and each is not None}
    if isinstance(plain.get("content"), str):
        plain["content"] = [{"type": "text", "text": plain["content"]}]
    return plain


def _bytes(value):
    return json.dumps(_plain(value), sort_keys=True, ensure_ascii=False, separators=(",", ":")).encode()


def _blocks(item):
    return item["content"] if isinstance(item.get("content"), list) else []


class Request:
    """``tools`` names those that the model may call, and ``declared`` all. ``results`` are without ``notes``."""

    def __init__(self, path, body):
        self.api = path.split("?")[0].rsplit("/", 1)[-1].replace("completions", "chat")
        self.body = body
        self.model = body.get("model")
        self.streamed = bool(body.get("stream"))
        items = body.get("messages", body.get("input"))
        self.items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        self.limit = body.get("max_output_tokens") or body.get("max_completion_tokens") or body.get("max_tokens")
        self.declared = [tool.get("function", tool).get("name") or tool["type"] for tool in body.get("tools") or ()]
        self.tools, self.forced = self._choice(body.get("tool_choice") or "auto")
        self.whole_results = [text for item in self.items for _, text in self.results_in(item)]
        self.results = [NOTE.sub("", text) for text in self.whole_results]
        self.notes = [note for text in self.whole_results for note in NOTE.findall(text)]

    @functools.cached_property
    def text(self):
        return json.dumps(self.body)

    def _choice(self, choice):
        kind = choice if isinstance(choice, str) else choice["type"]
        if kind in ("auto", "none", "required", "any"):
            return [] if kind == "none" else self.declared, kind in ("required", "any")
        if kind == "allowed_tools":
            allowed = choice.get("allowed_tools", choice)
            return [tool.get("function", tool)["name"] for tool in allowed["tools"]], allowed["mode"] == "required"
        return [choice.get("function", choice).get("name", kind)], True

    def calls_in(self, item):
        if self.api == "responses":
            return [item["call_id"]] if "call_id" in item and item["type"].endswith("_call") else []
        uses = [block for block in _blocks(item) if block["type"] == "tool_use"]
        return [call["id"] for call in item.get("tool_calls") or uses]

    def results_in(self, item):
        if item.get("role") == "tool":
            return [(item["tool_call_id"], text_of(item["content"]))]
        if item.get("type", "").endswith("_call_output"):
            return [(item["call_id"], text_of(item.get("output")))]
        results = [block for block in _blocks(item) if block["type"] == "tool_result"]
        return [(block["tool_use_id"], text_of(block.get("content"))) for block in results]

    def marks(self):
        """What identifies each of the model's own turns, and the position at which the turn begins."""
        start = None
        for position, item in enumerate(self.items):
            if item.get("role", "assistant") != "assistant" or self.results_in(item):
                start = None
                continue
            start = position if start is None else start
            signatures = [block["signature"] for block in _blocks(item) if block["type"] == "thinking"]
            yield from ((start, mark) for mark in (*self.calls_in(item), *signatures))

    @functools.cached_property
    def _digests(self):
        sizes, digests = [0], [b""]
        for item in self.items:
            data = _bytes(item)
            sizes.append(sizes[-1] + len(data))
            digests.append(blake2b(digests[-1] + data, digest_size=16).digest())
        return sizes, digests

    @functools.cached_property
    def _setup(self):
        instructions = self.body.get("system") or self.body.get("instructions") or ""
        return {"instructions": _bytes({"content": instructions}), "tools": _bytes(self.body.get("tools") or [])}

    def bound(self, position):
        """All that a reply at ``position`` is bound to."""
        return self._setup | {"messages": self._digests[1][position]}

    def prefixes(self):
        """The size and the cache key of the request up to each position."""
        setup = b"".join(self._setup.values())
        # Anthropic's cache of messages does not outlive a change of tool_choice.
        choice = (self.tools, self.forced) if self.api == "messages" else None
        head = hash((self.model, setup, str(choice)))
        return [len(setup) + size for size in self._digests[0]], [(head, digest) for digest in self._digests[1]]

    def breakpoints(self):
        """The positions at which the cache is written. Only what was written can be read."""
        numbered = list(enumerate(self.items, 1))
        if self.api != "messages":
            return [n for n, item in numbered if item.get("role") == "user" or self.results_in(item)][-1:]
        marked = [n for n, item in numbered if any("cache_control" in block for block in _blocks(item))]
        return marked + [len(self.items)] * ("cache_control" in self.body)


def check(request):
    _check_pairing(request)
    _check_tool_choice(request)
    body = request.body
    if request.api == "messages":
        if request.limit is None:
            raise Refusal("max_tokens: Field required")
        if not 1024 <= body.get("thinking", {}).get("budget_tokens", 1024) < max(request.limit, 1025):
            raise Refusal("max_tokens must be greater than thinking.budget_tokens, which must be at least 1024")
    elif request.api == "responses" and request.limit is not None and request.limit < 16:
        raise Refusal("max_output_tokens must be at least 16")
    elif "max_tokens" in body and "max_completion_tokens" in body:
        raise Refusal("max_tokens and max_completion_tokens cannot both be set")
    if request.api == "chat" and "stream_options" in body and not request.streamed:
        raise Refusal("stream_options is only allowed when stream is enabled")


def _check_pairing(request):
    if request.body.get("previous_response_id") or request.body.get("conversation"):
        return
    unanswered = set()
    for item in request.items:
        answered = [call_id for call_id, _ in request.results_in(item)]
        if not unanswered.issuperset(answered):
            raise Refusal(f"a tool result answers no call: {answered}")
        unanswered.difference_update(answered)
        if unanswered and request.api != "responses" and item["role"] != "tool":
            break
        unanswered.update(request.calls_in(item))
    if unanswered:
        raise Refusal(f"tool calls have no result straight after them: {sorted(unanswered)}")


def _check_tool_choice(request):
    choice = request.body.get("tool_choice")
    if request.api == "chat" and request.body.get("tools") == []:
        raise Refusal("tools must not be empty")
    if choice is None:
        return
    if request.api == "chat" and not request.declared:
        raise Refusal("tool_choice is only allowed when tools are specified")
    if request.api == "messages" and isinstance(choice, str):
        raise Refusal("tool_choice: Input should be an object")
    if request.api != "messages" and choice in ("any", {"type": "none"}):
        raise Refusal(f"invalid tool_choice: {choice}")
    if not set(request.tools) <= set(request.declared):
        raise Refusal(f"tool_choice names a tool that is not in tools: {request.tools}")
    if request.forced and request.body.get("thinking", {}).get("type") == "enabled":
        raise Refusal("thinking may not be enabled when tool_choice forces tool use")
