"""A node as a step: how it is called, remembered and kept from repeating an effect.

Unless its options say which it is, a node is judged by the awaitable that its function returns. A step, a scan of a
step and a plan look after themselves: they run in a part of the journal that is the node's own, and keep the result.
Anything else may have an effect, and becomes a step that is not idempotent before it is awaited.
"""

import functools
import inspect
from dataclasses import replace
from typing import Any

from agentguard._base.errors import CheckpointError, OutcomeUnknown
from agentguard._budgets.context import CallContext
from agentguard._budgets.scope import current_scope
from agentguard._codec.fingerprints import fingerprint
from agentguard._codec.known import KnownTypes
from agentguard._runs.calls import Branch, Entry, Identity
from agentguard._runs.records import FINAL
from agentguard._scheduling.graph import Node
from agentguard._steps.admission import describe
from agentguard._steps.attempt import Attempt
from agentguard._steps.call import call_step
from agentguard._steps.decorator import spec_of
from agentguard._steps.identity import Identifier
from agentguard._steps.options import Spec, is_async, unwrap_partial

KEPT_BY_STEPS = b"agentguard: the steps of this node keep its result"
_NODE = Identity("node", b"a node of a plan", True, KnownTypes())
_STEP, _SCAN, _PLAN = "agentguard._steps.decorator", "agentguard._steps.scan", "agentguard._scheduling.plan"


def claim(branch: Branch, plan: object, plan_id: tuple[object, object], node: Node) -> bytes:
    """A node's key in the journal. It rests on names alone, so neither order nor a changed graph moves it."""
    identity = fingerprint((*plan_id, node.name))
    try:
        return branch.call(_NODE, identity, (plan, None), True, "").key
    except CheckpointError:
        branch.journal.check_open()
        raise CheckpointError(
            f"two plans in run {branch.journal.run_id!r} have a node {node.name!r}, so one could be given the other's "
            "result: tell them apart with Plan(name=...) or Plan(key=...)"
        ) from None


class NodeCall(CallContext):
    """The frame around one node's step. ``provisional`` says afterwards whether the result is second best."""

    is_step = False
    doubted = False
    """Whether what it starts from is provisional or missing, so that a later run may do better."""
    began: float | None = None
    """When its latest attempt began, which is after any wait for its pool."""
    _own: "_OwnBranch | None" = None
    _entry: Entry | None = None

    def __init__(self, node: Node, task: str, outer: CallContext | None, key: bytes) -> None:
        self.node, self.task, self.parent, self.journal_key = node, task, outer, key
        if outer is not None:
            self.store, self.run_id, self.branch = outer.store, outer.run_id, outer.branch
        saved = self.branch and self.branch.journal.state.results.get(key)
        self.finished_before = bool(saved and saved[0] == FINAL)

    async def run(self) -> Any:
        """Call it inside a budget that has this frame."""
        result = await call_step(self._spec(), (), {})
        if type(result) is not bytes or result != KEPT_BY_STEPS:
            return result
        if self._own is None:  # An earlier session finished it, so its steps replay.
            self.branch = self._own_branch(False)
            return await self.node.function()
        return self._result

    def outcome_unknown(self) -> OutcomeUnknown | None:
        """After it was cut off: the error for an effect that it left unsettled."""
        entries = (self._entry, *(self._own.effects if self._own else ()))
        return next((entry.outcome_unknown() for entry in entries if entry and entry.unsettled), None)

    def _spec(self) -> Spec:
        options = self.node.options.copy()
        options["name"] = self.task
        self._unstated = options.get("idempotent") is None
        if self._unstated:
            step = spec_of(self.node.function)
            # The fallback of an effect may run only once, so with one it cannot be left open which this is.
            options["idempotent"] = not options.get("fallback") or (step is not None and step.idempotent)
            options["attempts"] = 1
        spec = Spec(self._body, options)
        if self.branch is not None:
            types = KnownTypes.of(_Callee(self.node.function))
            identity = Identity(self.node.name, _NODE.digest, spec.idempotent, types)
            spec.identifier = _Claimed(identity, self.journal_key)
        return spec

    async def _body(self) -> Any:
        scope, function = current_scope(), self.node.function
        assert scope is not None and isinstance(scope.call, Attempt)
        attempt, self.began = scope.call, scope.now()
        spec, self._entry = attempt.spec, attempt.entry
        if attempt.work is None:
            attempt.work = describe(spec, (), {}, attempt.outer)  # A node always has a history.
        undecided = self._unstated and spec.idempotent
        if undecided and not (is_async(function) or _is_lambda(function) or spec_of(function)):
            await self._become_an_effect(attempt)  # A plain def can do anything before it returns.
            return await self._awaitable()
        awaitable = self._awaitable()
        maker = _maker_of(awaitable)
        if undecided and maker is None:
            try:
                await self._become_an_effect(attempt)
            except BaseException:
                if inspect.iscoroutine(awaitable):
                    awaitable.close()
                raise
            return await awaitable
        if self.doubted and spec.idempotent:
            attempt.degrade()
        if attempt.entry is None or maker is None:
            return await awaitable
        # A step that finds its input in plan.results has no arguments to show that the input has changed.
        doubt_calls = self.doubted and maker == _STEP
        if spec.hedge is not None or (maker == _STEP and (spec.attempts > 1 or not spec.idempotent)):
            attempt.branch = _OwnBranch(attempt.entry, self.journal_key, self.branch, doubt_calls)
            return await awaitable
        attempt.repeatable = False  # A retry would not find the results of these calls, and they retry themselves.
        attempt.branch = self._own = self._own_branch(doubt_calls)
        self._result = await awaitable
        return KEPT_BY_STEPS

    def _own_branch(self, doubted: bool) -> "_OwnBranch":
        # Beside the node's entry, not beneath it: the results beneath a finished call are not kept in memory.
        return _OwnBranch(self.branch.entry, self.journal_key, self.branch, doubted)

    def _awaitable(self) -> Any:
        awaitable = self.node.function()
        if not inspect.isawaitable(awaitable):
            raise TypeError(
                f"the function of node {self.node.name!r} returned {type(awaitable).__name__}, which cannot be "
                "awaited: make it an async function, or wrap it with @step"
            )
        return awaitable

    async def _become_an_effect(self, attempt: Attempt) -> None:
        self.note_effect(self.branch and self.branch.journal)
        if (entry := attempt.entry) is not None:
            entry.identity = replace(entry.identity, idempotent=False)
            await entry.intend()


class _Claimed(Identifier):
    def __init__(self, identity: Identity, key: bytes) -> None:
        self.identity, self._key = identity, key

    def enter(self, branch: Branch, args: tuple[Any, ...], kwargs: dict[str, Any], stage: str, cause: object) -> Entry:
        branch.journal.check_open()
        return Entry(branch, self.identity, self._key, self._key, True, stage)


class _OwnBranch(Branch):
    """Where one node's calls are counted, so that a step which serves many nodes never mixes them up."""

    def __init__(self, parent: Entry | None, key: bytes, outer: Branch, doubted: bool) -> None:
        super().__init__(outer.journal, parent, key)
        self._doubted = doubted
        self.effects: list[Entry] = []

    def scope(self) -> bytes:
        return self.key

    def call(
        self, identity: Identity, arguments: bytes, owner: tuple[object, object] | None, distinct: bool, stage: str
    ) -> Entry:
        entry = super().call(identity, arguments, owner, distinct, stage)
        if not identity.idempotent:
            self.effects.append(entry)
        elif self._doubted:
            return _Doubted(self, identity, entry.same, entry.key, distinct, stage)
        return entry


class _Doubted(Entry):
    async def save(self, result: object, attempts: int, substitute: bool, degraded: bool) -> None:
        await super().save(result, attempts, substitute, True)


class _Callee:
    """Leads to the annotations of the function that a lambda calls, when a result needs them."""

    def __init__(self, function: Any) -> None:
        self._function = function

    def __call__(self) -> None: ...

    @functools.cached_property
    def __wrapped__(self) -> Any:
        return _behind(self._function)


def _is_lambda(function: Any) -> bool:
    return getattr(unwrap_partial(function), "__name__", "") == "<lambda>"


def _behind(function: Any) -> Any:
    """The first async function that a lambda mentions, or else ``function`` itself."""
    if not _is_lambda(function):
        return function
    inner = unwrap_partial(function)
    names = inspect.getclosurevars(inner)
    found = [*(inner.__defaults__ or ()), *names.nonlocals.values(), *names.globals.values()]
    found += [inspect.getattr_static(each, name, None) for each in found for name in inner.__code__.co_names]
    found = [each.__func__ if isinstance(each, staticmethod | classmethod) else each for each in found]
    return next(filter(is_async, found), function)


def _maker_of(awaitable: Any) -> str | None:
    """The module that made a coroutine, if it is one that journals its own work."""
    frame = getattr(awaitable, "cr_frame", None)
    module = frame and frame.f_globals.get("__name__")
    if frame and module == _SCAN:
        return _SCAN if spec_of(_behind(frame.f_locals.get("step"))) else None
    return module if module in (_STEP, _PLAN) else None
