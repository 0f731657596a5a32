"""Guards an agent's loop, whatever runs it: tool calls, model calls, and what the model is told."""
