"""What a caller and a worker send each other, in a form that any Celery serializer carries exactly."""

import base64
import builtins
from typing import Any

import agentguard as ag
from agentguard.stores.codec import KnownTypes, decode, encode

TRACE = "agentguard_trace"
RUN_ID = "agentguard_run"
"""The header that marks a call of ``guard.remote``, and names its run."""
STOP_KEY = "agentguard_stop"
PARKED = "agentguard_parked"
CAPS = "agentguard_caps"

BEATING = "AGENTGUARD_BEATING"
DUPLICATE = "AGENTGUARD_DUPLICATE"
"""Task states: the call has sent a heartbeat; another worker has the same call."""

_OURS = (
    ag.BudgetExceeded,
    ag.BreakerOpen,
    ag.OutcomeUnknown,
    ag.StoreError,
    ag.CheckpointError,
    ag.NotPerformed,
    ag.RunCancelled,
    ag.RunLocked,
    ag.SpendExceeded,
    ag.WorkerDied,
)
_FIELDS = ("path", "reason", "limit", "elapsed", "run_id", "call_id", "step", "unit", "spent")


class RemoteError(ag.AgentGuardError):
    """A worker raised an error of a class that is neither built in nor agentguard's, or Celery could not run a call.

    Args:
        message: The error's class name and text.
        kind: The name of the error's class, such as ``"TimeLimitExceeded"``.
    """

    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind


def header(request: Any, name: str) -> Any:
    """Celery makes headers attributes of the request, except in eager calls and its first message protocol."""
    return getattr(request, name, None) or (getattr(request, "headers", None) or {}).get(name)


def failure_id(task_id: str) -> str:
    """The result id under which a failed call is described. Its own id holds Celery's record of the failure."""
    return f"{task_id}-failure"


def pack(value: object, types: KnownTypes) -> str:
    return base64.b64encode(encode(value, types)).decode()


def unpack(text: str, types: KnownTypes) -> Any:
    return decode(base64.b64decode(text), types)


def describe(error: Exception) -> dict[str, Any]:
    ours = next((kind for kind in _OURS if isinstance(error, kind)), None)
    fields = {name: value for name, value in vars(error).items() if name in _FIELDS} if ours else {}
    return {"error": (ours or type(error)).__name__, "message": str(error), "fields": fields}


def rebuild(reply: dict[str, Any]) -> Exception:
    """Nothing is imported by a name that came over the wire."""
    name, message = reply["error"], reply["message"]
    for ours in _OURS:
        if ours.__name__ == name:
            return ours(message, **reply["fields"])
    kind = getattr(builtins, name, None)
    if isinstance(kind, type) and issubclass(kind, Exception) and not issubclass(kind, UnicodeError | ExceptionGroup):
        return kind(message)
    return RemoteError(f"{name}: {message}", name)
