"""From arguments or standard input to the batches that commands are run on."""

import asyncio
import codecs
import os
import re
import select
import shlex
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Self

import click

from agentguard._runtime.loop import running_loop
from agentguard._runtime.process import start_thread

Batch = tuple[str, ...]
"""The items of one command. Without ``--batch``, there is one."""

LONGEST = 128 * 1024 - 1
"""Bytes that Linux allows one argument. The items of a batch stay under it too."""
READ_AHEAD = 200_000


class Template:
    """The command, with ``{}`` where the items go."""

    def __init__(self, command: tuple[str, ...]) -> None:
        self.words = command if any("{}" in word for word in command) else (*command, "{}")

    def fill(self, batch: Batch) -> list[str]:
        # A file named like an option must not be taken for one.
        items = [f"./{item}" if item.startswith("-") and os.path.lexists(item) else item for item in batch]
        return [word.replace("{}", item) for word in self.words for item in (items if "{}" in word else [""])]

    def check_takes_many(self) -> None:
        for place, word in enumerate(self.words):
            if "{}" in word and (place == 0 or len(word.split()) > 1):
                raise click.UsageError(
                    f"--batch repeats the word that holds {{}} for each item, which cannot work for {word!r}. "
                    "Give a shell its items as arguments: sh -c 'tool \"$@\"' - {}"
                )


def label_of(batch: Batch) -> str:
    return shlex.join(batch)


def batch_of(label: str) -> Batch:
    return tuple(shlex.split(label) if "'" in label else label.split(" "))


def read_input(*, null: bool) -> Iterator[str]:
    """The items on standard input, each as soon as it has arrived."""
    if sys.stdin is None or sys.stdin.isatty():
        raise click.UsageError("give the items before --, or on standard input")
    return _items_in(sys.stdin.fileno(), null)


def _items_in(fd: int, null: bool) -> Iterator[str]:
    rest, data = b"", _read(fd).removeprefix(codecs.BOM_UTF8)
    while data or rest:
        if not null and b"\0" in data:
            raise click.UsageError("the input has NUL bytes: give -0 if they end its items, or save UTF-16 as UTF-8")
        items = (rest + data).split(b"\0") if null else re.split(b"[\r\n]", rest + data)
        rest = items.pop() if data else b""
        if max(map(len, [rest, *items])) > LONGEST:
            raise click.UsageError(f"an item is longer than {LONGEST:,} bytes, which no command can be given")
        yield from (os.fsdecode(item) for item in items if (item if null else item.strip()))
        data = data and _read(fd)


def _read(fd: int) -> bytes:
    # Not through sys.stdin, whose lock a blocked read would still hold at exit.
    while True:
        try:
            return os.read(fd, 1 << 16)
        except BlockingIOError:
            select.select([fd], [], [])


def in_batches(
    items: Iterable[str],
    size: int,
    template: Template,
    earlier_batch: Callable[[str], Batch | None] = lambda item: None,
    *,
    effects: bool = False,
) -> Iterator[Batch]:
    """Group the items, keeping those together that an earlier session ran together, so that its results are found.

    Such a batch is used if all its items are still there. With ``effects`` it is used in any case, since any other
    would repeat them.
    """
    overhead = sum(len(os.fsencode(word)) + 9 for word in template.words if "{}" in word)
    uses = sum(word.count("{}") for word in template.words)
    new: list[str] = []
    room = LONGEST
    gathering: dict[Batch, list[str]] = {}

    def add(item: str) -> Iterator[Batch]:
        nonlocal room
        needs = overhead + uses * len(os.fsencode(item))
        if needs > room:
            yield from flush()
        new.append(item)
        room -= needs
        if len(new) == size:
            yield from flush()

    def flush() -> Iterator[Batch]:
        nonlocal room
        if new:
            yield tuple(new)
        new.clear()
        room = LONGEST

    for item in items:
        batch = earlier_batch(item)
        if batch is None:
            yield from add(item)
            continue
        met = gathering.setdefault(batch, [])
        met.append(item)
        if len(met) == 1 if effects else len(met) == len(batch) and sorted(met) == sorted(batch):
            yield from flush()
            yield tuple(list(batch))  # noqa: C414 (Each batch is an object of its own.)
            if not effects:
                del gathering[batch]
    if not effects:
        for met in gathering.values():
            for item in met:
                yield from add(item)
    yield from flush()


class Feed:
    """Hands batches to the scan while a thread still reads them."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        self._source = batches
        self.waiting: deque[Batch] = deque(batches if isinstance(batches, list) else ())
        self.is_read = isinstance(batches, list)
        self.batches = len(self.waiting)
        self.items = sum(map(len, self.waiting))
        self.error: Exception | None = None
        self.stopped = False
        self._arrived = asyncio.Event()
        self._is_awaited = False
        self._room = threading.Semaphore(READ_AHEAD)

    def __aiter__(self) -> Self:
        if not self.is_read:
            loop = running_loop()
            start_thread("input", lambda: self._read(lambda: loop.call_soon(self._arrived.set)))
        return self

    def _read(self, wake: Callable[[], object]) -> None:
        try:
            for batch in self._source:
                self.batches += 1
                self.items += len(batch)
                self.waiting.append(batch)
                if self._is_awaited:
                    self._is_awaited = False
                    wake()
                self._room.acquire()
        except Exception as error:
            self.error = error
        self.is_read = True
        wake()

    async def __anext__(self) -> Batch:
        while not self.stopped:
            self._arrived.clear()
            self._is_awaited, is_read = True, self.is_read
            if self.waiting:
                self._is_awaited = False
                if not is_read:
                    self._room.release()
                return self.waiting.popleft()
            if is_read:
                break
            await self._arrived.wait()
        raise StopAsyncIteration

    def stop(self) -> None:
        """Hand out no more."""
        self.stopped = True
        self._arrived.set()
