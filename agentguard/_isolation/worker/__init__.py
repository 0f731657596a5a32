"""Warm processes that run isolated steps."""
