"""Errors as plain data, for the journal and for a worker that cannot pickle one."""
