"""Carry a trace across a boundary, and send what has been batched."""

from agentguard._telemetry.flushing import flush_traces
from agentguard._telemetry.spans import continue_trace, trace_headers

__all__ = ["continue_trace", "flush_traces", "trace_headers"]
