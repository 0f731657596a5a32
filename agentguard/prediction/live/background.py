"""Threads and log lines for work that must never get in the way."""

import logging
import os
import threading
from collections.abc import Callable

log = logging.getLogger("agentguard")

_MOST_COMPLAINTS = 1000
_complaints: set[str] = set()


def complain(problem: str, error: BaseException) -> None:
    """Log a problem the first time it is met."""
    if problem not in _complaints and len(_complaints) < _MOST_COMPLAINTS:
        _complaints.add(problem)
        log.error("%s (%s: %s)", problem, type(error).__name__, error)


class Chore:
    """A function that runs in a daemon thread, never twice at once."""

    def __init__(self, name: str, function: Callable[[], object]) -> None:
        self._name, self._function = name, function
        self.forget()

    def forget(self) -> None:
        """After a fork, its thread is gone."""
        self._token = threading.Lock()
        self.running = False

    def start(self) -> None:
        if self._token.acquire(blocking=False):
            self.running = True
            try:
                threading.Thread(target=self._run, name=f"agentguard-{self._name}", daemon=True).start()
            except RuntimeError:  # Out of threads, or the interpreter is ending.
                self._end()

    def _run(self) -> None:
        try:
            self._function()
        except Exception as error:
            complain(f"background work ({self._name}) failed; learned limits go on without it", error)
        finally:
            self._end()

    def _end(self) -> None:
        self.running = False
        self._token.release()


def after_fork(function: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)
