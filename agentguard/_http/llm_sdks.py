"""Keeps the OpenAI and Anthropic SDKs from retrying, or sleeping, past the deadline.

Their sleeps happen outside the HTTP client, so the only way to stop one is a failure that they do not retry.
"""

import inspect
import sys
from functools import cache, partial
from types import ModuleType
from typing import Any

from agentguard._budgets.scope import Scope
from agentguard._http.headers import FORBID_RETRY, SHOULD_RETRY, retry_after

RETRIES_TAKEN = "x-stainless-retry-count"
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.5, 8.0


def _retry_would_be_late(request: Any, scope: Scope, asked_wait: float | None = None) -> bool:
    taken = request.headers.get(RETRIES_TAKEN)
    if taken is None:
        return False
    doublings = int(taken) if taken in ("0", "1", "2", "3") else 4
    return bool((asked_wait or min(_FIRST_BACKOFF * 2**doublings, _LONGEST_BACKOFF)) >= scope.until_expiry())


def forbid_late_retry(request: Any, response: Any, scope: Scope) -> None:
    """Mark an error response as final if the wait before the next attempt does not fit."""
    if response.headers.get(SHOULD_RETRY) == "false":
        return
    if RETRIES_TAKEN in request.headers and _retry_would_be_late(request, scope, retry_after(response.headers)):
        response.headers.update(FORBID_RETRY)


def _sdk(request: Any) -> ModuleType | None:
    """The SDK that is making this request. The stack tells, where frameworks replace the user agent."""
    frame = inspect.currentframe() if RETRIES_TAKEN in request.headers else None
    while frame is not None:
        package = frame.f_globals.get("__package__")
        if package in ("anthropic", "openai"):
            return sys.modules[package]
        frame = frame.f_back
    return None


def not_retried(request: Any, error: Exception) -> Exception:
    """Our error in a form that reaches the SDK's caller. Anthropic's wraps and retries all but its own errors."""
    sdk = _sdk(request)
    if sdk is None or sdk.__name__ != "anthropic" or isinstance(error, sdk.AnthropicError):
        return error
    kind: type = type(error)
    final = _also_anthropics(sdk, kind)(*error.args)
    vars(final).update(vars(error))
    return final


def final_failure(request: Any, error: BaseException, scope: Scope, library: ModuleType) -> Exception | None:
    """What the SDK would raise for a transport error after its last attempt, if no further attempt fits."""
    sdk = _sdk(request)
    if sdk is None or not _retry_would_be_late(request, scope):
        return None
    kind = sdk.APITimeoutError if isinstance(error, library.TimeoutException) else sdk.APIConnectionError
    final: Exception = kind(request=request)
    if sdk.__name__ == "anthropic":
        # It retries every connection error, unless that is also a status error whose response forbids it.
        message, final = str(final), Exception.__new__(_anthropic_failure(sdk, kind))
        response = library.Response(503, headers=FORBID_RETRY, request=request)
        template = sdk.APIStatusError(message, response=response, body=None)
        final.args = template.args
        vars(final).update(vars(template))
    return final


@cache
def _also_anthropics(sdk: ModuleType, kind: type) -> type[Exception]:
    def as_plain(error: Exception) -> tuple[object, ...]:
        return kind, error.args, vars(error)

    return type(kind.__name__, (kind, sdk.AnthropicError), {"__module__": kind.__module__, "__reduce__": as_plain})


@cache
def _anthropic_failure(sdk: ModuleType, kind: Any) -> type[Exception]:
    def as_plain(error: Any) -> tuple[Any, ...]:
        return partial(kind, request=error.request), ()

    return type(kind.__name__, (kind, sdk.APIStatusError), {"__module__": kind.__module__, "__reduce__": as_plain})
