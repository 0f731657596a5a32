"""Pipes served by callbacks on the running loop, which cost no task and go on while their owner is being cancelled."""

import asyncio
import os
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import anyio

from agentguard._runtime.loop import Loop

POLL_SECONDS = 0.002
_CHUNK = 1 << 16


class PipeWatch:
    """Calls back whenever ``fd`` is ready, until stopped. On Windows it polls."""

    def __init__(self, loop: Loop, fd: int, callback: Callable[[], object], *, write: bool = False) -> None:
        self._loop, self._callback = loop, callback
        self._stopped = False
        self._undo: Callable[[], object]
        native = loop.native
        if sys.platform == "win32":
            self._poll_later()
        elif not isinstance(native, asyncio.AbstractEventLoop):
            self._undo = lambda: anyio.notify_closing(fd)
            loop.spawn(lambda: self._serve(fd, write))
        elif write:
            native.add_writer(fd, callback)
            self._undo = lambda: native.remove_writer(fd)
        else:
            native.add_reader(fd, callback)
            self._undo = lambda: native.remove_reader(fd)

    async def _serve(self, fd: int, write: bool) -> None:
        with suppress(anyio.ClosedResourceError):
            while not self._stopped:
                await (anyio.wait_writable if write else anyio.wait_readable)(fd)
                if not self._stopped:
                    self._callback()

    def _poll_later(self) -> None:
        self._undo = self._loop.call_at(self._loop.now() + POLL_SECONDS, self._poll).cancel

    def _poll(self) -> None:
        self._poll_later()
        self._callback()

    def stop(self) -> None:
        if not self._stopped:
            self._stopped = True
            with suppress(RuntimeError):  # The loop has ended.
                self._undo()


class Reader:
    """Hands what arrives to ``receive``, and ``b""`` at the end. The caller closes ``fd``, after ``stop``."""

    def __init__(self, loop: Loop, fd: int, receive: Callable[[bytes], object], *, later: bool = False) -> None:
        self._loop, self._fd, self._receive = loop, fd, receive
        self.ended = False
        self._watch = None if later else PipeWatch(loop, fd, self.read)

    def watch(self) -> None:
        """Begin, if it was made for ``later``."""
        if self._watch is None and not self.ended:
            self._watch = PipeWatch(self._loop, self._fd, self.read)

    def stop(self) -> None:
        if self._watch is not None:
            self._watch.stop()

    def read(self) -> bool:
        try:
            data = os.read(self._fd, _CHUNK)
        except BlockingIOError:
            return False
        if not data:
            self.ended = True
            self.stop()
        self._receive(data)
        return True

    def drain(self) -> None:
        """Take what the pipe holds now. Bounded, since a writer that could not be ended may go on for ever."""
        for _ in range(16):
            if self.ended or not self.read():
                break


class Writer:
    """Writes without blocking, and calls ``emptied`` when all is written or the reader has gone."""

    def __init__(self, loop: Loop, fd: int, emptied: Callable[[], object] = lambda: None) -> None:
        self._loop, self._fd, self._emptied = loop, fd, emptied
        self._watch: PipeWatch | None = None
        self.unsent: deque[memoryview] = deque()

    def send(self, data: bytes | memoryview) -> None:
        if not self.unsent:
            try:
                written = os.write(self._fd, data)
            except OSError:
                written = 0  # It fails again below, where that is dealt with.
            if written == len(data):
                self._emptied()
                return
            data = memoryview(data)[written:]
        self.unsent.append(memoryview(data))
        self._write()

    def _write(self) -> None:
        try:
            while self.unsent:
                if rest := self.unsent[0][os.write(self._fd, self.unsent[0]) :]:
                    self.unsent[0] = rest
                    raise BlockingIOError
                self.unsent.popleft()
        except BlockingIOError:
            self._watch = self._watch or PipeWatch(self._loop, self._fd, self._write, write=True)
            return
        except OSError:
            self.unsent.clear()
        self.stop()
        self._emptied()

    def stop(self) -> None:
        if self._watch is not None:
            self._watch.stop()
            self._watch = None


class Ends:
    """The pipes of one child: our ends, which never block, and the child's, which we hold until it has started."""

    def __init__(self) -> None:
        self.ours: list[int] = []
        self.theirs: list[int] = []

    def open(self, *, we_write: bool) -> tuple[int, int]:
        """Returns our end, then theirs."""
        read, write = os.pipe()
        ours, theirs = (write, read) if we_write else (read, write)
        self.ours.append(ours)
        self.theirs.append(theirs)
        os.set_blocking(ours, False)
        return ours, theirs

    def close_theirs(self) -> None:
        while self.theirs:
            os.close(self.theirs.pop())

    def close_one(self, fd: int) -> None:
        self.ours.remove(fd)
        os.close(fd)

    def close(self) -> None:
        self.close_theirs()
        while self.ours:
            os.close(self.ours.pop())
