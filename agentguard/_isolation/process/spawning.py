"""Starts a process in a session of its own, with a third of the work that ``subprocess.Popen`` does."""

import os
import signal
import sys
import threading
from typing import Protocol

from agentguard._isolation.process.environment import Variables

CAN_SPAWN = sys.platform == "linux"


class Process(Protocol):
    """What we use of ``subprocess.Popen``."""

    pid: int

    def poll(self) -> int | None: ...
    def wait(self) -> int: ...


class Spawned:
    """Unlike with ``Popen``, the child keeps the descriptors that this process has inherited. Its stdin is empty."""

    def __init__(self, command: list[str], variables: Variables, stdout: int, stderr: int) -> None:
        self._code: int | None = None
        self._collecting = threading.Lock()
        self.pid = os.posix_spawnp(
            command[0],
            command,
            variables,
            file_actions=[
                (os.POSIX_SPAWN_DUP2, stdout, 1),
                (os.POSIX_SPAWN_DUP2, stderr, 2),
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
            ],
            setsid=True,
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # Python ignores these.
        )

    def poll(self) -> int | None:
        if self._code is None and self._collecting.acquire(blocking=False):
            try:
                self._collect(os.WNOHANG)
            finally:
                self._collecting.release()
        return self._code

    def wait(self) -> int:
        with self._collecting:
            self._collect(0)
        assert self._code is not None
        return self._code

    def _collect(self, flags: int) -> None:
        if self._code is None:
            pid, status = os.waitpid(self.pid, flags)
            if pid:
                self._code = os.waitstatus_to_exitcode(status)
