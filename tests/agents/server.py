"""A scripted OpenAI-compatible server: chat completions and responses, streamed or not."""

import json
import threading
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Reply:
    text: str = ""
    calls: list = field(default_factory=list)
    after: float = 0
    """Seconds of silence first."""
    pause: float = 0
    """Seconds between the words of a stream."""
    status: int = 200
    items: list = field(default_factory=list)
    """Further output items of a response."""


NEVER = Reply("too late", after=600)


def calling(*names, **with_arguments):
    return Reply(calls=[*((name, {}) for name in names), *with_arguments.items()])


def text_of(content):
    return "".join(part.get("text", "") for part in content) if isinstance(content, list) else content or ""


class Request:
    def __init__(self, body):
        self.body = body
        self.items = body.get("messages") or body["input"]
        self.tools = [tool.get("function", tool).get("name") for tool in body.get("tools") or ()]
        self.results = [
            text_of(item.get("content") or item.get("output"))
            for item in self.items
            if item.get("role") == "tool" or item.get("type") == "function_call_output"
        ]
        self.notes = [text for item in self.items if "Time left for" in (text := text_of(item.get("content")))]
        self.text = json.dumps(body)


def tools_then_answer(*turns):
    """Makes the calls of each turn while it has tools, and then answers with their results."""

    def script(request):
        seen = 0
        for turn in turns:
            if len(request.results) == seen and request.tools:
                return turn
            seen += len(turn.calls)
        return Reply("answer: " + " | ".join(request.results))

    return script


class Server(ThreadingHTTPServer):
    daemon_threads = True
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.script = tools_then_answer()
        self.requests = []
        self.waiting = 0
        """Connections that are being kept waiting, and that the client has not closed."""
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def log_message(self, *args): ...

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def wait(self, seconds):
        if seconds:
            with self.server.lock:
                self.server.waiting += 1
            try:
                self.connection.settimeout(seconds)
                with suppress(TimeoutError):
                    self.connection.recv(1)
                    raise ConnectionError
            finally:
                with self.server.lock:
                    self.server.waiting -= 1

    def do_GET(self):
        self.wait(600)

    def do_POST(self):
        request = Request(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.server.requests.append(request)
        reply = self.server.script(request)
        self.wait(reply.after)
        streamed = request.body.get("stream") and reply.status == 200
        self.send_response(reply.status)
        self.send_header("content-type", "text/event-stream" if streamed else "application/json")
        self.send_header("retry-after-ms", "1")
        self.end_headers()
        whole, events = (_response if self.path.endswith("responses") else _completion)(reply)
        if not streamed:
            self.wfile.write(json.dumps(whole if reply.status == 200 else {"error": {"message": "no"}}).encode())
            return
        for event, is_word in events:
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())
            self.wait(reply.pause * is_word)


def _id(prefix):
    return prefix + uuid.uuid4().hex[:12]


def _words(text):
    first, *rest = text.split(" ")
    return [first, *(" " + word for word in rest)] if text else []


def _completion(reply):
    calls = [
        {"index": index, "id": _id("call_"), "type": "function", "function": {"name": name, "arguments": json.dumps(a)}}
        for index, (name, a) in enumerate(reply.calls)
    ]
    head = {"id": _id("chatcmpl-"), "created": 1, "model": "scripted"}
    usage = {"usage": {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}}
    finish = "tool_calls" if calls else "stop"
    message = {"role": "assistant", "content": reply.text or None} | ({"tool_calls": calls} if calls else {})
    choice = {"index": 0, "message": message, "finish_reason": finish}

    def chunk(delta, finish=None):
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        return head | {"object": "chat.completion.chunk", "choices": choices}

    events = [(chunk({"role": "assistant"}), False)]
    events += [(chunk({"content": word}), True) for word in _words(reply.text)]
    events += [(chunk({"tool_calls": [call]}), False) for call in calls]
    events.append((chunk({}, finish) | usage, False))
    return head | usage | {"object": "chat.completion", "choices": [choice]}, events


def _response(reply):
    done = {"status": "completed"}
    output = [
        {"type": "function_call", "id": _id("fc_"), "call_id": _id("call_"), "name": name, "arguments": json.dumps(a)}
        | done
        for name, a in reply.calls
    ]
    output += reply.items
    part = {"type": "output_text", "text": reply.text, "annotations": []}
    if reply.text:
        output.insert(0, {"type": "message", "id": _id("msg_"), "role": "assistant", "content": [part]} | done)
    head = {"id": _id("resp_"), "object": "response", "created_at": 1, "model": "scripted", "tools": []}
    head |= {"tool_choice": "auto", "parallel_tool_calls": True}
    usage = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}
    usage |= {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
    whole = head | done | {"output": output, "usage": usage}
    events = []

    def add(name, **fields):
        events.append(
            ({"type": f"response.{name}", "sequence_number": len(events), **fields}, name.endswith("text.delta"))
        )

    add("created", response=head | {"status": "in_progress", "output": []})
    for index, item in enumerate(output):
        place = {"output_index": index, "item_id": item["id"]}
        if item["type"] == "message":
            add("output_item.added", output_index=index, item=item | {"content": []})
            add("content_part.added", content_index=0, part=part | {"text": ""}, **place)
            for word in _words(reply.text):
                add("output_text.delta", content_index=0, delta=word, logprobs=[], **place)
            add("output_text.done", content_index=0, text=reply.text, logprobs=[], **place)
        elif item["type"] == "function_call":
            add("output_item.added", output_index=index, item=item | {"arguments": ""})
            add("function_call_arguments.delta", delta=item["arguments"], **place)
        add("output_item.done", output_index=index, item=item)
    add("completed", response=whole)
    return whole, events
