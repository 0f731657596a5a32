"""How a worker and its parent talk: messages over pipes, and files for values of which only the latest matters."""

import os
import pickle
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

from agentguard._isolation.process.environment import Variables

Message = tuple[Any, ...]

BEAT_SECONDS = 0.005
"""The least time between two heartbeat messages. The values that they announce lie in mailboxes."""
MAILBOXES = ("progress", "partial", "offered")

_LENGTH = struct.Struct("<Q")
_HEADER = struct.Struct("<QQI")


class Surroundings(NamedTuple):
    """What a worker copies from its parent. It is sent only when it has changed."""

    cwd: str
    variables: Variables
    path: list[str]
    argv: list[str]


def pack(*message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def read_messages(pipe: IO[bytes]) -> Iterator[Message]:
    """Blocks for each."""
    while len(header := pipe.read(_LENGTH.size)) == _LENGTH.size:
        yield pickle.loads(pipe.read(*_LENGTH.unpack(header)))


def take_messages(buffer: bytearray) -> Iterator[Message]:
    """Remove the whole messages from ``buffer``."""
    while len(buffer) >= _LENGTH.size and len(buffer) >= (end := _LENGTH.size + _LENGTH.unpack_from(buffer)[0]):
        message = pickle.loads(memoryview(buffer)[_LENGTH.size : end])
        del buffer[:end]
        yield message


class Mailbox:
    """Holds the latest value that a worker put in it, which can be read even after the worker is killed.

    Two files are written in turn, so that one is whole at any moment.
    """

    def __init__(self, folder: str, name: str) -> None:
        self._paths = [os.path.join(folder, f"{name}-{turn}") for turn in (0, 1)]
        self._files: list[IO[bytes]] = []
        self._number = 0
        self._latest: bytes | None = None
        self._lock = threading.Lock()

    def put(self, value: bytes) -> None:
        if not self._files:
            self._files = [open(path, "wb", buffering=0) for path in self._paths]  # noqa: SIM115
        self._number += 1
        file = self._files[self._number % 2]
        file.seek(0)
        file.write(_HEADER.pack(self._number, len(value), zlib.crc32(value, self._number)) + value)

    def fetch(self) -> None:
        """Bring the latest value into memory, where it outlasts the files."""
        with self._lock:
            for path in self._paths:
                with suppress(OSError, struct.error), open(path, "rb") as file:
                    number, size, checksum = _HEADER.unpack(file.read(_HEADER.size))
                    if number > self._number and zlib.crc32(value := file.read(size), number) == checksum:
                        self._number, self._latest = number, value

    def take(self) -> bytes | None:
        """The latest value, unless it has been taken already."""
        self.fetch()
        with self._lock:
            latest, self._latest = self._latest, None
        return latest
