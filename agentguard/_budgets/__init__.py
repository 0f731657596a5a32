"""Scopes with deadlines, and what the code inside them can ask and report."""
