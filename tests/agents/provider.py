"""A stand-in for OpenAI (chat and responses) and Anthropic (messages), streamed or not.

It refuses what they refuse, caches as they cache, cuts replies at their output limit and keeps its own bill.
``script(request)`` plays the model. ``Server`` serves it on loopback, and ``Provider.transport`` in the caller's loop.
"""

import json
import threading
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anyio

from tests.agents import provider_replies
from tests.agents.provider_rules import Refusal, Request, check

PRICES = {"input": 3.0, "output": 15.0, "cache_read": 0.3, "cache_write": 3.75}
"""Dollars for a million tokens, of any model that is not in ``Provider.prices``."""
LOOK_BACK = 20


@dataclass
class Reply:
    text: str = ""
    calls: list = field(default_factory=list)
    after: float = 0
    """Seconds of silence first."""
    pause: float = 0
    """Seconds between the words of a stream."""
    status: int = 200
    headers: dict = field(default_factory=dict)
    items: list = field(default_factory=list)
    """Further output items of a response."""
    reasoning: int = 0
    """Output tokens spent before the text."""
    overloads_in_stream: bool = False
    drops: bool = False
    """The request is billed, and the connection closed with no reply."""
    cut: bool = False


NEVER = Reply("too late", after=600)


def calling(*names, **with_arguments):
    return Reply(calls=[*((name, {}) for name in names), *with_arguments.items()])


def tools_then_answer(*turns):
    """Makes the calls of each turn while it may, and then answers with their results."""

    def script(request):
        seen = 0
        for turn in turns:
            if len(request.results) == seen and request.tools:
                return turn
            seen += len(turn.calls)
        return Reply("answer: " + " | ".join(request.results))

    return script


@dataclass
class Charge:
    """``input`` includes the cached tokens, and ``output`` the reasoning."""

    model: str
    input: int
    output: int
    cache_read: int
    cache_write: int
    reasoning: int
    dollars: float = 0.0
    request: Request | None = None

    @property
    def tokens(self):
        return self.input + self.output


class Provider:
    def __init__(self):
        self.script = tools_then_answer()
        self.requests = []
        self.bill = []
        self.lost = []
        self.prices = {}
        self.bytes_per_token = 4
        self.refusals = []
        """Why each request that broke a rule got a 400."""
        self.rewrites = []
        """What a request changed of an earlier, answered one. Only Anthropic refuses that."""
        self._bindings = {}
        self._cache = set()
        self._stored_tokens = {}
        self._lock = threading.Lock()

    @property
    def tokens(self):
        return sum(charge.tokens for charge in self.bill)

    @property
    def dollars(self):
        return sum(charge.dollars for charge in self.bill)

    def answer(self, path, body):
        """The reply, its headers, and its pieces of bytes, each with the seconds of silence after it."""
        request = Request(path, body)
        self.requests.append(request)
        try:
            check(request)
            self._check_bindings(request)
            reply = self.script(request)
        except Refusal as refusal:
            self.refusals.append(str(refusal))
            reply = Reply(str(refusal), status=400)
        headers = {"content-type": "application/json", "retry-after-ms": "1"} | reply.headers
        if reply.status != 200:
            return reply, headers, [(provider_replies.error(reply), 0)]
        with self._lock:
            reply, charge = self._charge(request, reply)
            whole, events, ids = provider_replies.build(request, reply, charge)
            self._bindings.update(dict.fromkeys(ids, request.bound(len(request.items))))
            self._stored_tokens[whole["id"]] = charge.tokens
        if not request.streamed:
            return reply, headers, [(json.dumps(whole).encode(), 0)]
        pieces = [(event, reply.pause * is_word) for event, is_word in events]
        return reply, headers | {"content-type": "text/event-stream"}, pieces

    def _check_bindings(self, request):
        for position, mark in request.marks():
            then = self._bindings.get(mark)
            if then is not None and then != (now := request.bound(position)):
                changed = [part for part in then if then[part] != now[part]]
                self.rewrites.append(changed)
                if request.api == "messages":
                    raise Refusal(
                        f"messages.{position}: the thinking block is bound to another conversation: {changed}"
                    )
                return

    def _count(self, size):
        return -(-size // self.bytes_per_token)

    def _charge(self, request, reply):
        sizes, keys = request.prefixes()
        points = request.breakpoints()
        seen = [n for point in points for n in range(max(0, point - LOOK_BACK), point + 1) if keys[n] in self._cache]
        self._cache.update(keys[point] for point in points)
        read = self._count(sizes[max(seen)]) if seen else 0
        written = self._count(sizes[max(points)]) - read if points else 0
        stored = self._stored_tokens.get(request.body.get("previous_response_id"), 0)

        output = reply.reasoning + self._count(len(reply.text.encode()) + len(json.dumps(reply.calls + reply.items)))
        if request.limit is not None and output > request.limit:
            room = max(0, request.limit - reply.reasoning) * self.bytes_per_token
            calls = [(name, {}) for name, _ in reply.calls] if room > len(reply.text) else []
            reply, output = replace(reply, text=reply.text[:room], calls=calls, cut=True), request.limit
        tokens = self._count(sizes[-1]) + stored
        charge = Charge(request.model, tokens, output, read, written, min(reply.reasoning, output), request=request)
        counts = {"input": tokens - read - written, "output": output, "cache_read": read, "cache_write": written}
        prices = self.prices.get(request.model, PRICES)
        charge.dollars = sum(counts[kind] * prices[kind] for kind in counts) / 1e6
        if not reply.overloads_in_stream:
            self.bill.append(charge)
        return reply, charge

    async def deliver(self, path, body):
        """As ``answer``, after the reply's silence. A request whose reply does not arrive is added to ``lost``."""
        answer = self.answer(path, body)
        request, reply = self.requests[-1], answer[0]
        try:
            await anyio.sleep(reply.after)
            if reply.drops:
                raise ConnectionResetError("the connection was closed")
        except BaseException:
            self.lost.append(request)
            raise
        return answer

    def transport(self, http):
        """For an async client of ``http``, which is httpx or httpx2. It needs no socket, so a virtual clock works."""

        async def handle(sent):
            try:
                reply, headers, pieces = await self.deliver(sent.url.path, json.loads(sent.content))
            except ConnectionResetError as error:
                raise http.ReadError(str(error)) from None

            async def content():
                for piece, pause in pieces:
                    yield piece
                    if pause:
                        await anyio.sleep(pause)

            return http.Response(reply.status, headers=headers, content=content())

        return http.MockTransport(handle)


class Server(Provider):
    def __enter__(self):
        self.waiting = 0
        """Connections that are being kept waiting, and that the client has not closed."""
        self._http = _HttpServer(("127.0.0.1", 0), _Handler)
        self._http.provider = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._http.shutdown()
        self._http.server_close()

    def count_waiting(self, change):
        with self._lock:
            self.waiting += change


class _HttpServer(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *args): ...

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def wait(self, seconds):
        if seconds:
            self.server.provider.count_waiting(1)
            try:
                self.connection.settimeout(seconds)
                with suppress(TimeoutError):
                    self.connection.recv(1)
                    raise ConnectionError
            finally:
                self.server.provider.count_waiting(-1)

    def do_GET(self):
        self.wait(600)

    def do_POST(self):
        length = int(self.headers["content-length"])
        if len(content := self.rfile.read(length)) < length:
            return
        reply, headers, pieces = self.server.provider.answer(self.path, json.loads(content))
        self.wait(reply.after)
        if reply.drops:
            return
        self.send_response(reply.status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        for piece, pause in pieces:
            self.wfile.write(piece)
            self.wait(pause)
