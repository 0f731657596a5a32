"""Opt-in export over OTLP, which never holds up the work or the exit for long."""

import atexit
import importlib
import os
import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from opentelemetry import context, metrics, trace
from opentelemetry.context import Context
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._base.extras import needs_extra
from agentguard._telemetry import conventions as names

QUEUE_SIZE = 32_768
"""A resumed scan replays thousands of steps in a moment, and the SDK's 2,048 would drop most of their spans."""

_flushers: list[Callable[[], object]] = []
_flush_seconds = 1.0


def export_traces(
    endpoint: str | None = None,
    *,
    service_name: str | None = None,
    with_metrics: bool | None = None,
    flush_timeout: Seconds = 1,
) -> None:
    """Send spans to an OTLP collector such as Jaeger. The standard ``OTEL_*`` variables apply.

    ``endpoint`` is the collector's base URL. Metrics go too if asked for here, or by ``OTEL_METRICS_EXPORTER=otlp``
    or ``OTEL_EXPORTER_OTLP_METRICS_ENDPOINT``. Exit and SIGTERM wait at most ``flush_timeout`` for the last batch.
    Calling it again does nothing.
    """
    global _flush_seconds
    seconds = checks.positive_seconds("flush_timeout", flush_timeout)
    if endpoint is not None and not checks.text("endpoint", endpoint).startswith(("http://", "https://")):
        raise ValueError("endpoint must be a URL that starts with http:// or https://")
    if _flushers:
        return
    _flush_seconds = seconds
    resource = Resource.create(
        {} if service_name is None else {SERVICE_NAME: checks.text("service_name", service_name)}
    )
    queue_size = None if "OTEL_BSP_MAX_QUEUE_SIZE" in os.environ else QUEUE_SIZE
    batches = BatchSpanProcessor(_exporter("traces", endpoint), max_queue_size=queue_size)
    provider = trace.get_tracer_provider()
    if not isinstance(provider, TracerProvider):
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        trace.set_tracer_provider(provider)
    open_spans = _OpenSpans(batches)
    provider.add_span_processor(open_spans)
    _flushers.append(batches.force_flush)

    if with_metrics is None:
        with_metrics = os.environ.get("OTEL_METRICS_EXPORTER") == "otlp"
        with_metrics |= "OTEL_EXPORTER_OTLP_METRICS_ENDPOINT" in os.environ
    if with_metrics:
        reader = PeriodicExportingMetricReader(_exporter("metrics", endpoint))
        meters = MeterProvider([reader], resource, shutdown_on_exit=False)
        metrics.set_meter_provider(meters)
        _flushers.append(meters.force_flush)

    if "TRACEPARENT" in os.environ:  # Set by the run_process that started us.
        carrier = {name: os.environ.get(name.upper(), "") for name in ("traceparent", "tracestate")}
        context.attach(TraceContextTextMapPropagator().extract(carrier))
    atexit.register(flush, open_spans.end_all)
    if threading.current_thread() is threading.main_thread():
        _flush_on_sigterm(open_spans)


def _exporter(signal_name: str, endpoint: str | None) -> Any:
    protocol = os.environ.get(f"OTEL_EXPORTER_OTLP_{signal_name.upper()}_PROTOCOL") or os.environ.get(
        "OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf"
    )
    if protocol not in ("grpc", "http/protobuf"):
        raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf, not {protocol!r}")
    transport = protocol.partition("/")[0]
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

    def __init__(self, batches: BatchSpanProcessor) -> None:
        self._batches = batches
        self._spans: dict[int, Span] = {}
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._spans.clear)

    def on_start(self, span: Span, parent_context: Context | None = None) -> None:
        scope = span.instrumentation_scope
        if scope is not None and scope.name == "agentguard":
            self._spans[span.context.span_id] = span

    def on_end(self, span: ReadableSpan) -> None:
        self._spans.pop(span.context.span_id, None)
        self._batches.on_end(span)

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

    threads = [threading.Thread(target=send, args=(flusher,), daemon=True) for flusher in _flushers]
    for thread in threads:
        thread.start()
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
