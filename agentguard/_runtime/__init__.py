"""The event loop, background threads, and the life of the process."""
