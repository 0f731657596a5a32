"""Whose work an event or a log record is about. Budgets lie above this package, so they hand down a way to ask."""

from collections.abc import Callable
from typing import Protocol


class EventOrigin(Protocol):
    def identify(self) -> tuple[str | None, str | None]:
        """Its run id and its tenant."""


_readers: list[Callable[[], EventOrigin | None]] = []


def find_origins_with(reader: Callable[[], EventOrigin | None]) -> None:
    _readers[:] = [reader]


def current_origin() -> EventOrigin | None:
    return _readers[0]() if _readers else None
