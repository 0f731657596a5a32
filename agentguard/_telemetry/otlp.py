"""Opt-in export over OTLP, which never holds up the work or the exit for long."""

import importlib
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

from opentelemetry import context, metrics, trace
from opentelemetry.context import Context
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._base.extras import needs_extra
from agentguard._base.logs import log
from agentguard._runtime.process import ExitStage, on_exit, on_fork, start_thread
from agentguard._telemetry import conventions as names

QUEUE_SIZE = 32_768
"""A resumed scan replays thousands of steps in a moment, and the SDK's 2,048 would drop most of their spans."""
_OTHER_EXPORTERS = ("zipkin", "prometheus", "logging", "otlp/stdout")
"""Known to the specification. One who names only these has not asked for OTLP."""

_flushers: list[Callable[[], object]] = []
_flush_seconds = 1.0
_started = False


def export_traces(
    endpoint: str | None = None,
    *,
    service_name: str | None = None,
    with_metrics: bool | None = None,
    flush_timeout: Seconds = 1,
) -> None:
    """Send spans to an OTLP collector such as Jaeger. The standard ``OTEL_*`` variables apply.

    Calling it again does nothing.

    Args:
        endpoint: The collector's base URL, in place of ``OTEL_EXPORTER_OTLP_ENDPOINT``.
        service_name: In place of ``OTEL_SERVICE_NAME``.
        with_metrics: Whether to send metrics too. By default they are sent if ``OTEL_METRICS_EXPORTER`` or
            ``OTEL_EXPORTER_OTLP_METRICS_ENDPOINT`` asks for that. ``OTEL_METRICS_EXPORTER=none`` always stops them.
        flush_timeout: The longest that exit and SIGTERM wait for the last batch.

    Raises:
        MissingExtra: The ``otlp`` extra is not installed.
    """
    global _flush_seconds, _started
    seconds = checks.positive_seconds("flush_timeout", flush_timeout)
    if endpoint is not None and not checks.text("endpoint", endpoint).startswith(("http://", "https://")):
        raise ValueError("endpoint must be a URL that starts with http:// or https://")
    service = {} if service_name is None else {SERVICE_NAME: checks.text("service_name", service_name)}
    if _started or os.environ.get("OTEL_SDK_DISABLED", "").strip().lower() == "true":
        return
    _flush_seconds = seconds
    with _empty_variables_unset():
        resource = Resource.create(service)
        open_spans = _send_spans(endpoint, resource)
        if with_metrics is not False:
            asked = with_metrics or "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT" in os.environ
            _send_metrics(endpoint, resource, ["otlp"] if asked else [])
    _started = True
    if "TRACEPARENT" in os.environ:  # Set by the run_process that started us.
        carrier = {name: os.environ.get(name.upper(), "") for name in ("traceparent", "tracestate")}
        context.attach(TraceContextTextMapPropagator().extract(carrier))
    on_exit(ExitStage.TELEMETRY, partial(flush, open_spans.end_all))
    if threading.current_thread() is threading.main_thread():
        _flush_on_sigterm(open_spans)


@contextmanager
def _empty_variables_unset() -> Iterator[None]:
    """The specification takes an empty variable for an unset one. The SDK's exporters do not."""
    empty = {name: value for name, value in os.environ.items() if name.startswith("OTEL_") and not value.strip()}
    for name in empty:
        del os.environ[name]
    try:
        yield
    finally:
        os.environ.update(empty)


def _choices(variable: str, supported: tuple[str, ...]) -> list[str]:
    """The values in a variable's list. As the specification asks, case does not count and a bad one is ignored."""
    values = [value.strip().lower() for value in os.environ.get(variable, "").split(",") if value.strip()]
    for value in values:
        if value not in supported:
            log.warning("%s=%s is ignored: export_traces supports %s", variable, value, ", ".join(supported))
    return [value for value in dict.fromkeys(values) if value in supported or value in _OTHER_EXPORTERS]


def _exporters(
    signal_name: str, endpoint: str | None, default: list[str], console: Callable[[], object]
) -> Iterator[Any]:
    chosen = _choices(f"OTEL_{signal_name.upper()}_EXPORTER", ("otlp", "console", "none")) or default
    if "none" not in chosen:
        if "otlp" in chosen:
            yield _otlp_exporter(signal_name, endpoint)
        if "console" in chosen:
            yield console()


def _send_spans(endpoint: str | None, resource: Resource) -> "_OpenSpans":
    queue_size = None if "OTEL_BSP_MAX_QUEUE_SIZE" in os.environ else QUEUE_SIZE
    exporters = _exporters("traces", endpoint, ["otlp"], ConsoleSpanExporter)
    batches = [BatchSpanProcessor(exporter, max_queue_size=queue_size) for exporter in exporters]
    open_spans = _OpenSpans(batches)
    if batches:
        provider = trace.get_tracer_provider()
        if not isinstance(provider, TracerProvider):
            provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            trace.set_tracer_provider(provider)
        provider.add_span_processor(open_spans)
        _flushers.append(open_spans.send)
    return open_spans


def _send_metrics(endpoint: str | None, resource: Resource, default: list[str]) -> None:
    exporters = _exporters("metrics", endpoint, default, ConsoleMetricExporter)
    if readers := [PeriodicExportingMetricReader(exporter) for exporter in exporters]:
        meters = MeterProvider(readers, resource, shutdown_on_exit=False)
        metrics.set_meter_provider(meters)
        _flushers.append(meters.force_flush)


def _otlp_exporter(signal_name: str, endpoint: str | None) -> object:
    protocols = ("grpc", "http/protobuf")
    chosen = _choices(f"OTEL_EXPORTER_OTLP_{signal_name.upper()}_PROTOCOL", protocols)
    transport = "grpc" if (chosen or _choices("OTEL_EXPORTER_OTLP_PROTOCOL", protocols)) == ["grpc"] else "http"
    module, name = ("trace", "OTLPSpanExporter") if signal_name == "traces" else ("metric", "OTLPMetricExporter")
    with needs_extra("otlp"):
        exporters = importlib.import_module(f"opentelemetry.exporter.otlp.proto.{transport}.{module}_exporter")
    if endpoint is not None and transport == "http":
        endpoint = f"{endpoint.rstrip('/').removesuffix('/v1/traces')}/v1/{signal_name}"
    return getattr(exporters, name)(endpoint=endpoint)


class _OpenSpans(SpanProcessor):
    """Knows the spans that have not ended, so that a terminated process still leaves a whole tree.

    It also stands between the provider and the batches, whose own shutdown waits long for a dead collector.
    """

    def __init__(self, batches: list[BatchSpanProcessor]) -> None:
        self._batches = batches
        self._spans: dict[int, Span] = {}
        on_fork(in_child=self._spans.clear)

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        scope = span.instrumentation_scope
        if scope is not None and scope.name == "agentguard":
            self._spans[span.context.span_id] = span

    def on_end(self, span: ReadableSpan) -> None:
        self._spans.pop(span.context.span_id, None)
        for batches in self._batches:
            batches.on_end(span)

    def send(self) -> None:
        for batches in self._batches:
            batches.force_flush()

    def end_all(self) -> None:
        for span in reversed(self._spans.copy().values()):
            span.set_attributes({names.OUTCOME: "cancelled", names.INTERRUPTED: True})
            span.end()

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return flush()

    def shutdown(self) -> None:
        flush()


def flush(first: Callable[[], None] = lambda: None) -> bool:
    """In threads that can be left behind: the SDK's own timeouts do not hold while the collector is down."""
    deadline = time.monotonic() + _flush_seconds

    def send(flusher: Callable[[], object]) -> None:
        if flusher is _flushers[0]:
            first()
        flusher()

    threads = [start_thread("flush", send, flusher) for flusher in _flushers]
    for thread in threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    return not any(thread.is_alive() for thread in threads)


def _flush_on_sigterm(open_spans: _OpenSpans) -> None:
    if signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        return  # The program shuts itself down, and exit flushes.

    def terminate(number: int, frame: FrameType | None) -> None:
        signal.signal(number, signal.SIG_DFL)
        flush(open_spans.end_all)
        signal.raise_signal(number)

    signal.signal(signal.SIGTERM, terminate)
