"""Keeps workers warm, and decides when to start another."""

import os
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from functools import partial
from typing import Any

from agentguard._isolation.process import priority
from agentguard._isolation.process.child import Child, popen
from agentguard._isolation.process.environment import environment, lasting_folder, without_deadline
from agentguard._isolation.process.pipes import Ends
from agentguard._isolation.worker import definitions
from agentguard._isolation.worker.channel import MAILBOXES, Mailbox, Surroundings
from agentguard._runtime.loop import Flag, Loop
from agentguard._runtime.process import ExitStage, on_exit, on_fork, start_thread

CORES = max(2, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)
MAX_WORKERS = max(64, 2 * CORES)
SHORT_CALL = 0.02
"""A call that has run longer than this is no longer worth waiting for, so hung calls hold nobody up."""
SHORT_START = 1.0
"""The same for a worker that is starting."""
IDLE_SECONDS = 3.0
LOADING_SECONDS = 60.0
"""How long a worker may go on with a slow import after its caller has gone, for the sake of the next one."""

_BOOT = "import sys; sys.path[:] = sys.argv[4:]; from agentguard._isolation.worker.child import main; main()"


class Worker:
    """One process, and what it has been told so far."""

    def __init__(self, *, niced: bool) -> None:
        self.niced = niced
        """A process cannot take its priority back, so such a worker serves only steps of low priority."""
        self.folder = os.path.join(lasting_folder(), f"agentguard-{os.urandom(8).hex()}")
        self.mailboxes = [Mailbox(self.folder, name) for name in MAILBOXES]
        self.unread = bytearray()
        self.surroundings: Surroundings | None = None
        self.versions: dict[int, int] = {}
        self.loaded: set[object] = set()
        self.loading: deque[object] = deque()
        """The functions for which it has yet to say that it is ready."""
        self.calls_made = 0
        self.polled_from = self.poll_pause = 0
        self.since = time.monotonic()
        """When it was last taken or given back."""
        self._prints_to = _outputs()
        self.ends = Ends()
        try:
            self.calls, stdin = self.ends.open(we_write=True)
            self.notices, notices = self.ends.open(we_write=True)
            self.replies, replies = self.ends.open(we_write=False)
            handles, options = _hand_over([notices, replies])
            command = [sys.executable, "-u", "-c", _BOOT, *map(str, handles), self.folder, *map(str, sys.path)]
            command = priority.niced(command) if niced else command
            start = partial(popen, command, stdin=stdin, **options)
            self.child = Child(start, without_deadline(environment()), folder=self.folder)
        except BaseException:
            self.ends.close()
            raise
        self.ends.close_theirs()
        if niced:
            priority.lower_session(self.child.process.pid)

    def is_stuck_loading(self) -> bool:
        if self.loading and not self.unread:
            with suppress(BlockingIOError):
                self.unread += os.read(self.replies, 4096)
        return bool(self.loading and not self.unread)

    def is_intact(self) -> bool:
        return self.child.process.poll() is None and os.access(self.folder, os.F_OK) and self._prints_to == _outputs()

    def is_due_to_retire(self, now: float) -> bool:
        return now - self.since > (LOADING_SECONDS if self.is_stuck_loading() else IDLE_SECONDS) or not self.is_intact()


def _outputs() -> tuple[int, int] | None:
    """Which files our stdout and stderr are. A worker goes on printing to those it was started with."""
    try:
        return os.fstat(1).st_ino, os.fstat(2).st_ino
    except OSError:
        return None


def _hand_over(fds: list[int]) -> tuple[list[int], dict[str, Any]]:
    if sys.platform == "win32":
        import msvcrt

        handles = [msvcrt.get_osfhandle(fd) for fd in fds]
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        return handles, {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles})}
    return fds, {"pass_fds": fds}


class _Waiter:
    flag: Flag

    def wake(self) -> None:
        self.flag.set()


class WorkerPool:
    """Serves every loop in the process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[Worker] = []
        self._busy: set[Worker] = set()
        # One queue for each loop, so that a blocked loop holds up no other.
        self._queues: dict[Loop, deque[_Waiter]] = {}
        self._tended = False

    async def acquire(self, loop: Loop, key: object, *, niced: bool) -> Worker:
        if loop not in self._queues and (worker := self._take(key, niced)):
            return worker
        waiter = _Waiter()
        queue = self._queues.setdefault(loop, deque())
        queue.append(waiter)
        try:
            while True:
                waiter.flag = loop.flag()
                if queue[0] is not waiter:
                    await waiter.flag.wait()
                elif worker := self._take(key, niced):
                    return worker
                else:
                    await loop.wait(waiter.flag, SHORT_CALL / 2)
        finally:
            queue.remove(waiter)
            if queue:
                queue[0].wake()
            else:
                del self._queues[loop]

    def _take(self, key: object, niced: bool) -> Worker | None:
        with self._lock:
            now = time.monotonic()
            # The newest first, so that the surplus of a burst goes unused and retires.
            for worker in reversed(self._idle):
                usable = worker.niced == niced and (key in worker.loading or not worker.is_stuck_loading())
                if usable and worker.is_intact():
                    self._idle.remove(worker)
                    break
            else:
                soon_free = sum(
                    now - each.since < (SHORT_CALL if each.calls_made else SHORT_START)
                    for each in self._busy
                    if each.niced == niced
                )
                if soon_free >= CORES or len(self._busy) + len(self._idle) >= MAX_WORKERS:
                    return None
                worker = Worker(niced=niced)
                self._start_tending()
            worker.since = now
            self._busy.add(worker)
            return worker

    def release(self, loop: Loop, worker: Worker, *, reusable: bool) -> None:
        with self._lock:
            self._busy.discard(worker)
            if reusable:
                worker.since = time.monotonic()
                self._idle.append(worker)
            else:
                worker.ends.close()
        if queue := self._queues.get(loop):
            queue[0].wake()

    def _start_tending(self) -> None:
        if not self._tended:
            start_thread("workers", self._tend)
            self._tended = True
            on_exit(ExitStage.WORKERS, self._end_idle)

    def _tend(self) -> None:
        while True:
            time.sleep(0.2)
            with self._lock:
                now = time.monotonic()
                due = [each for each in self._idle if each.is_due_to_retire(now)]
                self._idle = [each for each in self._idle if each not in due]
                if not (due or self._idle or self._busy):
                    self._tended = False
                    definitions.kept.clear()
                    return
            _retire(due, patience=0.5)

    def _end_idle(self) -> None:
        with self._lock:
            due, self._idle = self._idle, []
        _retire(due, patience=0.05)

    def disown(self) -> None:
        """After a fork: the workers are our parent's."""
        for worker in (*self._idle, *self._busy):
            worker.ends.close()
        WorkerPool.__init__(self)


def _retire(workers: list[Worker], patience: float) -> None:
    """A worker exits by itself when its pipes close, which lets it flush its files and spans."""
    for worker in workers:
        worker.ends.close()
    until = time.monotonic() + patience
    for worker in workers:
        with suppress(subprocess.TimeoutExpired):
            worker.child.process.wait(max(0.0, until - time.monotonic()))
        worker.child.close()


pool = WorkerPool()
on_fork(in_child=pool.disown)
