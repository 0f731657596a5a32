"""Serve a board on loopback, read-only, to those who know its address."""

import json
import logging
import re
import secrets
import socketserver
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl

from agentguard import AgentGuardError
from agentguard_dashboard import page
from agentguard_dashboard.board import Board

# Any port, so that a tunnel works. A name that an attacker points at 127.0.0.1 is none of these.
_OWN_HOST = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:\d+)?", re.IGNORECASE)


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 64

    def __init__(self, board: Board, port: int) -> None:
        self.board = board
        # Any user of the machine can reach the port. A cookie would not do: browsers send it to other ports too.
        self.secret = secrets.token_hex(24)
        self.page = page.live_page().encode()
        self.chart_library = page.chart_library().encode()
        super().__init__(("127.0.0.1", port), _Handler)

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.server_address[1]}/{self.secret}/"


class _Handler(BaseHTTPRequestHandler):
    server: Server
    timeout = 30

    def handle(self) -> None:
        with suppress(ConnectionError):  # the browser has moved on
            super().handle()

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        secret, slash, path = path.removeprefix("/").partition("/")
        if not self._addressed_to_us():
            self._fail(HTTPStatus.FORBIDDEN, "the dashboard answers only to localhost and 127.0.0.1")
        elif secret == page.chart_library_name():  # one address for every start, so that browsers keep it
            self._send(HTTPStatus.OK, "text/javascript", self.server.chart_library, cache="max-age=31536000, immutable")
        elif not secrets.compare_digest(secret.encode(), self.server.secret.encode()):
            self._fail(HTTPStatus.FORBIDDEN, "open the whole address that `agentguard dashboard` printed as it started")
        elif not path:
            self._send(HTTPStatus.OK if slash else HTTPStatus.FOUND, "text/html", self.server.page)
        elif path.startswith("api/"):
            self._answer(path.removeprefix("api/"), dict(parse_qsl(query)))
        else:
            self._fail(HTTPStatus.NOT_FOUND, "there is no such page")

    def _refuse(self) -> None:
        self._fail(HTTPStatus.METHOD_NOT_ALLOWED, "the dashboard is read-only")

    do_HEAD = do_GET
    do_POST = do_PUT = do_PATCH = do_DELETE = _refuse

    def _addressed_to_us(self) -> bool:
        hosts = self.headers.get_all("Host", [])
        return len(hosts) == 1 and _OWN_HOST.fullmatch(hosts[0]) is not None

    def _answer(self, view: str, query: dict[str, str]) -> None:
        try:
            # A name comes with JSON's escapes, since it may not be valid Unicode.
            texts = {field: json.loads(f'"{query.get(field, "")}"') for field in ("name", "state", "search")}
            answer = self.server.board.view(view, period=query.get("period", "all"), **texts)
        except LookupError as error:
            self._fail(HTTPStatus.NOT_FOUND, str(error))
        except ValueError as error:
            self._fail(HTTPStatus.BAD_REQUEST, str(error))
        except AgentGuardError as error:
            self._fail(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        except Exception as error:  # such as a store of the user's own. Its text may hold a password.
            self._fail(HTTPStatus.INTERNAL_SERVER_ERROR, f"reading it raised {type(error).__name__}")
        else:
            self._send(HTTPStatus.OK, "application/json", page.to_json(answer).encode())

    def _fail(self, status: HTTPStatus, message: str) -> None:
        self._send(status, "application/json", page.to_json({"error": message}).encode())

    def _send(self, status: HTTPStatus, kind: str, body: bytes, cache: str = "no-store") -> None:
        self.send_response(status)
        headers = {
            "Content-Type": f"{kind}; charset=utf-8",
            "Content-Length": str(len(body)),
            "Allow": "GET, HEAD",
            "Cache-Control": cache,
            "Content-Security-Policy": "frame-ancestors 'none'",
            "Cross-Origin-Resource-Policy": "same-origin",
            "Referrer-Policy": "no-referrer",
            "X-Content-Type-Options": "nosniff",
        }
        if status == HTTPStatus.FOUND:
            headers["Location"] = f"/{self.server.secret}/"
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        logging.getLogger("agentguard").debug("dashboard: %r", (format % args).replace(self.server.secret, "..."))
