"""``agentguard scan``: any scanner over many items, on time and resumable."""
