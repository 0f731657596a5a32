"""The headers that carry time, written and read."""

import math
import re
import time
from collections.abc import Mapping

TIMEOUT = "agentguard-timeout-ms"
SHOULD_RETRY = "x-should-retry"
NO_TIME_TO_RETRY = "agentguard-no-time-to-retry"
"""On a response whose ``x-should-retry`` we set ourselves, so that it is not taken for the provider's word."""
FORBID_RETRY = {SHOULD_RETRY: "false", NO_TIME_TO_RETRY: "true"}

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


DEADLINE_READERS = {
    TIMEOUT.encode(): _from_milliseconds,
    b"grpc-timeout": _from_grpc,
    b"x-envoy-expected-rq-timeout-ms": _from_envoy,
}
"""For each header, what turns its value into seconds: ``math.inf`` if it is malformed."""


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
