"""The statistics of durations. Nothing here starts a thread or touches a store."""
