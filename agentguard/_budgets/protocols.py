"""The small protocols through which learned limits and pools reach budgets and steps."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING, Protocol, runtime_checkable

if TYPE_CHECKING:
    from agentguard._stores.protocol import Store


@dataclass(slots=True)
class Work:
    """What is known about an attempt, or a named budget, before it starts."""

    task: str
    stage: str = ""
    """The path of the enclosing budget."""
    store: "Store | None" = None
    """The enclosing run's store. Without one, history goes to the default store."""
    run_id: str | None = None
    size: float | None = None
    tenant: str | None = None
    features: Mapping[str, float | str | bool | None] | None = None
    priority: int = 0
    attempt: int = 1
    cut_at: float | None = None
    """The limit at which the previous attempt of this call timed out."""
    hedged: bool = False
    pool: str | None = None
    waited: float = 0.0
    origin: str = ""
    """The function's module and qualified name, which keep two steps of one name apart. Empty for a given name."""
    time_to_retry: float = inf
    """The seconds that the call has left, if another attempt may follow this one."""
    raced: bool = False
    """Whether ``hedge=True`` races it when it is slow, so that it need not be cut early."""


@dataclass(slots=True)
class Ending:
    """How an attempt ended. The fields mean what they do in a history row."""

    seconds: float
    outcome: str
    limit: float | None
    cause: str = ""
    action: str = ""


@dataclass(frozen=True, slots=True)
class Eta:
    """Seconds from now until the work ends: the best guess, and an interval that should hold nine times in ten."""

    expected: float
    low: float
    high: float


class AttemptLimit(Protocol):
    """The learned limit of one attempt. ``revise`` may be called from any thread; none of these may raise."""

    @property
    def seconds(self) -> float:
        """The limit to enforce at the start."""

    @property
    def p50(self) -> float: ...

    @property
    def p95(self) -> float: ...

    @property
    def source(self) -> str:
        """``default``, ``profile`` or ``model``."""

    @property
    def slow_at(self) -> float:
        """The elapsed time at which the work counts as slow."""

    def revise(self, elapsed: float, done: float | None, total: float | None) -> float:
        """Take in reported progress, and return the limit to enforce now, counted from the start."""

    def pace(self, elapsed: float, took: float, expected: float | None) -> float:
        """Take in a finished sub-step, with its predicted median if it had one, and return the limit likewise."""

    def eta(self, elapsed: float) -> Eta | None: ...

    def close(self, ending: Ending) -> None:
        """Learn from the attempt and write its history. Called once."""


class AdaptiveLimit(ABC):
    """Stands for a number of seconds that is decided when the work starts."""

    __slots__ = ()

    @abstractmethod
    def allow(self, work: Work) -> AttemptLimit: ...

    @abstractmethod
    async def prepare(self, work: Work) -> None:
        """Wait for what ``allow`` would otherwise block on, such as the first read of history."""


@runtime_checkable
class Slots(Protocol):
    """A limited number of places to run in."""

    @property
    def name(self) -> str: ...

    async def acquire(self, work: Work) -> object:
        """Wait for a slot, and return the ticket to release it with. If cancelled, it holds nothing."""

    def release(self, ticket: object) -> None: ...
