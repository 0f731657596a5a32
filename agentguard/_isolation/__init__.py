"""Threads, tasks and processes that can be left behind or ended."""
