"""Threads and log lines for work that must never get in the way."""

import atexit
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

log = logging.getLogger("agentguard")

_MOST_COMPLAINTS = 1000
_PATIENCE = 5.0
_POLL = 0.002
_complaints: set[str] = set()


def log_once(problem: str, error: BaseException) -> None:
    """Log a problem the first time it is met."""
    if problem not in _complaints and len(_complaints) < _MOST_COMPLAINTS:
        _complaints.add(problem)
        log.error("%s (%s: %s)", problem, type(error).__name__, error)


class Background:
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
            log_once(f"background work ({self._name}) failed; learned limits go on without it", error)
        finally:
            self._end()

    def _end(self) -> None:
        self.running = False
        self._token.release()


_sections: dict[object, tuple[int, float, bool]] = {}
"""For each one under way: its thread, when waiting for it ends, and whether exit waits too."""
_pausers: set[int] = set()


@contextmanager
def critical_section(*, by_exit: bool = True) -> Iterator[None]:
    """Wrap a short stretch that a fork, or the end of the interpreter, must not meet halfway. Do not nest.

    A child inherits the lock of a half-done import and hangs on it. A daemon thread that comes back from
    onnxruntime while the interpreter is ending aborts the process.
    """
    _watch_process()
    me, section, give_up = threading.get_ident(), object(), time.monotonic() + _PATIENCE
    try:
        while True:
            _sections[section] = me, time.monotonic() + _PATIENCE, by_exit
            if not _pausers - {me} or time.monotonic() > give_up:
                break
            del _sections[section]
            time.sleep(_POLL)
        yield
    finally:
        _sections.pop(section, None)


def _pause(*, exiting: bool = False) -> None:
    _pausers.add(me := threading.get_ident())
    while any(
        thread != me and time.monotonic() < until and (by_exit or not exiting)
        for thread, until, by_exit in _sections.copy().values()
    ):
        time.sleep(_POLL)


def _forget_others() -> None:
    _pausers.clear()
    _sections.clear()


@cache
def _watch_process() -> None:
    atexit.register(_pause, exiting=True)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(
            before=_pause,
            after_in_parent=lambda: _pausers.discard(threading.get_ident()),
            after_in_child=_forget_others,
        )


def after_fork(function: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=function)
