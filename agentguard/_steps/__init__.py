"""One call's path: replay, attempt, retry, hedge, fall back, save."""
