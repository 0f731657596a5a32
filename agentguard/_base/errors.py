"""Every error that agentguard raises, apart from ``ValueError`` and ``TypeError`` for bad options.

AgentGuardError
├── BudgetExceeded (also a TimeoutError)
├── BreakerOpen
├── CheckpointError
│   ├── CorruptData
│   └── StoreError
├── MissingExtra (also an ImportError)
├── ModelError
├── NotPerformed
├── OutcomeUnknown
├── OutputTooLarge
├── RunCancelled
├── RunLocked
├── SpendExceeded
├── TooManyStrays
└── WorkerDied
"""

from collections.abc import Iterator
from typing import Any, Literal

Reason = Literal["deadline", "idle", "stalled"]


class AgentGuardError(Exception):
    """The base of all agentguard errors."""


class BudgetExceeded(AgentGuardError, TimeoutError):
    """A budget ran out.

    Attributes:
        path: The budget whose limit it was.
        reason: ``"deadline"``, ``"idle"`` (no heartbeat) or ``"stalled"`` (no CPU and no I/O).
        limit: The seconds that the budget had.
        elapsed: The seconds that it had used.
        partial: The latest partial result reported inside it, or None.
    """

    def __init__(
        self,
        message: str = "",
        *,
        path: str = "",
        reason: Reason = "deadline",
        limit: float = 0.0,
        elapsed: float = 0.0,
        partial: Any = None,
        token: object = None,
    ) -> None:
        super().__init__(message)
        self.path = path
        self.reason = reason
        self.limit = limit
        self.elapsed = elapsed
        self.partial = partial
        # Paths are not unique, so a budget knows its own expiry by this.
        self.token = token


class BreakerOpen(AgentGuardError):
    """A step was not started, because its recent calls kept failing."""


class CheckpointError(AgentGuardError):
    """A call or a value cannot be saved or replayed safely."""


class CorruptData(CheckpointError):
    """Stored data is damaged, or was written by a later version."""


class StoreError(CheckpointError):
    """The store could not be opened, read or written."""


class MissingExtra(AgentGuardError, ImportError):
    """A feature needs an extra that is not installed."""


class ModelError(AgentGuardError):
    """A model file is damaged or does not match the features it would be given."""


class NotPerformed(AgentGuardError):
    """Raise this from a step that is not idempotent to say that its effect did not happen."""


class OutcomeUnknown(AgentGuardError):
    """A step that is not idempotent started and never returned, so its effect may or may not have happened.

    Attributes:
        run_id: The run that the call belongs to.
        call_id: The id to give to ``runs.settle``.
        step: The step's name.
    """

    def __init__(self, message: str = "", *, run_id: str = "", call_id: str = "", step: str = "") -> None:
        super().__init__(message)
        self.run_id = run_id
        self.call_id = call_id
        self.step = step


class OutputTooLarge(AgentGuardError):
    """A command printed more than ``max_output``. It ran to its end.

    Attributes:
        completed: The ``CompletedProcess``, with the exit code and the output that was kept.
    """

    def __init__(self, message: str = "", *, completed: Any = None) -> None:
        super().__init__(message)
        self.completed = completed


class RunCancelled(AgentGuardError):
    """The run was cancelled with ``runs.cancel``. Only ``fresh=True`` enters its id again.

    Attributes:
        run_id: The run's id.
    """

    def __init__(self, message: str = "", *, run_id: str = "") -> None:
        super().__init__(message)
        self.run_id = run_id


class RunLocked(AgentGuardError):
    """Another owner holds the run.

    Attributes:
        run_id: The run's id.
        owner: The host and process that hold it.
    """

    def __init__(self, message: str = "", *, run_id: str = "", owner: str = "") -> None:
        super().__init__(message)
        self.run_id = run_id
        self.owner = owner


class SpendExceeded(AgentGuardError):
    """A cap on tokens or dollars has no room for more work. It is never retried.

    Attributes:
        path: The budget whose cap it was.
        unit: ``"tokens"`` or ``"dollars"``.
        limit: The cap.
        spent: How much of it had been used.
    """

    def __init__(
        self,
        message: str = "",
        *,
        path: str = "",
        unit: Literal["tokens", "dollars"] = "tokens",
        limit: float = 0.0,
        spent: float = 0.0,
        token: object = None,
    ) -> None:
        super().__init__(message)
        self.path = path
        self.unit = unit
        self.limit = limit
        self.spent = spent
        self.token = token


class TooManyStrays(AgentGuardError):
    """A plain step was not started, because too many timed-out threads are still running."""


class WorkerDied(AgentGuardError):
    """The process that ran an isolated step ended without an answer."""


# So that tracebacks show the path that users import.
for _error in [each for each in globals().values() if isinstance(each, type) and issubclass(each, AgentGuardError)]:
    _error.__module__ = "agentguard"


def leaves(error: BaseException) -> Iterator[BaseException]:
    """The error itself, or those inside it if it is a group."""
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from leaves(inner)
    else:
        yield error
