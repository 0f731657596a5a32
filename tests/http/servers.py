"""A loopback HTTP server that hangs in every way we know, and is its own proxy. It runs in threads.

    with Server() as server:
        client.get(server.url + "/trickle")

Paths, which may be followed by anything, so that ``server.url + "/silent"`` serves as an SDK's base URL:

/ok           answers at once                      /silent       never answers
/slow         answers after ?seconds=              /deaf         never reads the request's body
/trickle      a byte of body every ?every= s       /sip          reads the request's body slowly
/headers      a byte of header every ?every= s     /stall        one chunk, then nothing
/events       server-sent keep-alives              /drop         closes without a word
/redirect     to itself ?hops= times, ?every= s    /bytes        ?size= bytes, in ?chunks= chunks
/script       each of ``server.script`` in turn: a (status, headers, JSON body), or one of these paths
"""

import json
import select
import socket
import socketserver
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

ROOT = Path(__file__).parents[2]


@dataclass
class Seen:
    target: str
    headers: dict
    port: int
    at: float = field(default_factory=time.monotonic)
    hung_up: threading.Event = field(default_factory=threading.Event)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def handle(self):
        with suppress(OSError):
            super().handle()

    def note(self):
        self.seen = Seen(self.path, {k.lower(): v for k, v in self.headers.items()}, self.client_address[1])
        self.server.requests.append(self.seen)

    def do_GET(self):
        self.note()
        try:
            self.serve(self.path)
        except OSError:
            self.close_connection = True
            self.seen.hung_up.set()

    do_POST = do_GET

    def do_CONNECT(self):
        self.note()
        self.close_connection = True
        with socket.create_connection(("127.0.0.1", int(self.path.rpartition(":")[2]))) as far:
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            other = {far: self.connection, self.connection: far}
            while not self.server.stopping.is_set():
                for side in select.select(list(other), [], [], 0.1)[0]:
                    if not (data := side.recv(1 << 20)):
                        return
                    other[side].sendall(data)

    def serve(self, target, body_read=False):
        url = urlsplit(target)
        name = url.path.split("/")[1]
        if name not in ("deaf", "sip") and not body_read:
            self.rfile.read(int(self.headers.get("content-length", 0)))
        getattr(self, f"on_{name}")(**{key: float(value) for key, value in parse_qsl(url.query)})

    def pause(self, seconds):
        """Sleep, but notice the client hanging up."""
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            self.connection.settimeout(min(left, 0.1))
            with suppress(TimeoutError):
                if self.server.stopping.is_set() or not self.connection.recv(1):
                    raise ConnectionResetError
        self.connection.settimeout(None)

    def head(self, status, headers):
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"HTTP/1.1 {status} -\r\n{lines}\r\n".encode()

    def answer(self, status=200, headers=None, body=b"ok"):
        self.wfile.write(self.head(status, {"content-length": len(body), **(headers or {})}) + body)

    def stream(self, chunks, every=0, kind="text/plain"):
        self.wfile.write(self.head(200, {"transfer-encoding": "chunked", "content-type": kind}))
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
            if every:
                self.pause(every)
        self.wfile.write(b"0\r\n\r\n")

    def on_ok(self):
        self.answer()

    def on_slow(self, seconds):
        self.pause(seconds)
        self.answer()

    def on_silent(self):
        self.on_slow(60)

    def on_drop(self):
        self.close_connection = True

    def on_deaf(self):
        self.close_connection = True
        self.server.stopping.wait(60)

    def on_sip(self, every=0.05, size=1 << 16):
        left = int(self.headers["content-length"])
        while left:
            if self.server.stopping.wait(every) or not (data := self.rfile.read(min(left, int(size)))):
                raise ConnectionResetError
            left -= len(data)
        self.answer()

    def on_trickle(self, every=0.05, count=1200):
        self.stream([b" "] * int(count), every, "application/json")

    def on_stall(self):
        self.stream([b": hello\n\n"], 60, "text/event-stream")

    def on_events(self, every=0.05):
        self.stream([b": keep-alive\n\n"] * 1200, every, "text/event-stream")

    def on_headers(self, every=0.05):
        self.wfile.write(b"HTTP/1.1 200 OK\r\nx-padding: ")
        for _ in range(1200):
            self.wfile.write(b"x")
            self.pause(every)

    def on_redirect(self, hops, every=0.05):
        self.pause(every)
        self.answer(307, {"location": f"/redirect?hops={hops - 1}&every={every}" if hops > 1 else "/ok"})

    def on_bytes(self, size, chunks=0):
        if chunks:
            self.stream([bytes(int(size // chunks))] * int(chunks))
        else:
            self.answer(body=bytes(int(size)))

    def on_script(self):
        script = self.server.script
        turn = script.pop(0) if len(script) > 1 else script[0]
        if isinstance(turn, str):
            self.serve(turn, body_read=True)
        else:
            status, headers, body = turn
            body = body if isinstance(body, bytes) else json.dumps(body).encode()
            self.answer(status, {"content-type": "application/json", **headers}, body)


class Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 1024

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Handler)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_address[1]}"
        self.requests = []
        self.script = []
        self.stopping = threading.Event()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self.stopping.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up in mid-sentence all the time."""


@contextmanager
def mute_listener(full=False):
    """A socket that accepts nobody: a TLS handshake with it hangs, and with a ``full`` backlog so does connecting."""
    with socket.create_server(("127.0.0.1", 0), backlog=0 if full else 64) as listener, socket.socket() as filler:
        if full:
            filler.connect(listener.getsockname())
        yield listener


@contextmanager
def in_another_process(module, *args):
    """Run ``python -m module FD *args``, which serves on the listening socket FD, and give its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, "-m", module, str(listener.fileno()), *map(str, args)]
        with subprocess.Popen(command, pass_fds=[listener.fileno()], cwd=ROOT) as process:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                process.kill()


def serve_asgi(app):
    """The other end of ``in_another_process``."""
    import uvicorn

    # Not uvloop: only the plain loop hands one request's context on to the next.
    config = uvicorn.Config(app, loop="asyncio", log_level="critical", timeout_keep_alive=60)
    uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
