"""What a replay needs to know of the event loop's tasks. None of it is part of a call's identity."""

import asyncio
import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from itertools import islice
from types import FrameType
from typing import Any
from zlib import crc32

from agentguard._runtime.loop import Loop

_PLUMBING = (
    "agentguard",
    "agents",
    "anyio",
    "asyncio",
    "contextlib",
    "langchain",
    "langgraph",
    "mcp",
    "pydantic",
    "trio",
)
_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_NAMES = frozenset({str, int})
_MOST_PARTS = 8
_LONGEST_NAME = 200
_NO_HINT = b"-"


def current_hint() -> bytes:
    """A digest of what the running task was started with, which tells apart tasks that begin with identical calls."""
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
    while frame is not None and not frame.f_code.co_flags & _ASYNC:
        frame = frame.f_back
    frames = []
    while frame is not None and frame.f_code.co_flags & _ASYNC:
        frames.append(frame)
        frame = frame.f_back
    return _hint(reversed(frames))


def pooled_work_hint() -> bytes:
    """The same for the work that a ``ThreadPoolExecutor`` has given to this thread. Empty in any other thread."""
    frame: FrameType | None = sys._getframe(1)  # noqa: SLF001
    frames = []
    while frame is not None and frame.f_globals.get("__name__") != "concurrent.futures.thread":
        frames.append(frame)
        frame = frame.f_back
    return b"" if frame is None else _hint(reversed(frames))


def hint_of(task: object) -> bytes:
    """The same for a task that is suspended."""
    return _hint(_frames_of(task))


@functools.lru_cache(1024)
def _is_plumbing(module: str) -> bool:
    return module.partition(".")[0].partition("_")[0] in _PLUMBING


def _hint(frames: Iterable[FrameType]) -> bytes:
    for frame in frames:
        if _is_plumbing(frame.f_globals.get("__name__", "")):
            continue
        code, values = frame.f_code, frame.f_locals
        names = [_names_in(values.get(name)) for name in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
        return crc32(ascii((code.co_name, names)).encode()).to_bytes(4)
    return _NO_HINT


def _names_in(value: Any) -> list[object]:
    """The strings and whole numbers that are, or are directly in, an argument. Lists are left out, as they grow."""
    parts: Iterable[Any]
    if type(value) is dict:
        parts = value.values()
    elif type(value) in _NAMES or isinstance(value, tuple):
        parts = value if isinstance(value, tuple) else (value,)
    else:
        parts = getattr(value, "__dict__", {}).values()
    found = [part for part in islice(parts, _MOST_PARTS) if type(part) in _NAMES]
    return [part[:_LONGEST_NAME] if type(part) is str else part & 0xFFFFFFFF for part in found]


def _frames_of(task: Any) -> Iterator[FrameType]:
    awaited: Any = task.get_coro() if isinstance(task, asyncio.Task) else getattr(task, "coro", None)
    while (frame := getattr(awaited, "cr_frame", None)) is not None:
        yield frame
        awaited = awaited.cr_await


def has_ended(task: object) -> bool:
    if isinstance(task, asyncio.Task):
        return task.done()
    return hasattr(task, "coro") and getattr(task.coro, "cr_frame", None) is None


def waits_for_work(task: object) -> bool:
    """Whether it is blocked on a queue or a channel."""
    return any(frame.f_code.co_name in ("get", "receive") for frame in _frames_of(task))


def waits_for_lock(task: object) -> bool:
    """Whether it is blocked on a lock or a semaphore."""
    return any(frame.f_code.co_name.startswith("acquire") for frame in _frames_of(task))


def error_was_collected(task: object) -> bool | None:
    """Whether another task has taken the error that ended this one. None if it is not known to have ended in one."""
    if not isinstance(task, asyncio.Task):
        return None
    if not task.done() or task.cancelled():
        return task.done()
    # asyncio keeps this to warn of errors that nobody retrieved; calling exception() first would clear it.
    if getattr(task, "_log_traceback", False):
        return False
    return None if task.exception() is None else True


def live_tasks(loop: Loop) -> list[object]:
    if isinstance(loop.native, asyncio.AbstractEventLoop):
        return list(asyncio.all_tasks(loop.native))
    trio = sys.modules.get("trio")
    if trio is None or not trio.lowlevel.in_trio_task():
        return []
    tasks = [trio.lowlevel.current_root_task()]
    for task in tasks:
        tasks += [child for nursery in task.child_nurseries for child in nursery.child_tasks]
    return [task for task in tasks if not task.name.startswith(("<init>", "<TrioToken"))]
