"""Events, spans and metrics."""

import sys

from agentguard.telemetry.spans import continue_trace, trace_headers

__all__ = ["continue_trace", "flush_traces", "trace_headers"]


def flush_traces() -> None:
    """Send what ``export_traces`` has batched, within its ``flush_timeout``. For workers that leave by ``os._exit``."""
    if otlp := sys.modules.get("agentguard.telemetry.otlp"):
        otlp.flush()
