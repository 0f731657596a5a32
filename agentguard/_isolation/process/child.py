"""Starts processes whose trees end when we say so, or when we die."""

import marshal
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Generic, TypeVar

import psutil

from agentguard._isolation.process.environment import Variables, lasting_folder, native, remove_folder
from agentguard._isolation.process.spawning import Process
from agentguard._isolation.process.tree import MARKS, WATCHER, Tree, end_trees, forget_trees, roots
from agentguard._isolation.process.watcher import WITHDRAWN
from agentguard._runtime.loop import Loop
from agentguard._runtime.process import on_fork, start_thread

WATCHER_IDLE_SECONDS = 1.0

_APART: dict[str, Any]
if sys.platform == "win32":
    _APART = {"creationflags": subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    _APART = {"start_new_session": True}


class _Watcher:
    """Our end of watcher.py, which runs while there is something to watch."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.pipe: int | None = None
        self.watched: dict[str, tuple[float, int, str]] = {}
        self.last_used = 0.0

    def tell(self, mark: str, entry: tuple[float, int, str] | None) -> None:
        with self.lock:
            self.last_used = time.monotonic()
            if entry is None:
                self.watched.pop(mark, None)
            else:
                self.watched[mark] = entry
            if self.pipe is not None:
                try:
                    os.write(self.pipe, marshal.dumps((mark, entry)))
                except OSError:
                    self.close()
            self._start_if_needed()

    def _start_if_needed(self) -> None:
        if self.pipe is not None or not self.watched:
            return
        here = os.path.dirname(os.path.abspath(__file__))
        libraries = os.path.dirname(os.path.dirname(psutil.__file__))
        theirs, ours = os.pipe()
        try:
            process = subprocess.Popen(
                [sys.executable, "-S", "-P", os.path.join(here, "watcher.py"), here, libraries],
                stdin=theirs,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd=os.path.abspath(os.sep),
                env={**os.environ, MARKS: WATCHER},
                **_APART,
            )
        except BaseException:
            os.close(ours)
            raise
        finally:
            os.close(theirs)
        self.pipe, self.process = ours, process
        for item in self.watched.items():
            os.write(ours, marshal.dumps(item))
        start_thread("watcher", self._keep, process)

    def _keep(self, process: "subprocess.Popen[bytes]") -> None:
        """Retire it when idle, and replace it if it is killed."""
        while True:
            time.sleep(WATCHER_IDLE_SECONDS / 4)
            with self.lock:
                if self.process is not process or self.pipe is None:
                    break
                idle = not self.watched and time.monotonic() - self.last_used > WATCHER_IDLE_SECONDS
                if idle or process.poll() is not None:
                    self.close()
                    self._start_if_needed()
                    break
        process.wait()

    def close(self) -> None:
        if self.pipe is not None:
            os.close(self.pipe)
            self.pipe = None


_watcher = _Watcher()


P = TypeVar("P", bound=Process, covariant=True)


def popen(command: str | list[str], variables: Variables, **options: Any) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(command, env=variables, shell=isinstance(command, str), **_APART, **options)


class Child(Generic[P]):
    """A process, all that it starts, and perhaps a folder, which it makes and which goes with it."""

    def __init__(self, start: Callable[[Variables], P], variables: Variables, *, folder: str = "") -> None:
        """``start`` starts the process, in a session of its own, with the environment that it is given."""
        self.folder = folder
        self.tree = tree = Tree(os.urandom(8).hex(), time.time())
        self.marks = {native(MARKS): native(f"{os.environ.get(MARKS, '')} {tree.mark}".lstrip())}
        # Told first, so that there is no moment at which our death would leave the child behind.
        _watcher.tell(tree.mark, (tree.born, 0, folder))
        try:
            if folder:
                os.mkdir(folder, 0o700)
            self.process = start(variables | self.marks)
        except BaseException:
            self.release()
            raise
        tree.root = self.process.pid
        roots.add(tree.root)
        _watcher.tell(tree.mark, (tree.born, tree.root, folder))

    def end(self, *, escaped: bool = True) -> None:
        """Blocks for the grace at most, unless something survives KILL."""
        end_trees([self.tree], start_thread, escaped=escaped, reap=self.process.poll)

    def close(self, *, escaped: bool = True) -> None:
        self.end(escaped=escaped)
        self.release()

    def withdraw_folder(self) -> None:
        """Make its folder's name vanish at once. Deleting what it holds may take long."""
        with suppress(OSError):
            os.rename(self.folder, self.folder + WITHDRAWN)
            self.folder += WITHDRAWN

    def release(self) -> None:
        """Remove its folder and stop watching it."""
        if self.folder:
            remove_folder(self.folder)
        roots.discard(self.tree.root)
        _watcher.tell(self.tree.mark, None)


@contextmanager
def watched_folder() -> Iterator[str]:
    """A temporary folder that is removed even if this process is killed."""
    mark = os.urandom(8).hex()
    folder = os.path.join(lasting_folder(), f"agentguard-{mark}")
    _watcher.tell(mark, (time.time(), 0, folder))
    try:
        os.mkdir(folder, 0o700)
        yield folder
    finally:
        remove_folder(folder)
        _watcher.tell(mark, None)


async def see_through(loop: Loop, work: Callable[[], object], afterwards: Callable[[], object] = lambda: None) -> None:
    """Wait for blocking ``work``, shielded, but not for ``afterwards``. A native cancellation ends only the wait."""
    done = loop.flag()

    def run() -> None:
        try:
            work()
        finally:
            loop.call_soon(done.set)
            afterwards()

    try:
        start_thread("ending", run)
    except RuntimeError:  # No more threads are to be had.
        run()
    with loop.real_work():
        await loop.wait(done, shielded=True)


def _forget() -> None:
    global _watcher
    _watcher.close()  # Or the watcher would not see our parent die.
    _watcher = _Watcher()
    forget_trees()


on_fork(in_child=_forget)
