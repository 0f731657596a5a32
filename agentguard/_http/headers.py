"""The headers that carry time and traces, written and read."""

import math
import re
import time
from collections.abc import Iterable, Mapping

from agentguard._base import checks

TIMEOUT = "agentguard-timeout-ms"
SHOULD_RETRY = "x-should-retry"
NO_TIME_TO_RETRY = "agentguard-no-time-to-retry"
"""On a response whose ``x-should-retry`` we set ourselves, so that it is not taken for the provider's word."""
FORBID_RETRY = {SHOULD_RETRY: "false", NO_TIME_TO_RETRY: "true"}

TIMED_OUT_BODY = b"The request timed out.\n"
TIMED_OUT_HEADERS = ((b"content-type", b"text/plain; charset=utf-8"), (b"content-length", b"%d" % len(TIMED_OUT_BODY)))

_MILLISECONDS = re.compile(rb"[0-9]{1,15}")
_GRPC = re.compile(rb"([0-9]{1,8})([HMSmun])")
_GRPC_UNITS = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}


def milliseconds(seconds: float) -> int:
    """Rounded up, so that the caller meets its own expiry before the next service's answer to it."""
    return math.ceil(seconds * 1000 - 1e-3)


def _from_milliseconds(value: bytes) -> float:
    return int(value) / 1000 if _MILLISECONDS.fullmatch(value) else math.inf


def _from_grpc(value: bytes) -> float:
    match = _GRPC.fullmatch(value)
    return int(match[1]) * _GRPC_UNITS[match[2]] if match else math.inf


def _from_envoy(value: bytes) -> float:
    return _from_milliseconds(value) or math.inf  # To Envoy, zero is no limit.


_DEADLINE_READERS = {
    TIMEOUT.encode(): _from_milliseconds,
    b"grpc-timeout": _from_grpc,
    b"x-envoy-expected-rq-timeout-ms": _from_envoy,
}
"""For each header, what turns its value into seconds: ``math.inf`` if it is malformed."""
_TRACE = (b"traceparent", b"tracestate", b"baggage")
INCOMING = (*_DEADLINE_READERS, *_TRACE)


def read_incoming(headers: Iterable[tuple[bytes, bytes]]) -> tuple[float, dict[str, str]]:
    """The seconds that a request's caller has left, and its trace."""
    seconds, trace = math.inf, dict[str, str]()
    for name, value in headers:
        name = name.lower()
        if name in _DEADLINE_READERS:
            seconds = min(seconds, _DEADLINE_READERS[name](value.strip()))
        elif name in _TRACE:
            trace[name.decode()] = value.decode("latin-1")
    return seconds, trace


class TrustedHosts:
    """The hosts that may see ``tracestate`` and baggage."""

    def __init__(self) -> None:
        self.patterns: set[str] = set()

    def add(self, hosts: Iterable[str]) -> None:
        for host in [hosts] if isinstance(hosts, str) else hosts:
            name = checks.text("each of trusted_hosts", host).lower().removeprefix("*.")
            if host != "*" and ("*" in name or "/" in name or name.count(":") == 1):
                raise ValueError(
                    f'trusted_hosts takes "api.example.com" or "*.example.com", with no port: not {host!r}'
                )
            self.patterns.add(host.lower())

    def __contains__(self, host: str) -> bool:
        host = host.lower()
        return any(host.endswith(each[1:]) if each[0] == "*" else host == each for each in self.patterns)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a response asks us to wait, if it does."""
    for name, unit in (("retry-after-ms", 1e-3), ("retry-after", 1.0)):
        try:
            seconds = float(headers.get(name, "")) * unit
        except ValueError:
            continue
        if seconds >= 0:
            return seconds
    if "retry-after" not in headers:
        return None
    from email.utils import mktime_tz, parsedate_tz  # noqa: PLC0415, RUF100 (slow to import)

    try:
        date = parsedate_tz(headers["retry-after"])
        return None if date is None else max(0.0, mktime_tz(date) - time.time())
    except (ValueError, OverflowError):
        return None
