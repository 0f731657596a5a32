"""Flushes the exporter, without importing it where none was set up."""

import sys


def flush_traces() -> None:
    """Send what ``export_traces`` has batched, within its ``flush_timeout``. For workers that leave by ``os._exit``."""
    if otlp := sys.modules.get(f"{__package__}.otlp"):
        otlp.flush()
