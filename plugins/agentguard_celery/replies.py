"""Arguments, results and errors of a remote step, in a form that any Celery serializer carries exactly."""

import base64
import builtins
from typing import Any

import agentguard as ag
from agentguard.stores.codec import KnownTypes, decode, encode

_OURS = (ag.BudgetExceeded, ag.OutcomeUnknown, ag.CheckpointError, ag.NotPerformed, ag.RunLocked, ag.WorkerDied)
_FIELDS = ("path", "reason", "limit", "elapsed", "run_id", "call_id", "step")


class RemoteError(ag.AgentGuardError):
    """A worker raised an error of a class that is neither built in nor agentguard's. ``kind`` is its name."""

    def __init__(self, message: str, kind: str = "") -> None:
        super().__init__(message)
        self.kind = kind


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
