"""The store protocol, and the stores that need no server."""
