"""The request and the response in a saved error. Most of their headers are left out, since they may hold keys."""

import io
import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from agentguard._base.error_facts import attribute, class_names, http_headers, http_status

_KEPT_HEADERS = ("content-type", "retry-after", "retry-after-ms", "x-should-retry")
_LONGEST_BODY = 1 << 20
_LIBRARIES = ("httpx", "httpx2", "requests")
_REASONS = {status.value: status.phrase for status in HTTPStatus}


class Asked(NamedTuple):
    library: str
    method: str
    url: str


class Answer(NamedTuple):
    status: int
    headers: dict[str, str]
    text: str


@dataclass(frozen=True, slots=True)
class SavedResponse:
    """Stands for the response of an HTTP library that we cannot make one for."""

    status_code: int
    headers: Mapping[str, str]
    text: str

    @property
    def status(self) -> int:
        return self.status_code

    def json(self) -> Any:
        return json.loads(self.text)


def request_of(error: BaseException, text: str) -> Asked | None:
    """A URL may hold a key, so only its origin is kept, unless the error's ``text`` shows it all anyway."""
    request = attribute(error, "request") or attribute(error, "response", "request")
    library, method = type(request).__module__.partition(".")[0], attribute(request, "method")
    if library not in _LIBRARIES or not isinstance(method, str):
        return None
    url = str(attribute(request, "url"))
    with suppress(ValueError):
        parts = urlsplit(url)
        return Asked(library, method, url if url in text else f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}")
    return None


def answer_of(error: BaseException) -> Answer | None:
    if (status := http_status(error)) is None:
        return None
    text = attribute(error, "response", "text")  # None for a body that was streamed and not read.
    headers = {name: value for name, value in http_headers(error).items() if name in _KEPT_HEADERS}
    return Answer(status, headers, text[:_LONGEST_BODY] if isinstance(text, str) else "")


def http_attributes(asked: Asked | None, answer: Answer | None) -> dict[str, Any]:
    """The request, the response and its headers, under the names that errors keep them by."""
    found: dict[str, Any] = {}
    if answer is not None:
        import httpx

        headers = httpx.Headers(answer.headers, encoding="utf-8")
        found = {"response": SavedResponse(answer.status, headers, answer.text), "headers": headers, "hdrs": headers}
    if asked is not None and (library := sys.modules.get(asked.library)) is not None:
        with suppress(Exception):  # The URL may have been what was wrong.
            found |= (_for_requests if asked.library == "requests" else _for_httpx)(library, asked, answer)
    return found


def _for_httpx(library: Any, asked: Asked, answer: Answer | None) -> dict[str, Any]:
    request = library.Request(asked.method, asked.url)
    found = {"request": request, "_request": request}
    if answer is not None:
        response = library.Response(answer.status, headers=answer.headers, text=answer.text, request=request)
        response.encoding = "utf-8"
        found["response"] = response
    return found


def _for_requests(library: Any, asked: Asked, answer: Answer | None) -> dict[str, Any]:
    found = {"request": library.Request(asked.method, asked.url).prepare()}
    if answer is not None:
        response = found["response"] = library.Response()
        response.status_code, response.reason = answer.status, _REASONS.get(answer.status, "")
        response.request, response.url = found["request"], asked.url
        response.raw, response.encoding = io.BytesIO(answer.text.encode()), "utf-8"
        response.headers.update(answer.headers)
    return found


def rpc_status_of(error: Any) -> tuple[str, str] | None:
    """The name of a gRPC error's code, and its details."""
    if "grpc.RpcError" in class_names(error):
        with suppress(Exception):
            return error.code().name, error.details()
    return None


def rpc_methods(code: str, details: str) -> dict[str, Any]:
    """gRPC's own read the state of a live call."""
    return {"code": lambda: sys.modules["grpc"].StatusCode[code], "details": lambda: details}
