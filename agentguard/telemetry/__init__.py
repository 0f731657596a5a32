"""Events, spans and metrics."""

from agentguard.telemetry.spans import continue_trace, trace_headers

__all__ = ["continue_trace", "trace_headers"]
