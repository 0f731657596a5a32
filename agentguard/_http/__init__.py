"""Clients that stop at the deadline, and servers that continue it."""
