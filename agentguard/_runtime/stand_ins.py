"""A thread or task that works for a waiting caller counts as that caller, so that a run sees one line of work."""

import threading
from contextvars import ContextVar, Token

from agentguard._runtime.loop import Loop

_stand_in: ContextVar[tuple[object, object]] = ContextVar("stand-in", default=(None, None))
"""Who stands in, and for whom. Tasks and threads that inherit it are not the first, and so are themselves."""


def task_here(loop: Loop | None) -> object:
    """The running task, or the caller that it stands in for. In blocking code, the thread counts as a task."""
    here = (loop and loop.current_task()) or threading.current_thread()
    worker, caller = _stand_in.get()
    return caller if worker is here else here


def stand_in_for(caller: object, loop: Loop | None = None) -> Token[tuple[object, object]]:
    return _stand_in.set(((loop and loop.current_task()) or threading.current_thread(), caller))
