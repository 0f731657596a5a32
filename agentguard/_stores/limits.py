"""What a store offers so that processes can share a pool: a small record for each name, and word of its changes."""

import threading
import time
from collections.abc import Generator
from typing import NamedTuple, Protocol, runtime_checkable

WATCH_SECONDS = 1.0


class LimitRecord(NamedTuple):
    """A record's bytes, or ``None`` if it was never written, and the store's own Unix time when it was read."""

    data: bytes | None
    now: float


class SharedLimits(Protocol):
    """Records that many processes change in turn. The methods block, and raise ``StoreError`` as a store's do."""

    def read(self, name: str) -> LimitRecord:
        """Return a record.

        Args:
            name: The pool's name.
        """

    def swap(self, name: str, old: bytes | None, new: bytes, *, announce: bool) -> bool:
        """Write ``new`` only if the record still holds ``old``, and return whether it did.

        Args:
            name: The pool's name.
            old: What was read, or None if there was no record.
            new: What to write.
            announce: Whether those who watch the record must hear of the write.
        """

    def watch(self, name: str) -> Generator[bool, None, None]:
        """Yield true once listening has begun and after each announced write, and false after a second of quiet.

        Args:
            name: The pool's name.
        """


@runtime_checkable
class SharesLimits(Protocol):
    """A store that can serve ``Pool(store=...)``."""

    def shared_limits(self) -> SharedLimits:
        """Return the store's records. Nothing is connected until they are used."""


class MemoryLimits:
    def __init__(self) -> None:
        self._records: dict[str, bytes] = {}
        self._changed = threading.Condition()

    def read(self, name: str) -> LimitRecord:
        return LimitRecord(self._records.get(name), time.time())

    def swap(self, name: str, old: bytes | None, new: bytes, *, announce: bool) -> bool:
        with self._changed:
            if self._records.get(name) != old:
                return False
            self._records[name] = new
            if announce:
                self._changed.notify_all()
            return True

    def watch(self, name: str) -> Generator[bool, None, None]:
        changed = True
        while True:
            seen = self._records.get(name)
            yield changed
            with self._changed:
                changed = self._records.get(name) != seen or self._changed.wait(WATCH_SECONDS)
