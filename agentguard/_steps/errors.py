"""The one classification of errors: what may pass by itself, what reaches a fallback, and what is never retried."""

import errno
import socket
from collections.abc import Callable
from contextlib import suppress

from agentguard._base.error_facts import MAX_CAUSES, attribute, causes, class_names, http_headers, http_status, related
from agentguard._base.error_facts import out_of_money as out_of_money
from agentguard._base.errors import (
    BreakerOpen,
    BudgetExceeded,
    CheckpointError,
    OutcomeUnknown,
    RunCancelled,
    RunLocked,
    SpendExceeded,
    TooManyStrays,
    leaves,
)
from agentguard._http import headers

RetryRule = Callable[[Exception], bool]

_RUN_FAILED = (CheckpointError, RunCancelled, RunLocked)
_REFUSED = (BreakerOpen, OutcomeUnknown, SpendExceeded, TooManyStrays)

_LOST_SUFFIXES = ("ConnectionError", "ConnectionClosedError", "Timeout", "TimeoutError", "TimeoutException")
"""How nearly every client names its timeouts and lost connections."""
_LOST_NAMES = {
    "NetworkError",  # httpx, httpx2
    "ProxyError",
    "RemoteProtocolError",
    "ChunkedEncodingError",  # requests
    "urllib3.ProtocolError",
    "ClientPayloadError",  # aiohttp
    "IncompleteRead",  # http.client
    "IncompleteReadError",  # asyncio, botocore
    "botocore.HTTPClientError",
    "BrokenResourceError",  # anyio
    "SSLEOFError",
    "IncompleteStreamError",  # LangChain
}
_LOST_ERRNOS = {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH}
_MCP_LOST = (-32000, -32001)  # The connection closed; the request timed out.

# The codes in an error's body, in lower case. They decide where the status misleads: inside a stream it is 200, and
# AWS throttles with a 400.
_PASSING_CODES = {
    # Anthropic and OpenAI
    *("overloaded_error", "api_error", "timeout_error", "rate_limit_error", "rate_limit_exceeded", "server_error"),
    *("overloaded", "server_is_overloaded", "service_unavailable", "service_unavailable_error", "too_many_requests"),
}
_AWS_PASSING_CODES = {
    # botocore/retries/standard.py
    *("throttling", "throttlingexception", "throttledexception", "requestthrottledexception", "requestthrottled"),
    *("toomanyrequestsexception", "provisionedthroughputexceededexception", "transactioninprogressexception"),
    *("requestlimitexceeded", "bandwidthlimitexceeded", "limitexceededexception", "slowdown", "ec2throttledexception"),
    *("priorrequestnotcomplete", "requesttimeout", "requesttimeoutexception"),
    # Bedrock, inside a stream
    *("internalserverexception", "serviceunavailableexception", "modelstreamerrorexception", "modeltimeoutexception"),
}
_GRPC_PASSING_CODES = ("UNAVAILABLE", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED")
_SPENT_CREDIT_CODES = {
    *("insufficient_quota", "billing_error", "billing_hard_limit_reached", "credit_balance_exhausted"),
    "servicequotaexceededexception",
}
_SPENT_CREDIT_SUFFIXES = tuple(f"{what}_limit_{how}" for what in ("spend", "usage") for how in ("exceeded", "reached"))


def is_transient(error: BaseException) -> bool:
    """Whether an error may pass by itself, which is what a step retries by default.

    That is a timeout, a lost connection, HTTP 408, 429 or 5xx, an overload inside a stream, or a cloud SDK's
    throttling. The error's causes count too, and a group passes if all of its members do. A provider's own word
    (``x-should-retry``, or that credit is spent) outranks the rest.

    Args:
        error: Any exception.
    """
    return not never_retried(error) and _passes(error, MAX_CAUSES)


def _passes(error: BaseException, depth: int) -> bool:
    chain = list(causes(error))
    for link in chain:
        if (word := _providers_word(link)) is not None:
            return word
    return any(
        depth > 0 and all(_passes(member, depth - 1) for member in leaves(link))
        if isinstance(link, BaseExceptionGroup)
        else _passes_itself(link)
        for link in chain
    )


def _providers_word(error: BaseException) -> bool | None:
    if any(code in _SPENT_CREDIT_CODES or code.endswith(_SPENT_CREDIT_SUFFIXES) for code in _codes(error)):
        return False
    if "ModelQuotaExceededError" in class_names(error):  # pydantic-ai has read the provider's word.
        return False
    sent = http_headers(error)
    if (http_status(error) or 0) < 400 or attribute(error, "in_stream") or headers.NO_TIME_TO_RETRY in sent:
        return None
    return {"true": True, "false": False}.get(sent.get(headers.SHOULD_RETRY, ""))


def _passes_itself(error: BaseException) -> bool:
    if isinstance(error, TimeoutError | ConnectionError | socket.gaierror):
        return True
    names, codes, status = class_names(error), _codes(error), http_status(error)
    if not codes.isdisjoint(_AWS_PASSING_CODES):
        return True
    if status is not None and status >= 400:
        # To OpenAI and Anthropic, 409 is a lock that timed out.
        return status in (408, 429) or status >= 500 or (status == 409 and "APIStatusError" in names)
    if "RpcError" in names and callable(code := attribute(error, "code")):
        return attribute(code(), "name") in _GRPC_PASSING_CODES
    return (
        not codes.isdisjoint(_PASSING_CODES)
        or not names.isdisjoint(_LOST_NAMES)
        or any(name.endswith(_LOST_SUFFIXES) for name in names)
        or (isinstance(error, OSError) and error.errno in _LOST_ERRNOS)
        or ("MCPError" in names and attribute(error, "code") in _MCP_LOST)
    )


def _codes(error: BaseException) -> set[str]:
    found = [attribute(error, "response", "Error", "Code"), attribute(error, "provider_error_code")]
    # OpenAI's SDK unwraps the body's "error", and Anthropic's does not.
    for body in (attribute(error, "body"), attribute(error, "body", "error")):
        found += attribute(body, "type"), attribute(body, "code"), attribute(body, "details", "error_code")
    return {code.lower() for code in found if isinstance(code, str)}


def retry_rule(retry_on: RetryRule | tuple[type[BaseException], ...]) -> RetryRule:
    """Make ``retry_on`` look where the default rule does: at the error, its causes, and all members of a group."""

    def matches(error: BaseException, *, is_raised: bool) -> bool:
        if isinstance(retry_on, tuple):
            return isinstance(error, retry_on)
        if not isinstance(error, Exception):
            return False
        # The user's function may read attributes that only the errors it expects have.
        with suppress(*(() if is_raised else (AttributeError,))):
            return bool(retry_on(error))
        return False

    def rule(error: BaseException, depth: int = MAX_CAUSES) -> bool:
        for link in causes(error):
            is_group = isinstance(link, BaseExceptionGroup)
            if matches(link, is_raised=link is error and not is_group):
                return True
            if is_group and depth and all(rule(member, depth - 1) for member in leaves(link)):
                return True
        return False

    return rule


def never_retried(error: BaseException) -> bool:
    """Whether it holds one of our own errors that another attempt cannot cure, whatever ``retry_on`` says."""
    return any(isinstance(link, _RUN_FAILED + _REFUSED) for link in related(error))


def gave_no_answer(error: BaseException, retries_on: RetryRule = is_transient) -> bool:
    """Whether the work was slow, out of reach or unaffordable, as opposed to wrong. Such errors reach a fallback."""

    def is_no_answer(leaf: BaseException) -> bool:
        if isinstance(leaf, (BudgetExceeded, *_REFUSED)) or out_of_money(leaf):
            return True
        broke_run = any(isinstance(link, _RUN_FAILED) for link in related(leaf))
        return isinstance(leaf, Exception) and not broke_run and bool(retries_on(leaf))

    return all(map(is_no_answer, leaves(error)))


def retry_after(error: BaseException) -> float:
    """The seconds that the server asked us to wait; 0 if it did not say, or said it badly."""
    asked = (headers.retry_after(http_headers(link)) or attribute(link, "retry_after") for link in related(error))
    return max((seconds for seconds in asked if isinstance(seconds, int | float) and seconds > 0), default=0.0)
