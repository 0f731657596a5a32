"""What the guard needs of a run."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from agentguard._budgets.context import CallContext
from agentguard._budgets.scope import Scope, internal_scope
from agentguard._codec.fingerprints import fingerprint
from agentguard._runs.calls import digest_of

_scratch: WeakKeyDictionary[Any, dict[object, Any]] = WeakKeyDictionary()


class RunContext:
    def __init__(self, branch: Any) -> None:
        self._branch = branch
        self.scratch = _scratch.setdefault(branch.journal, {})

    def acted_on(self) -> None:
        self._branch.journal.acted_on()

    def remember(self, name: str, value: bytes) -> None:
        self.scratch["note", name] = value

    def recall(self, name: str) -> bytes | None:
        return self.scratch.get(("note", name))

    def repeats(self, likeness: object, label: str, seen: Container[str]) -> bool:
        unmet = self._branch.journal.state.labels.get(digest_of(self._branch.key + fingerprint(likeness)), set())
        unmet -= {each for each in unmet if each != label and each in seen}
        return bool(self._branch.repeats(likeness, label))


def run_of(scope: Scope | None) -> RunContext | None:
    branch = scope and scope.call and scope.call.branch
    return RunContext(branch) if branch else None


@contextmanager
def unjournaled() -> Iterator[None]:
    scope = internal_scope()
    scope.call = CallContext()
    with scope:
        yield


def forbid_retry(call: Any) -> None:
    call.repeatable = False


def not_performed(call: Any) -> None:
    call.performed = False
    if (entry := call.entry) is not None:
        journal = entry.journal
        for inner in list(journal.state.unsettled):
            if (effect := journal.state.effects.get(inner)) and effect.ancestors[-1:] == (entry.key,):
                journal.clear(inner, effect)


def settle_if_acted_on(call: Any, error: Exception, saved: Any) -> None:
    base = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    if call.entry is not None:
        described = base.__name__, type(error).__name__, str(error), repr(error)
        call.entry.settle_if_acted_on(saved.pack(("error", described), ours=True))
