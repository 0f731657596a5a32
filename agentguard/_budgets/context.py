"""The call that code is running inside, as far as the rows below ``steps`` need to know it."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Final, NamedTuple

if TYPE_CHECKING:
    from agentguard._stores.protocol import Store

NOTHING: Final[Any] = object()


class Cleanup(NamedTuple):
    callback: Callable[..., object]
    args: tuple[object, ...]
    timeout: float


class CallContext:
    """One attempt of a step, or the top of a resumable run. Budgets hand theirs on to those inside them."""

    # Class-level defaults, so that a call pays only for what it sets.
    parent: "CallContext | None" = None
    is_step = True
    inline = False
    """Whether its plain functions stay in their caller's thread."""
    store: "Store | None" = None
    run_id: str | None = None
    branch: Any = None
    """In a resumable run, where the calls made from here are journaled."""
    provisional = False
    """Whether something inside it degraded."""
    cause: Exception | None = None
    """In a fallback, the error that it was given."""
    last_partial: Any = None
    offered: Any = NOTHING
    cleanups: list[Cleanup] | None = None
    key: str | None = None

    def degrade(self) -> None:
        self.provisional = True

    def note_effect(self, journal: object = None) -> None:
        """A step that is not idempotent is about to start inside; ``journal`` is the one that will remember it."""
        if self.parent is not None:
            self.parent.note_effect(journal)

    def offer(self, partial: object) -> None:
        self.offered = partial

    def add_cleanup(self, cleanup: Cleanup) -> None:
        if self.cleanups is None:
            self.cleanups = []
        self.cleanups.append(cleanup)

    def idempotency_key(self) -> str:
        if self.key is None:
            self.key = os.urandom(16).hex()
        return self.key
