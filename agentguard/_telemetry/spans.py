"""Spans on the global tracer provider. While there is none, nothing is made and OpenTelemetry is not imported."""

import importlib
import sys
import time
from collections.abc import Mapping
from contextvars import ContextVar
from functools import cache
from typing import Any

from agentguard._base.logs import log_once
from agentguard._telemetry import conventions as names

Attributes = dict[str, Any]

# Bound on first use, because importing OpenTelemetry takes longer than importing agentguard.
_trace: Any = None
_context: Any = None
_provider: Any = None
_proxy: Any = None
_tracer: Any = None
_modules = sys.modules
_lent: ContextVar[Any] = ContextVar("agentguard.lent_span", default=None)
"""In a thread pool, the span that was current where the work was submitted. OpenTelemetry's context is not ours."""


def _load() -> None:
    global _trace, _context
    _context = importlib.import_module("opentelemetry.context")
    _trace = importlib.import_module("opentelemetry.trace")


def recording() -> bool:
    """Whether the application has set a tracer provider."""
    global _provider, _proxy, _tracer
    if _trace is None:
        if "opentelemetry.trace" not in _modules:
            return False
        _load()
    if _proxy is not None and type(_proxy.get_tracer("agentguard")) is _trace.ProxyTracer:
        return False  # Quicker than asking for the provider, which looks through the environment while there is none.
    provider = _trace.get_tracer_provider()
    if provider is not _provider:
        _proxy = provider if isinstance(provider, _trace.ProxyTracerProvider) else None
        silent = isinstance(provider, _trace.ProxyTracerProvider | _trace.NoOpTracerProvider)
        _tracer = None if silent else provider.get_tracer("agentguard")
        _provider = provider
    return _tracer is not None


def lend() -> None:
    """Prepare the current context for a thread pool, so that our spans there continue this trace."""
    if recording():
        _lent.set(_trace.get_current_span(_current_context()))


def _current_context() -> Any:
    if _trace is None:
        _load()
    context, lent = _context.get_current(), _lent.get()
    if lent is None or _trace.get_current_span(context).get_span_context().is_valid:
        return context
    return _trace.set_span_in_context(lent, context)


class Span:
    """A span that is current from its creation to its ``end``. Make one only while ``recording()``."""

    __slots__ = ("_span", "_token")

    def __init__(self, name: str, attributes: Attributes, *, continues: Mapping[str, str] | None = None) -> None:
        """``continues`` carries an earlier span: the parent if there is no current one, else a link."""
        context = _current_context()
        links = None
        if continues:
            earlier = _trace.get_current_span(_propagator().extract(continues))
            if _trace.get_current_span(context).get_span_context().is_valid:
                links = [_trace.Link(earlier.get_span_context())]
            else:
                context = _trace.set_span_in_context(earlier, context)
        self._span = _tracer.start_span(name, context, attributes=attributes, links=links)
        self._token = _context.attach(_trace.set_span_in_context(self._span, context))

    def end(self, outcome: str, error_type: str | None, attributes: Attributes) -> None:
        _context.detach(self._token)
        _finish(self._span, outcome, error_type, attributes)


def _finish(
    span: Any, outcome: str, error_type: str | None, attributes: Attributes, end_time: int | None = None
) -> None:
    attributes[names.OUTCOME] = outcome
    if error_type is not None:
        # The type alone: an error's message may quote arguments.
        attributes[names.ERROR_TYPE] = error_type
        span.set_status(_trace.StatusCode.ERROR, error_type)
    span.set_attributes(attributes)
    span.end(end_time)


def add_past(
    name: str, seconds: float, outcome: str, attributes: Attributes, error_type: str | None = None, ago: float = 0.0
) -> None:
    """Add a child to the current span for something that took ``seconds`` and ended ``ago`` seconds ago."""
    end = time.time_ns() - int(ago * 1e9)
    span = _tracer.start_span(name, _current_context(), start_time=end - int(seconds * 1e9))
    _finish(span, outcome, error_type, attributes, end)


def annotate(name: str, happening: object) -> None:
    """Note something on the current span, if there is one."""
    if recording() and (span := _trace.get_current_span()).is_recording():
        span.add_event(name, {names.MESSAGE: str(happening)})


def tool_attributes(name: str) -> Attributes:
    return {names.OPERATION: names.TOOL_OPERATION, names.TOOL_NAME: name}


@cache
def _propagator() -> Any:
    return importlib.import_module("opentelemetry.trace.propagation.tracecontext").TraceContextTextMapPropagator()


def trace_headers() -> dict[str, str]:
    """The current span as ``traceparent`` and ``tracestate``, for a process or worker of your own.

    Returns:
        The headers, or an empty dict if there is no current span.
    """
    headers: dict[str, str] = {}
    if "opentelemetry.trace" in _modules:
        _propagator().inject(headers, _current_context())
    return headers


def request_headers(*, trusted: bool) -> dict[str, str]:
    """What ``OTEL_PROPAGATORS`` sends. ``tracestate`` and baggage hold users' data, so others get only the ids."""
    headers: dict[str, str] = {}
    if "opentelemetry.trace" in _modules:
        _global_propagation().inject(headers, _current_context())
    return headers if trusted else {name: value for name, value in headers.items() if name == "traceparent"}


@cache
def _global_propagation() -> Any:
    try:
        return importlib.import_module("opentelemetry.propagate")
    except ValueError as error:
        log_once("OTEL_PROPAGATORS names a propagator that is not installed, and is ignored", error)
        return _propagator()


class continue_trace:
    """Make a caller's span and baggage current inside a ``with`` block, unless a span already is.

    Args:
        headers: ``traceparent``, and optionally ``tracestate`` and ``baggage``, under lower-case names.
    """

    def __init__(self, headers: Mapping[str, str]) -> None:
        self._headers = headers
        self._token: object = None

    def __enter__(self) -> None:
        headers = self._headers
        if "traceparent" in headers or "baggage" in headers:
            _load()
            if not _trace.get_current_span().get_span_context().is_valid:
                context = _propagator().extract(headers, _context.get_current())
                if "baggage" in headers:
                    baggage = importlib.import_module("opentelemetry.baggage.propagation")
                    context = baggage.W3CBaggagePropagator().extract(headers, context)
                self._token = _context.attach(context)

    def __exit__(self, *exc_info: object) -> None:
        if self._token is not None:
            _context.detach(self._token)
