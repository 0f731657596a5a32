"""The call and the run that code is inside, as far as the rest of the library needs to know them."""

import os
from collections.abc import Callable, Container
from typing import TYPE_CHECKING, Any, Final, NamedTuple, Protocol

from agentguard._base.errors import BudgetExceeded

if TYPE_CHECKING:
    from agentguard._stores.protocol import Store

NOTHING: Final[Any] = object()


class Cleanup(NamedTuple):
    callback: Callable[..., object]
    args: tuple[object, ...]
    timeout: float


class Consumer(Protocol):
    """Whoever reads a step that is a stream."""

    task: object
    handed_over: list[object]

    async def take(self, items: list[object]) -> None:
        """Hand over saved items. If the stream then runs, it must yield these first."""


class RunContext(Protocol):
    """A resumable run, from the place in it where calls are being made."""

    @property
    def session(self) -> object:
        """The same object everywhere in one entry into the run."""

    @property
    def scratch(self) -> dict[object, object]:
        """For whatever should last as long as this entry. It is not saved."""

    @property
    def is_broken(self) -> bool:
        """Whether a write has failed, so that nothing more can be saved."""

    def check_open(self) -> None:
        """Raise if the run has ended, is broken or has been taken over."""

    def note(self, record: tuple[object, ...]) -> None:
        """Write a record without waiting. It is durable before any that is committed later."""

    async def commit(self, record: tuple[object, ...] | None) -> None:
        """Make a record durable, and all before it."""

    def remember(self, name: str, value: bytes) -> None:
        """Keep a value for the whole run. The latest of a name counts."""

    def recall(self, name: str) -> bytes | None: ...

    def branch_id(self) -> bytes:
        """Stands for the caller's branch, in every entry."""

    def acted_on(self) -> None:
        """The failures and provisional results so far have had consequences, so they replay from now on."""

    def repeats(self, likeness: object, label: str, seen: Container[str] = ()) -> bool:
        """Whether an earlier entry made a like call under a label that is neither met again nor ``seen``. True once."""

    def expired(self, scope: object, error: BudgetExceeded) -> None:
        """A budget that held calls has run out."""


class CallContext:
    """One attempt of a step, a scan's worker, a plan's node or the top of a run. Scopes hand theirs on inwards."""

    # Class-level defaults, so that a call pays only for what it sets.
    parent: "CallContext | None" = None
    is_step = True
    inline = False
    """Whether its plain functions stay in their caller's thread."""
    store: "Store | None" = None
    run_id: str | None = None
    run: RunContext | None = None
    """Where the calls made from here are journaled."""
    provisional = False
    """Whether something inside it degraded."""
    cause: Exception | None = None
    """In a fallback, the error that it was given."""
    last_partial: Any = None
    offered: object = NOTHING
    cleanups: list[Cleanup] | None = None
    key: str | None = None
    depth = 0
    """How many steps it is inside."""

    @property
    def priority(self) -> int:
        return 0 if self.parent is None else self.parent.priority

    def identify(self) -> tuple[str | None, str | None]:
        """The run id and the tenant, for events and logs."""
        run_id, tenant = (None, None) if self.parent is None else self.parent.identify()
        return self.run_id or run_id, tenant

    def degrade(self) -> None:
        self.provisional = True

    def note_effect(self, session: object = None) -> None:
        """A step that is not idempotent is about to start inside. ``session`` is that of the run that will save it."""
        if self.parent is not None:
            self.parent.note_effect(session)

    def note_performed(self, performed: bool) -> None:
        """Whether the step's body may have done anything yet. It has not while it waits for a thread or a worker."""

    def not_performed(self) -> None:
        """The step is pausing, not failing: neither it nor a step directly inside it has had its effect."""

    def forbid_retry(self) -> None:
        """The step has done something that a retry would do again."""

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


class InnerContext(CallContext):
    """A part of a step or a run that is no call itself, and passes on what it is told."""

    is_step = False

    def __init__(self, parent: CallContext | None) -> None:
        if parent is not None:
            self.parent, self.store, self.run_id, self.run = parent, parent.store, parent.run_id, parent.run
            self.cause, self.depth = parent.cause, parent.depth

    def degrade(self) -> None:
        if self.parent is not None:
            self.parent.degrade()

    def forbid_retry(self) -> None:
        if self.parent is not None:
            self.parent.forbid_retry()

    def offer(self, partial: object) -> None:
        if self.parent is not None:
            self.parent.offer(partial)


def is_pause(error: BaseException) -> bool:
    """Whether it is LangGraph's way of leaving a node, which is neither a result nor a failure."""
    return any(kind.__name__ == "GraphBubbleUp" for kind in type(error).__mro__)
