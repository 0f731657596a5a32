"""Prints from a thread, so that a slow reader, such as a pager, does not hold up items that are using their limits."""

import asyncio
import os
import queue
import re
import select
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from agentguard._cli.options import plain
from agentguard._runtime.loop import running_loop
from agentguard._runtime.process import start_thread

OUT, ERR = 1, 2
REDRAW_SECONDS = 0.1

_NAP = 0.004
"""Waking this thread for each quick item would slow the scan, so it lets them gather."""
_BAR_WIDTH = 20
_TAGGED_AT_ONCE = 1 << 20


def tag_of(items: Iterable[str]) -> bytes:
    """The names' own bytes, but for control characters, which would break the line or drive a terminal."""
    return re.sub(rb"[\0-\x1f\x7f]", lambda match: repr(match[0])[2:-1].encode(), os.fsencode(" ".join(items))) + b"\t"


def tagged(chunks: Iterable[bytes], tag: bytes) -> Iterator[bytes]:
    """``tag`` before each line, and an end to the last."""
    at_start, size = True, max(1, _TAGGED_AT_ONCE // (len(tag) + 1))
    for chunk in chunks:
        for start in range(0, len(chunk), size):
            piece = chunk[start : start + size]
            yield tag * at_start + piece[:-1].replace(b"\n", b"\n" + tag) + piece[-1:]
            at_start = piece.endswith(b"\n")
    if not at_start:
        yield b"\n"


class Printer:
    """Owns stdout and stderr while a scan runs, and keeps a progress bar under what it has written to a terminal."""

    def __init__(self, on_error: Callable[[], object]) -> None:
        self.progress: tuple[int, int | None, str] = 0, None, ""
        """Items ended, items in all, and a remark."""
        self.has_bar = os.isatty(ERR) and os.environ.get("TERM") != "dumb"
        self._jobs: queue.SimpleQueue[tuple[int, Iterable[bytes]] | Callable[[], object] | None] = queue.SimpleQueue()
        self._on_error = on_error
        self._error: OSError | None = None
        self._gone: set[int] = set()
        self._on_screen = {fd for fd in (OUT, ERR) if os.isatty(fd)}
        if _same_file(OUT, ERR):
            self._on_screen = {OUT, ERR}
        self._mid_line = False
        self._drawn = 0
        self._started = self._drawn_at = time.monotonic()
        self._thread = start_thread("output", self._serve)

    def write(self, fd: int, chunks: Iterable[bytes]) -> None:
        """``chunks`` is read later, in the printer's thread."""
        self._jobs.put((fd, chunks))

    def say(self, text: str) -> None:
        """A line of our own, on stderr."""
        self._jobs.put(self._end_line)
        self.write(ERR, [f"{plain(text)}\n".encode(errors="backslashreplace")])

    async def flush(self) -> None:
        """Wait until all is printed. Raises if something could not be."""
        loop, done = running_loop(), asyncio.Event()
        self._jobs.put(lambda: loop.call_soon(done.set))
        with loop.real_work(takes_no_time=True):
            await done.wait()
        if self._error is not None:
            raise OSError(f"the output cannot be written: {self._error.strerror}")

    def end_bar(self) -> None:
        def end() -> None:
            self._draw()
            self._erase()
            self.has_bar = False

        self._jobs.put(end)

    def close(self, patience: float | None = None) -> None:
        self.end_bar()
        self._jobs.put(None)
        self._thread.join(patience)

    def _serve(self) -> None:
        while True:
            if self._jobs.empty():
                time.sleep(_NAP)
            try:
                job = self._jobs.get(timeout=REDRAW_SECONDS if self.has_bar else None)
            except queue.Empty:
                job = self._draw
            if job is None:
                return
            try:
                if callable(job):
                    job()
                else:
                    self._print(*job)
                if self.has_bar and time.monotonic() - self._drawn_at > REDRAW_SECONDS:
                    self._draw()
            except OSError as error:
                self._error = self._error or error
                self._on_error()

    def _print(self, fd: int, chunks: Iterable[bytes]) -> None:
        for chunk in chunks:
            if fd in self._gone:
                return
            if fd in self._on_screen or fd == ERR:
                self._erase()
                self._mid_line = not chunk.endswith(b"\n")
            elif self.has_bar and _is_pipe(fd):
                # Its reader may print to this terminal at any moment, where the bar would be in the way.
                self._erase()
                self.has_bar = False
            self._send(fd, chunk)

    def _send(self, fd: int, data: bytes) -> None:
        # Not through sys.stdout, whose lock a blocked write would still hold at exit.
        rest = memoryview(data)
        while rest and fd not in self._gone:
            try:
                rest = rest[os.write(fd, rest) :]
            except BlockingIOError:
                select.select([], [fd], [])
            except OSError as error:
                self._gone.add(fd)
                if not isinstance(error, BrokenPipeError):  # A reader that has seen enough is no fault.
                    raise

    def _end_line(self) -> None:
        if self._mid_line:
            self._mid_line = False
            self._send(ERR, b"\n")

    def _draw(self) -> None:
        if not self.has_bar:
            return
        ended, total, remark = self.progress
        self._drawn_at = time.monotonic()
        minutes, seconds = divmod(int(self._drawn_at - self._started), 60)
        bar = "" if not total else f"[{'#' * min(_BAR_WIDTH, _BAR_WIDTH * ended // total):-<{_BAR_WIDTH}}] "
        text = f"{bar}{ended:,}/{'?' if total is None else f'{total:,}'}  {minutes}:{seconds:02}  {remark}".rstrip()
        line = text.encode("ascii", errors="replace")[: (os.get_terminal_size(ERR).columns or 80) - 1]
        self._end_line()
        self._erase(then=line)

    def _erase(self, then: bytes = b"") -> None:
        """Go back over the bar's own characters and no others."""
        self._send(ERR, (b"\x1b[%dD\x1b[K" % self._drawn if self._drawn else b"") + then)
        self._drawn = len(then)


def _is_pipe(fd: int) -> bool:
    mode = os.fstat(fd).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def _same_file(one: int, other: int) -> bool:
    with suppress(OSError):
        return os.path.sameopenfile(one, other)
    return False
