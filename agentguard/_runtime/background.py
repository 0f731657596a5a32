"""Work in the background that must never get in the way."""

import threading
from collections.abc import Callable

from agentguard._base.logs import log_once
from agentguard._runtime.process import ProcessExiting, start_thread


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
                start_thread(self._name, self._run)
            except RuntimeError:  # Out of threads, or the interpreter is ending.
                self._end()

    def _run(self) -> None:
        try:
            self._function()
        except ProcessExiting:
            pass
        except Exception as error:
            log_once(f"background work ({self._name}) failed, and the program goes on without it", error)
        finally:
            self._end()

    def _end(self) -> None:
        self.running = False
        self._token.release()
