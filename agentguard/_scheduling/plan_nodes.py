"""A node as a step: how it is called, remembered and kept from repeating an effect.

Unless its options say which it is, a node is judged by the awaitable that its function returns. A step, a durable
wait, a scan of a step and a plan look after themselves: they run in a part of the journal that is the node's own, and
keep the result. Anything else may have an effect, and becomes a step that is not idempotent before it is awaited.
"""

import functools
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from types import CodeType
from typing import Any, Literal

from agentguard._base.errors import OutcomeUnknown
from agentguard._budgets.context import CallContext, InnerContext
from agentguard._codec.known import KnownTypes
from agentguard._isolation.threads import is_async
from agentguard._runs.nodes import JournaledNode
from agentguard._runs.waits import sleep, wait_for
from agentguard._runtime.loop import running_loop
from agentguard._steps.admission import describe
from agentguard._steps.attempt import Attempt, current_attempt
from agentguard._steps.breaker import Breaker
from agentguard._steps.call import call_step
from agentguard._steps.decorator import is_step_call, make_spec, spec_of
from agentguard._steps.options import Spec, StepOptions, unwrap_partial
from agentguard._steps.scan import scan

KEPT_BY_STEPS = b"agentguard: the steps of this node keep its result"

Maker = Literal["step", "scan", "plan"]


@dataclass(frozen=True, slots=True)
class Node:
    name: str
    function: Callable[[], Awaitable[Any]]
    after: tuple[str, ...]
    expected: float | None
    optional: bool
    options: StepOptions

    @property
    def types(self) -> KnownTypes:
        return KnownTypes.of(_Callee(self.function))


class NodeCall(InnerContext):
    """The context around one node's step. ``provisional`` says afterwards whether the result is second best."""

    doubted = False
    """Whether what it starts from is provisional or missing, so that a later run may do better."""
    began: float | None = None
    """When its latest attempt began, which is after any wait for its pool."""
    _has_run = False

    def __init__(
        self, node: Node, task: str, outer: CallContext | None, journaled: JournaledNode | None, plan_code: CodeType
    ) -> None:
        """``plan_code`` is that of ``Plan.run``, by which a node that is a plan itself is known."""
        super().__init__(outer)
        self.node, self.task, self._journaled, self._plan_code = node, task, journaled, plan_code
        self.finished_before = journaled is not None and journaled.finished_before

    def degrade(self) -> None:
        self.provisional = True

    async def call(self) -> Any:
        """Call it inside a budget that has this context."""
        try:
            result = await call_step(self._spec(), (), {})
            if type(result) is not bytes or result != KEPT_BY_STEPS:
                return result
            if self._has_run:
                return self._result
            assert self._journaled is not None  # An earlier session finished it, so its steps replay.
            self.run = self._journaled.own_calls(doubted=False, retried=False)
            return await self.node.function()
        except BaseException as error:
            if self._journaled is not None:
                self._journaled.escaped(error)
            raise

    def outcome_unknown(self) -> OutcomeUnknown | None:
        """After it was cut off: the error for an effect that it left unsettled."""
        return None if self._journaled is None else self._journaled.first_unknown()

    def _spec(self) -> Spec:
        options = self.node.options.copy()
        options["name"] = self.task
        self._unstated = options.get("idempotent") is None
        if self._unstated:
            step = spec_of(self.node.function)
            # The fallback of an effect may run only once, so with one it cannot be left open which this is.
            options["idempotent"] = not options.get("fallback") or (step is not None and step.idempotent)
            options["attempts"] = 1
        spec = make_spec(self._body, options, _shared_state(self.task, options.get("breaker")))
        if self._journaled is not None:
            spec.identifier = self._journaled
            self._journaled.identity.idempotent = spec.idempotent
        return spec

    async def _body(self) -> Any:
        attempt, function = current_attempt(), self.node.function
        spec, self.began = attempt.spec, running_loop().now()
        if attempt.work is None:
            attempt.work = describe(spec, (), {}, attempt.outer)  # A node always has a history.
        undecided = self._unstated and spec.idempotent
        if undecided and not (is_async(function) or _is_lambda(function) or spec_of(function)):
            await self._become_an_effect(attempt)  # A plain def can do anything before it returns.
            return await self._awaitable()
        awaitable = self._awaitable()
        maker = self._maker_of(awaitable)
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
        if self._journaled is None or maker is None:
            return await awaitable
        is_retried = spec.hedge is not None or (maker == "step" and (spec.attempts > 1 or not spec.idempotent))
        # A step that finds its input in plan.results has no arguments to show that the input has changed.
        attempt.run = self._journaled.own_calls(doubted=self.doubted and maker == "step", retried=is_retried)
        if is_retried:
            return await awaitable
        attempt.forbid_retry()  # A retry would not find the results of these calls, and they retry themselves.
        self._has_run, self._result = True, await awaitable
        return KEPT_BY_STEPS

    def _awaitable(self) -> Any:
        awaitable = self.node.function()
        if not inspect.isawaitable(awaitable):
            raise TypeError(
                f"the function of node {self.node.name!r} returned {type(awaitable).__name__}, which cannot be "
                "awaited: make it an async function, or wrap it with @step"
            )
        return awaitable

    async def _become_an_effect(self, attempt: Attempt) -> None:
        if self._journaled is not None:
            self._journaled.identity.idempotent = False
        await attempt.start_effect()

    def _maker_of(self, awaitable: object) -> Maker | None:
        """What made a coroutine, if that journals its own work."""
        if not inspect.iscoroutine(awaitable):
            return None
        if awaitable.cr_code is scan.__code__:
            return "scan" if spec_of(_behind(inspect.getcoroutinelocals(awaitable).get("step"))) else None
        if awaitable.cr_code in (wait_for.__code__, sleep.__code__):
            return "step"
        return "plan" if awaitable.cr_code is self._plan_code else "step" if is_step_call(awaitable) else None


@functools.lru_cache(4096)
def _shared_state(task: str, breaker: Breaker | bool | None) -> Spec:
    """Holds a node's breaker and retry quota, which must outlast a run of its plan, and the ``Plan`` object too."""
    return Spec(print, {"breaker": breaker})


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
