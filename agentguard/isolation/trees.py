"""Finds and ends everything that one process started.

The watcher loads this file without the package, so it imports nothing from agentguard.

A process can start a session but never join one, so a tree is a set of sessions. Asking for each process's session
is cheap, and only the few sessions younger than the tree need a closer look.
"""

import os
import signal
import sys
import time
from collections.abc import Callable, Container, Iterable
from contextlib import suppress

import psutil

GRACE = 0.25
"""Seconds between TERM and KILL."""
KILL_PATIENCE = 1.0
"""How long to wait for what even KILL does not end at once, such as a read from a dead disk."""
MARKS = "AGENTGUARD_TREES"
"""Lists the trees that a process belongs to. It finds those that have left both their session and their parent."""
WATCHER = "watcher"
"""The mark of a process that ends by itself, after cleaning up for its owner."""

_GONE = (psutil.Error, OSError)


class Tree:
    """``root`` is the first process, which leads a session of its own. It is 0 until that has started."""

    def __init__(self, mark: str, born: float, root: int = 0, others: Container[int] = ()) -> None:
        self.mark = mark
        self.born = born
        self.root = root
        self._others = others
        self._sessions: set[int] = set()
        self._foreign = {0}
        self._seen: set[psutil.Process] = set()

    def members(self, *, escaped: bool = True) -> list[int]:
        """The ids of its processes, zombies too. ``escaped`` looks also for sessions that they have started."""
        if sys.platform == "win32":
            return self._descendants()
        sessions: dict[int, list[int]] = {}
        for pid in psutil.pids():
            try:
                sessions.setdefault(os.getsid(pid), []).append(pid)
            except OSError:
                continue
        # An id is free for reuse once its session is empty.
        self._sessions &= sessions.keys()
        self._foreign &= sessions.keys()
        found = [pid for session in {self.root, *self._sessions} - {0} for pid in sessions.pop(session, ())]
        while escaped:
            unknown = (each for each in sessions if each and each not in self._foreign and each not in self._others)
            ours = [session for session in unknown if self._claims(session, sessions[session], found)]
            self._sessions.update(ours)
            found += [pid for session in ours for pid in sessions.pop(session)]
            escaped = bool(ours)
        return found

    def _claims(self, session: int, pids: list[int], members: list[int]) -> bool:
        processes = []
        for pid in pids:
            with suppress(*_GONE):
                processes.append(process := psutil.Process(pid))
                # Start times are counted from a boot time in whole seconds.
                if process.create_time() < self.born - 2:
                    self._foreign.add(session)
                    return False
        for process in processes:
            with suppress(*_GONE):
                marks = []
                with suppress(psutil.AccessDenied):
                    marks = process.environ().get(MARKS, "").split()
                if WATCHER not in marks and (self.mark in marks or process.ppid() in members):
                    return True
        return False

    def _descendants(self) -> list[int]:
        with suppress(*_GONE):
            if not self._seen and self.root:
                self._seen.add(psutil.Process(self.root))
        for process in list(self._seen):
            with suppress(*_GONE):
                self._seen.update(process.children(recursive=True))
        return [process.pid for process in self._seen if process.is_running()]


def end(trees: Iterable[Tree], *, escaped: bool = True, reap: Callable[[], object] = lambda: None) -> None:
    """TERM, a grace, then KILL. Blocks until nothing is left. ``reap`` collects the root, if it is our child."""
    trees = list(trees)

    def survivors() -> list[int]:
        reap()
        roots = [tree.root for tree in trees]
        return [pid for tree in trees for pid in tree.members(escaped=escaped) if _is_alive(pid, pid not in roots)]

    left = survivors()
    started = time.monotonic()
    asked: set[int] = set()
    while left:
        waited = time.monotonic() - started
        if waited < GRACE:
            _signal(left, asked, kill=False)
            time.sleep(min(0.0005 + waited / 4, 0.01, GRACE - waited))
        else:
            _signal(left, set(), kill=True)
            if waited > GRACE + KILL_PATIENCE:
                break
            time.sleep(0.0005 + (waited - GRACE) / 4)
        left = survivors()
    reap()


def _is_alive(pid: int, collect: bool) -> bool:
    with suppress(*_GONE):
        process = psutil.Process(pid)
        # The first thread shows as a zombie while the others are still on their way out.
        if process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1:
            return True
        if collect and sys.platform != "win32":
            os.waitpid(pid, os.WNOHANG)  # Orphans are ours where we are process 1, as in a container.
    return False


def _signal(pids: list[int], groups: set[int], *, kill: bool) -> None:
    """``groups`` holds the process groups that have had this signal, and gains the rest."""
    for pid in pids:
        with suppress(*_GONE):
            if sys.platform == "win32":
                psutil.Process(pid).kill()
            # By group, which also reaches a child that is being forked just now.
            elif (group := os.getpgid(pid)) not in groups:
                groups.add(group)
                os.killpg(group, signal.SIGKILL if kill else signal.SIGTERM)
                os.killpg(group, signal.SIGCONT)
