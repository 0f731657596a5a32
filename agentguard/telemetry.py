"""Carry a trace across a boundary, send what has been batched, and label log records."""

from agentguard._telemetry.events import add_log_context
from agentguard._telemetry.flushing import flush_traces
from agentguard._telemetry.spans import continue_trace, trace_headers

__all__ = ["add_log_context", "continue_trace", "flush_traces", "trace_headers"]
