"""The steps that a run has seen, so that it knows one that has moved, changed its defaults or gone."""

import importlib.machinery
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

from agentguard._base.errors import CheckpointError
from agentguard._codec.fingerprints import fingerprint
from agentguard._codec.known import KnownTypes, class_name
from agentguard._runs import records
from agentguard._runs.records import Record, SavedStep
from agentguard._runs.state import State


@dataclass(slots=True)
class Identity:
    """What all calls of one step have in common."""

    module: str
    qualname: str
    name: str
    idempotent: bool
    types: KnownTypes
    defaults: dict[str, bytes] = field(default_factory=dict)
    """The fingerprints of those defaults that have one."""
    digest: bytes = b""
    version: object = None
    """Equal for steps that a run need not tell apart."""

    def __post_init__(self) -> None:
        self.digest = self.digest or self.digest_in(self.module)
        self.version = self.digest + ascii(self.defaults).encode()

    def digest_in(self, module: str) -> bytes:
        return fingerprint((module, self.qualname, self.name))


@dataclass(frozen=True, slots=True)
class KnownStep:
    digest: bytes
    """The step's digest when the run first saw it."""
    earlier_defaults: dict[str, bytes]
    """The defaults that were different then."""
    old_digests: tuple[bytes, ...]
    """What format 1 may have saved its calls under."""
    is_ours: bool


class _OfScript:
    """Saved under the name that the running script has when it is imported."""

    __module__ = "__main__"


class KnownSteps:
    def __init__(self, run_id: str, state: State, record: Callable[[Record], None]) -> None:
        self._run_id = run_id
        self._state = state
        self._record = record
        self._known: dict[object, KnownStep] = {}
        self._met: dict[bytes, Identity] = {}
        self._gone: set[bytes] | None = None
        self._by_name: dict[str, list[SavedStep]] = {}
        for saved in state.steps.values():
            self._by_name.setdefault(saved.name, []).append(saved)

    def meet(self, identity: Identity) -> KnownStep:
        return self._known.get(identity.version) or self._known.setdefault(
            identity.version, self._first_sight(identity)
        )

    def _first_sight(self, identity: Identity) -> KnownStep:
        saved = self._state.steps.get(identity.digest) or self._earlier_self(identity)
        digest, first_defaults = (saved.digest, saved.defaults) if saved else (identity.digest, {})
        if (other := self._met.setdefault(digest, identity)).digest != identity.digest:
            raise CheckpointError(
                f"run {self._run_id!r} took step {other.name!r} of module {other.module!r} for the one that it had "
                f"saved from {identity.module!r}, which had not been imported yet. Import both before entering the run"
            )
        if saved is None or not identity.defaults.keys() <= first_defaults.keys():
            source = saved or identity
            self._record(
                (records.STEP, digest, source.module, source.qualname, source.name, identity.defaults | first_defaults)
            )
        changed = {name: was for name, was in first_defaults.items() if identity.defaults.get(name, was) != was}
        return KnownStep(digest, changed, self._old_digests(identity), _is_ours(identity.module))

    def _earlier_self(self, identity: Identity) -> SavedStep | None:
        """The saved step of this name that is no longer where it was."""
        if _is_ours(identity.module):
            return None
        left = [
            saved
            for saved in self._by_name.get(identity.name, ())
            if saved.digest not in self._met and not _is_ours(saved.module) and not _is_loaded(saved)
        ]
        alike = [saved for saved in left if saved.qualname == identity.qualname] or left
        return alike[0] if len(alike) == 1 else None

    def _old_digests(self, identity: Identity) -> tuple[bytes, ...]:
        """Format 1 saved no module names, so those that the step may have had are tried."""
        state = self._state
        if not state.unplaced:
            return ()
        digests = {identity.digest: None}
        if not _is_ours(identity.module):
            for module in ("__main__", class_name(_OfScript).partition(":")[0]):
                if not _is_loaded(SavedStep(b"", module, identity.qualname, identity.name, {})):
                    digests[identity.digest_in(module)] = None
            named = {each.function for call, each in state.effects.items() if state.unplaced.get(call) == identity.name}
            if len(named) == 1 and named.isdisjoint(digests):
                homes = (module for module in list(sys.modules) if identity.digest_in(module) in named)
                if not any(_is_loaded(SavedStep(b"", home, identity.qualname, identity.name, {})) for home in homes):
                    digests[named.pop()] = None
        return tuple(digests)

    def name_of(self, digest: bytes) -> str:
        saved = self._state.steps.get(digest)
        return "?" if saved is None else saved.name

    def gone(self) -> set[bytes]:
        """The saved steps that the program no longer has."""
        if self._gone is None:
            earlier = (saved for namesakes in self._by_name.values() for saved in namesakes)
            self._gone = {saved.digest for saved in earlier if saved.digest not in self._met and _is_gone(saved)}
        if self._gone:
            self._gone -= self._met.keys()
        return self._gone


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "agentguard"


def _is_gone(step: SavedStep) -> bool:
    if _is_ours(step.module) or _is_loaded(step):
        return False
    if step.module in sys.modules:
        return True
    # It may be imported later. Its package is not imported to find out.
    package = step.module.rpartition(".")[0]
    if package and package not in sys.modules:
        return importlib.machinery.PathFinder.find_spec(step.module.partition(".")[0]) is None
    path = getattr(sys.modules[package], "__path__", []) if package else None
    return importlib.machinery.PathFinder.find_spec(step.module, path) is None


def _is_loaded(step: SavedStep) -> bool:
    """Whether its module is imported and still defines it, as opposed to importing it from elsewhere."""
    found: Any = sys.modules.get(step.module)
    outer, _, inner = step.qualname.partition(".<locals>.")
    if found is None or outer.startswith("<"):  # A lambda has no name to look for.
        return found is not None
    for name in outer.split("."):
        if (found := inspect.getattr_static(found, name, None)) is None:
            return False
    function = inspect.unwrap(found) if inspect.isroutine(found) else found
    if not (inspect.isfunction(function) or inspect.isclass(function)):
        return True  # A framework's tool object, say, which hides the function.
    if function.__module__.replace("__mp_main__", "__main__") != step.module:
        return False
    return not inner or not inspect.isfunction(function) or _defines(function.__code__, step.qualname)


def _defines(code: CodeType, qualname: str) -> bool:
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return code.co_qualname == qualname or any(_defines(each, qualname) for each in inner)
