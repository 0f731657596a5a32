"""Starts processes whose trees end when we say so, or when we die."""

import marshal
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import psutil

from agentguard._isolation.process import tree as trees
from agentguard._isolation.process.environment import native, remove_folder
from agentguard._isolation.process.tree import MARKS, Tree
from agentguard._isolation.process.watcher import WITHDRAWN
from agentguard._runtime.loop import Loop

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
                env={**os.environ, MARKS: trees.WATCHER},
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
        threading.Thread(target=self._keep, args=(process,), name="agentguard-watcher", daemon=True).start()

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


class Child:
    """A process, all that it starts, and perhaps a folder, which it makes and which goes with it."""

    def __init__(self, command: Any, env: Mapping[Any, Any], *, folder: str = "", **options: Any) -> None:
        self.folder = folder
        self.tree = tree = Tree(os.urandom(8).hex(), time.time())
        self.marks = {native(MARKS): native(f"{os.environ.get(MARKS, '')} {tree.mark}".lstrip())}
        # Told first, so that there is no moment at which our death would leave the child behind.
        _watcher.tell(tree.mark, (tree.born, 0, folder))
        try:
            if folder:
                os.mkdir(folder, 0o700)
            self.process = subprocess.Popen(command, env={**env, **self.marks}, **_APART, **options)
        except BaseException:
            self.release()
            raise
        tree.root = self.process.pid
        trees.roots.add(tree.root)
        _watcher.tell(tree.mark, (tree.born, tree.root, folder))

    def end(self, *, escaped: bool = True) -> None:
        """Blocks for the grace at most, unless something survives KILL."""
        trees.end([self.tree], escaped=escaped, reap=self.process.poll)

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
        trees.roots.discard(self.tree.root)
        _watcher.tell(self.tree.mark, None)


async def see_through(clock: Loop, work: Callable[[], object], afterwards: Callable[[], object] = lambda: None) -> None:
    """Wait for blocking ``work``, shielded, but not for ``afterwards``. A native cancellation ends only the wait."""
    done = clock.flag()

    def run() -> None:
        try:
            work()
        finally:
            clock.call_soon(done.set)
            afterwards()

    try:
        threading.Thread(target=run, name="agentguard-ending", daemon=True).start()
    except RuntimeError:  # No more threads are to be had.
        run()
    with clock.scope(shield=True), clock.real_work():
        await done.wait()


def _forget() -> None:
    global _watcher
    _watcher.close()  # Or the watcher would not see our parent die.
    _watcher = _Watcher()
    trees.forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)
