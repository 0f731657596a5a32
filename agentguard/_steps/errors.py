"""Which errors may pass by themselves. Clients are recognised by shape and name, so that none is imported."""

import socket
from typing import Any

from agentguard._base.errors import BudgetExceeded

_CONNECTION_ERRORS = {
    "APIConnectionError",  # openai, anthropic
    "ClientConnectionError",  # aiohttp
    "ClientPayloadError",
    "ChunkedEncodingError",  # requests
    "ConnectionError",  # also redis and botocore
    "Timeout",
    "NetworkError",  # httpx, httpx2
    "ProxyError",
    "RemoteProtocolError",
    "TimeoutException",
    "BrokenResourceError",  # anyio
}


def is_transient(error: BaseException) -> bool:
    """A timeout of ours, a connection error, or HTTP 408, 429 or 5xx."""
    if isinstance(error, BaseExceptionGroup):
        return all(map(is_transient, error.exceptions))
    if isinstance(error, BudgetExceeded | ConnectionError | socket.gaierror):
        return True
    if (status := _status(error)) is not None:
        return status in (408, 429) or 500 <= status <= 599
    if any(kind.__name__ in _CONNECTION_ERRORS for kind in type(error).__mro__):
        return True
    # anyio and urllib wrap a refused connection in a plain OSError.
    inner = error.__cause__ or getattr(error, "reason", None)
    return (
        isinstance(error, OSError)
        and isinstance(inner, ConnectionError | socket.gaierror | ExceptionGroup)
        and (is_transient(inner))
    )


def _carriers(error: BaseException) -> tuple[Any, ...]:
    return getattr(error, "response", None), error


def _status(error: BaseException) -> int | None:
    for carrier in _carriers(error):
        for attribute in ("status_code", "status"):
            if isinstance(status := getattr(carrier, attribute, None), int) and 100 <= status <= 599:
                return status
    return None


def retry_after(error: BaseException) -> float:
    """The seconds that the server asked us to wait; 0 if it did not say, or said it badly."""
    from agentguard._http import headers

    for carrier in (*_carriers(error), getattr(error.__cause__, "response", None)):
        if hasattr(found := getattr(carrier, "headers", None), "items"):
            return headers.retry_after({str(name).lower(): str(value) for name, value in found.items()}) or 0.0  # type: ignore[union-attr]
    return 0.0
