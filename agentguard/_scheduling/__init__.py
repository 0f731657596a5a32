"""Pools, plans and promises: which work goes first, and when it will end."""
