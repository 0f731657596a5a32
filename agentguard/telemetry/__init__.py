"""Events, spans and metrics."""
