"""A dashboard over a store: ``agentguard dashboard`` serves it live, and ``agentguard report`` writes it to a file."""
