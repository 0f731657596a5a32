"""The history of attempts: recording it, and asking questions of it."""
