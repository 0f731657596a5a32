"""The life of the process: the one place that starts threads, and that hears of a fork or of the exit.

Before a fork, critical sections end and then the ``before`` hooks run, newest first. After it, the hooks of each side
run, oldest first. At exit, hooks run in the order of ``ExitStage``, and critical sections are closed last.
"""

import atexit
import enum
import os
import sys
import threading
import time
from collections.abc import Callable

from agentguard._base.logs import describe, log

Hook = Callable[[], object]

_PATIENCE = 5.0
_POLL = 0.002


def start_thread(name: str, function: Callable[..., object], *args: object) -> threading.Thread:
    """Start a daemon thread, so that one which hangs never holds up the exit."""
    thread = threading.Thread(target=function, args=args, name=f"agentguard-{name}", daemon=True)
    thread.start()
    return thread


_before_fork: list[Hook] = []
_in_parent: list[Hook] = []
_in_child: list[Hook] = []


def on_fork(*, before: Hook | None = None, in_parent: Hook | None = None, in_child: Hook | None = None) -> None:
    """Have functions called around every ``fork`` of this process, where the platform has one.

    Args:
        before: Called ahead of the fork, to take a lock or close a connection.
        in_parent: Called afterwards in the parent.
        in_child: Called afterwards in the child, which has none of the parent's threads.
    """
    for hooks, hook in ((_before_fork, before), (_in_parent, in_parent), (_in_child, in_child)):
        if hook is not None:
            hooks.append(hook)


class ExitStage(enum.IntEnum):
    """Each stage may still use those after it."""

    WORKERS = enum.auto()
    HISTORY = enum.auto()
    TELEMETRY = enum.auto()
    STORES = enum.auto()


_at_exit: dict[Hook, ExitStage] = {}
_exit_is_watched_in = 0


def on_exit(stage: ExitStage, hook: Hook) -> None:
    """Have ``hook`` called once as the process ends, however often it is given. Give it again after a fork."""
    global _exit_is_watched_in
    _at_exit[hook] = stage
    if _exit_is_watched_in != os.getpid():
        _exit_is_watched_in = os.getpid()
        atexit.register(_exit)
        if "multiprocessing.util" in sys.modules:
            from multiprocessing import parent_process, util

            if parent_process() is not None:  # Such a worker ends without running atexit.
                util.Finalize(None, _exit, exitpriority=0)


def _exit() -> None:
    global _exiting_thread
    while _at_exit:
        hook = min(_at_exit.copy().items(), key=lambda entry: entry[1])[0]
        del _at_exit[hook]
        _call([hook])
    _exiting_thread = threading.get_ident()
    _await_sections(exiting=True)


def _call(hooks: list[Hook]) -> None:
    for hook in hooks:
        try:
            hook()
        except Exception as error:
            log.error("%r failed: %s", hook, describe(error))


class ProcessExiting(RuntimeError):
    """A critical section was refused, because the interpreter is ending."""


_sections: "set[critical_section]" = set()
_forking_threads: set[int] = set()
_exiting_thread: int | None = None


class critical_section:
    """A short stretch that a fork, or the end of the interpreter, must not meet halfway.

    A child inherits the lock of a half-done import and hangs on it. A daemon thread that comes back from onnxruntime
    while the interpreter is ending aborts the process. With ``by_exit``, the exit waits for the section, and once it
    has begun another thread gets ``ProcessExiting`` instead of entering.
    """

    __slots__ = ("by_exit", "thread")

    def __init__(self, *, by_exit: bool = True) -> None:
        self.by_exit = by_exit
        self.thread = threading.get_ident()

    def __enter__(self) -> None:
        _sections.add(self)
        if _forking_threads:
            self._let_forks_pass()
        if self.by_exit:
            if _exiting_thread not in (None, self.thread):
                _sections.discard(self)
                raise ProcessExiting("the process is ending")
            if not _exit_is_watched_in:
                on_exit(ExitStage.STORES, lambda: None)

    def __exit__(self, *exc_info: object) -> None:
        _sections.discard(self)

    def _let_forks_pass(self) -> None:
        if any(other is not self and other.thread == self.thread for other in _sections.copy()):
            return  # The fork is waiting for the section around this one.
        give_up = time.monotonic() + _PATIENCE
        while _forking_threads - {self.thread} and time.monotonic() < give_up:
            _sections.discard(self)
            time.sleep(_POLL)
            _sections.add(self)


def _await_sections(*, exiting: bool) -> None:
    me, give_up = threading.get_ident(), time.monotonic() + _PATIENCE
    while time.monotonic() < give_up and any(
        section.thread != me and (section.by_exit or not exiting) for section in _sections.copy()
    ):
        time.sleep(_POLL)


def _prepare_fork() -> None:
    _forking_threads.add(threading.get_ident())
    _await_sections(exiting=False)
    _call(_before_fork[::-1])


def _resume_parent() -> None:
    _call(_in_parent.copy())
    _forking_threads.discard(threading.get_ident())


def _resume_child() -> None:
    _forking_threads.clear()
    _sections.clear()
    _call(_in_child.copy())


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare_fork, after_in_parent=_resume_parent, after_in_child=_resume_child)
