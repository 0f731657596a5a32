"""Reports what the event loop cannot: that it is blocked, or that work on it ignores cancellation.

One daemon thread serves all loops, and ends as soon as none has an open budget.
"""

import gc
import sys
import threading
import time
import weakref
from types import FrameType

from agentguard._runtime.loop import Loop, OpenScope
from agentguard._runtime.process import on_fork, start_thread
from agentguard._telemetry.events import LoopBlocked, Overrun, emit

TICK = 0.1
BLOCKED_TICKS = 2
STUBBORN_SECONDS = 0.5


class _Watch:
    def __init__(self, loop: Loop) -> None:
        self.loop = loop
        self.pinged_at: float | None = None
        self.suspect: OpenScope | None = None
        self.ticks = 0
        self.next_sweep = 0.0
        self.overdue: weakref.WeakKeyDictionary[OpenScope, int] = weakref.WeakKeyDictionary()

    def pong(self) -> None:
        self.pinged_at = None

    def tick(self) -> bool:
        """Returns false once the loop has ended."""
        now = time.monotonic()
        pinged_at = self.pinged_at
        if pinged_at is not None:
            self.look_for_blocker(now - pinged_at)
            return self.loop.call_soon(self.pong)
        self.suspect = None
        if now >= self.next_sweep:
            self.look_for_stubborn()
            self.next_sweep = now + 100 * (time.monotonic() - now)
        self.pinged_at = now
        return self.loop.call_soon(self.pong)

    def look_for_blocker(self, seconds: float) -> None:
        running = (budget for budget, task in reversed(self.loop.live.copy().items()) if self.loop.is_running(task))
        suspect = next(running, None)
        # A loop that is merely busy runs a different budget at each look.
        self.ticks = self.ticks + 1 if suspect is self.suspect else 1
        self.suspect = suspect
        if suspect is not None and self.ticks == BLOCKED_TICKS and (frame := _frame_of(self.loop.thread)) is not None:
            emit(LoopBlocked(suspect.path, seconds, f"{frame.f_code.co_filename}:{frame.f_lineno}"), suspect.call)

    def look_for_stubborn(self) -> None:
        now = self.loop.now()
        live = self.loop.live.copy()
        cleaning_up = {task for budget, task in live.items() if budget.detached}
        cleaning_up.update(self.loop.cleaning_up.copy())
        late = [b for b, task in live.items() if now - b.deadline > STUBBORN_SECONDS and task not in cleaning_up]
        for budget in set(late).difference(budget.parent for budget in late):
            # Seen twice with the loop turning in between, so it has had its chance to leave.
            self.overdue[budget] = sightings = self.overdue.get(budget, 0) + 1
            if sightings == 2:
                emit(Overrun(budget.path, now - budget.deadline, still_running=True), budget.call)


def _frame_of(thread: int) -> FrameType | None:
    # A collection in the middle of this deadlocks Python 3.11: https://github.com/python/cpython/issues/106883
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames().get(thread)  # noqa: SLF001
    finally:
        if was_collecting:
            gc.enable()


_lock = threading.Lock()
_watches: dict[Loop, _Watch] = {}


def watch(loop: Loop) -> None:
    loop.watched = True
    if loop.virtual:
        return
    with _lock:
        if not _watches:
            start_thread("watchdog", _run)
        _watches.setdefault(loop, _Watch(loop))


def _run() -> None:
    while True:
        time.sleep(TICK)
        ended = [loop for loop, each in _watches.copy().items() if not loop.live or not each.tick()]
        with _lock:
            for loop in ended:
                loop.watched = False
                if loop.live and loop.call_soon(_watches[loop].pong):
                    loop.watched = True  # A budget was entered meanwhile.
                else:
                    del _watches[loop]
            if not _watches:
                return


def _forget() -> None:
    global _lock
    _lock = threading.Lock()
    _watches.clear()


on_fork(in_child=_forget)
