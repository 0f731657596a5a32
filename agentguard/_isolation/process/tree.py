"""Finds and ends everything that one process started.

The watcher loads this file without the package, so it imports nothing from agentguard.

A process can start a session but never join one, so a tree is a set of sessions. Asking for each process's session
is cheap, and only the few sessions younger than the tree need a closer look.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import psutil

GRACE = 0.2
"""Seconds between TERM and KILL."""
KILL_PATIENCE = 1.0
"""How long to wait for what even KILL does not end at once, such as a read from a dead disk."""
MARKS = "AGENTGUARD_TREES"
"""Lists the trees that a process belongs to. It finds those that have left both their session and their parent."""
WATCHER = "watcher"
"""The mark of a process that ends by itself, after cleaning up for its owner."""

_GONE = (psutil.Error, OSError)

StartThread = Callable[[str, Callable[[], object]], object]

roots: set[int] = set()
"""The first processes of our own trees."""


class _Census:
    """One look at the machine's processes, which any number of trees can share."""

    def __init__(self) -> None:
        self.sessions: dict[int, list[int]] = {}
        self._started: dict[int, float] = {}
        self._origins: dict[int, set[int | str]] = {}
        if sys.platform != "win32":
            for pid in psutil.pids():
                try:
                    session = os.getsid(pid)
                except OSError:
                    continue
                self.sessions.setdefault(session, []).append(pid)
        self.sessions.pop(0, None)  # The kernel's own, and those that began outside our container.
        self.strangers = self.sessions.keys() - roots

    def started(self, session: int) -> float:
        if session not in self._started:
            pids = self.sessions[session]
            self._started[session] = time.time()
            with suppress(*_GONE):
                self._started[session] = psutil.Process(session if session in pids else pids[0]).create_time()
        return self._started[session]

    def origins(self, session: int) -> set[int | str]:
        """The parents and marks of its processes."""
        if session not in self._origins:
            origins = self._origins[session] = set()
            for pid in self.sessions[session]:
                with suppress(*_GONE):
                    process = psutil.Process(pid)
                    origins.add(process.ppid())
                    origins.update(process.environ().get(MARKS, "").split())
        return self._origins[session]


class Tree:
    """``root`` is the first process, which leads a session of its own. It is 0 until that has started."""

    def __init__(self, mark: str, born: float, root: int = 0) -> None:
        self.mark = mark
        self.born = born
        self.root = root
        self._escaped: set[int] = set()
        self._foreign: set[int] = set()
        self._seen: set[psutil.Process] = set()

    def members(self, census: _Census | None = None, *, escaped: bool = True) -> list[int]:
        """The ids of its processes, zombies too. ``escaped`` looks also for sessions that they have started."""
        if sys.platform == "win32":
            return self._descendants()
        census = census or _Census()
        # An id is free for reuse once its session is empty.
        self._escaped = self._escaped & census.strangers
        self._foreign = self._foreign & census.strangers
        ours = {self.root, *self._escaped}
        found = [pid for session in ours for pid in census.sessions.get(session, ())]
        if not escaped:
            return found
        unknown = census.strangers - ours - self._foreign
        # Start times are counted from a boot time in whole seconds.
        young = {each for each in unknown if census.started(each) >= self.born - 2}
        young = {each for each in young if WATCHER not in census.origins(each)}
        self._foreign = self._foreign | (unknown - young)
        while claimed := {each for each in young if not census.origins(each).isdisjoint([self.mark, *found])}:
            young -= claimed
            self._escaped = self._escaped | claimed
            found += [pid for session in claimed for pid in census.sessions[session]]
        return found

    def outlives_its_root(self) -> bool:
        """Whether its session has any process left, once the root has been collected."""
        # Ids are given out in order, so after a short command only the few since the root's can be its children.
        newest = _newest_pid() if time.time() - self.born < 0.25 else 0
        if not 0 <= newest - self.root < 64:
            return bool(self.members(escaped=False))
        for pid in range(self.root + 1, newest + 1):
            try:
                if os.getsid(pid) == self.root:
                    return True
            except OSError:
                continue
        return False

    def _descendants(self) -> list[int]:
        with suppress(*_GONE):
            if not self._seen and self.root:
                self._seen.add(psutil.Process(self.root))
        for process in list(self._seen):
            with suppress(*_GONE):
                self._seen.update(process.children(recursive=True))
        return [process.pid for process in self._seen if process.is_running()]


class _Ending:
    def __init__(self, tree: Tree, escaped: bool, reap: Callable[[], object]) -> None:
        self._tree, self._escaped, self._reap = tree, escaped, reap
        self._asked: set[int] = set()
        self._since: float | None = None
        self.done = threading.Event()

    def advance(self, census: _Census) -> float | None:
        """Returns how soon to look again; None once it is over."""
        self._reap()
        members = self._tree.members(census, escaped=self._escaped)
        if self._since is None:
            self._since = time.monotonic()
        elif not any(_is_alive(pid, collect=pid != self._tree.root) for pid in members):
            self._reap()
            return None
        waited = time.monotonic() - self._since
        if waited < GRACE:
            _signal(members, self._asked, kill=False)
            return min(0.0005 + waited / 4, 0.01, GRACE - waited)
        _signal(members, set(), kill=True)
        return min(0.0005 + (waited - GRACE) / 4, 0.01) if waited < GRACE + KILL_PATIENCE else None

    def kill_blindly(self) -> None:
        if self._tree.root:
            _signal([self._tree.root], set(), kill=True)


class _Ender:
    """Ends all trees from one thread at a time, so that a hundred that expire together share a census."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._endings: list[_Ending] = []
        self._added = threading.Event()
        self._running = False

    def see_to(self, endings: list[_Ending], start_thread: StartThread) -> None:
        with self._lock:
            self._endings += endings
            self._added.set()
            running, self._running = self._running, True
        # The first to come does the work, since each hand-over between threads makes its caller later.
        if not running and self._run(until=endings):
            try:
                start_thread("ender", self._run)
            except RuntimeError:  # The interpreter is exiting, or no more threads are to be had.
                self._run()
        for ending in endings:
            ending.done.wait()

    def _run(self, until: list[_Ending] | None = None) -> bool:
        """Returns whether any endings are left."""
        pause = 0.0
        while True:
            with self._lock:
                self._endings = [each for each in self._endings if not each.done.is_set()]
                self._running = bool(self._endings)
                if not self._running or (until and all(each.done.is_set() for each in until)):
                    return self._running
            self._added.wait(pause)
            self._added.clear()
            pause = self._round(self._endings.copy())

    def _round(self, endings: list[_Ending]) -> float:
        pauses = []
        try:
            census = _Census()
            for ending in endings:
                if (pause := ending.advance(census)) is None:
                    ending.done.set()
                else:
                    pauses.append(pause)
        except Exception:  # Out of descriptors, say, so that /proc cannot be read. The callers must still be freed.
            for ending in endings:
                if not ending.done.is_set():
                    ending.kill_blindly()
                    ending.done.set()
        return min(pauses, default=0.0)


_ender = _Ender()


def end_trees(
    trees: Iterable[Tree], start_thread: StartThread, *, escaped: bool = True, reap: Callable[[], object] = lambda: None
) -> None:
    """TERM, a grace, then KILL. Blocks until nothing is left. ``reap`` collects the root, if it is our child."""
    _ender.see_to([_Ending(tree, escaped, reap) for tree in trees], start_thread)


def forget_trees() -> None:
    """After a fork."""
    global _ender
    _ender = _Ender()
    roots.clear()


def _newest_pid() -> int:
    """0 where the system does not say."""
    try:
        fd = os.open("/proc/sys/kernel/ns_last_pid", os.O_RDONLY)
        try:
            return int(os.read(fd, 32))
        finally:
            os.close(fd)
    except (OSError, ValueError):
        return 0


def _is_alive(pid: int, *, collect: bool) -> bool:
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
