"""Where in its run a task stands: its branch, and the call that it last made."""

import itertools
from contextvars import ContextVar
from hashlib import blake2b
from typing import Protocol

from agentguard._budgets.context import NOTHING
from agentguard._runs.records import Labels, Pin, PinId
from agentguard._runtime.loop import Flag

# The first byte of a branch's label.
NAMED = b"n"
ITEM = b"i"
POSITION = b"p"
"""An item that cannot be fingerprinted, and so is known only by its position."""

next_number = itertools.count().__next__
"""Puts failures, branches and tasks in the order in which they came to be."""
_EMPTY = blake2b(digest_size=16)


def digest_of(data: bytes) -> bytes:
    digest = _EMPTY.copy()  # Quicker than making one.
    digest.update(data)
    return digest.digest()


def nth_id(same: bytes, number: int) -> bytes:
    return digest_of(b"%b%d" % (same, number)) if number else same


def scan_id(function: str, earlier: int) -> bytes:
    """``earlier`` counts the scans of that function before it in its branch."""
    return digest_of(ascii(function).encode())[:5] + (earlier % (1 << 24)).to_bytes(3)


def in_any_order(labels: Labels) -> list[bytes]:
    """Without the count of scans, which differs when tasks start theirs in another order."""
    return [label if label[:1] == NAMED else label[:6] + label[9:] for label in labels]


def item_label(kind: bytes, scan: bytes, item: bytes, earlier: int) -> bytes:
    """``scan`` has 8 bytes and ``item`` 16. ``earlier`` counts the equal items before it."""
    return b"%b%b%b%d" % (kind, scan, item, earlier) if earlier else kind + scan + item


def item_in(label: bytes) -> bytes:
    return label[9:25]


def opening_of(label: bytes) -> bytes:
    """What the journal notes when the branch is first entered. The items of a scan share one."""
    return label if label[:1] == NAMED else ITEM + label[1:9]


class Strand:
    """One task, as far as it has made calls."""

    __slots__ = ("calls", "hint", "number", "task")

    def __init__(self, task: object, hint: bytes) -> None:
        self.task = task
        self.hint = hint
        self.calls = 0
        self.number = next_number()


class Failure:
    """A call that failed, or a budget that expired, in this session."""

    followed = False
    """Whether an effect has followed it in a task that knew of it."""
    pinned = False

    def __init__(self, pin_id: PinId, pin: Pin, group: bytes, task: object) -> None:
        self.pin_id = pin_id
        self.pin = pin
        self.group = group
        self.task = task
        self.number = next_number()
        self.causes: list[Failure] = []
        """The pinned failures that led to it."""


class Items(Protocol):
    """The items of a scan."""

    def include(self, item: bytes) -> bool:
        """Whether one of them has this fingerprint. False if they cannot be looked through."""


class Branch:
    """A part of a run in which calls are counted and divergence is judged."""

    item: object = NOTHING
    item_text: str | None = None
    items: Items | None = None
    entered_after = b""
    """The call that ended before its task entered it."""
    last_saved: Flag | None = None
    """Set once the side task that saved a result most recently has gone on."""
    running = 0
    begun = 0
    others_failures: list[Failure] | None = None
    """Failures in other tasks than its own, which no effect is known to have followed yet."""
    cancellations: list[Failure] | None = None

    def __init__(
        self, group: object, outer: "Branch | None", labels: Labels, task: object, thread: int, began: float
    ) -> None:
        self.group = group
        self.outer = outer
        self.labels = labels
        self.task = task
        self.thread = thread
        self.began = began
        self.number = next_number()


FailureChain = tuple[Failure, "FailureChain"] | None


class Trail:
    """Never changed, as the tasks that a task starts share its trail."""

    __slots__ = ("after", "anchor", "at", "branch", "failures", "strand")

    def __init__(
        self, branch: Branch, strand: Strand, after: bytes, anchor: bytes, at: float, failures: FailureChain
    ) -> None:
        self.branch = branch
        self.strand = strand
        self.after = after
        """The last call that ended here."""
        self.anchor = anchor
        """The last that an earlier session had made too."""
        self.at = at
        self.failures = failures
        """The failures so far, the latest first."""


current_trail: ContextVar[Trail | None] = ContextVar("agentguard.trail", default=None)
