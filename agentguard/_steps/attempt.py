"""One attempt of a step: its budget, and the context that the code inside it sees."""

import copy
import functools
import os
from math import inf
from typing import TYPE_CHECKING, Any

from agentguard._budgets.context import NOTHING, CallContext, Cleanup, RunContext
from agentguard._budgets.protocols import Work
from agentguard._budgets.scope import Scope, current_scope, join_path
from agentguard._isolation.threads import Job
from agentguard._steps.cleanups import run_cleanups
from agentguard._steps.effects import Effects
from agentguard._steps.options import Spec
from agentguard._steps.rewind import StreamMarks
from agentguard._telemetry.spans import Span

if TYPE_CHECKING:
    from agentguard._runs.context import CallGroup
    from agentguard._steps.changes import ArgumentWatch

UNDECIDED: Any = object()
"""In place of a call's saved result, when there is something to wait for before that is known."""

# What one attempt hands to the next of the same call.
_CARRIED = ("parent", "depth", "margin", "number", "store", "run_id", "journaled", "watch", "span", "streams")


class Attempt(Effects):
    job: Job | None = None
    streams: StreamMarks | None = None
    watch: "ArgumentWatch | None" = None
    hedged = False
    recorded = False
    first: "Attempt | None" = None
    """The call's first attempt, unless this is it."""
    keys_given: dict[bytes, int] | None = None
    """How many like calls inside it have been given an idempotency key."""

    def __init__(self, spec: Spec, args: tuple[object, ...], kwargs: dict[str, object], outer: Scope | None) -> None:
        self.spec = spec
        self.args = args
        self.kwargs = kwargs
        self.outer = outer
        self.parent = None if outer is None else outer.call
        self.span: Span | None = None
        self.work: Work | None = None
        """Set while history is on."""
        self.scope: Scope | None = None
        self.margin = 0.0
        """How far ahead of the inherited deadline it stops."""
        self.number = 1
        self.journaled = self.cleanups = None
        self.provisional = False

    @property
    def stage(self) -> str:
        return "" if self.outer is None else self.outer.path

    @property
    def path(self) -> str:
        return join_path(self.stage, self.spec.name)

    @property
    def time_left(self) -> float:
        """Until the call has to stop. May be negative."""
        return inf if self.outer is None else self.outer.remaining - self.margin

    @property
    def inline(self) -> bool:  # type: ignore[override]
        return self.spec.inline

    @property
    def priority(self) -> int:
        return self.spec.priority if "priority" in self.spec.options else super().priority

    @functools.cached_property
    def run(self) -> RunContext | None:  # type: ignore[override]
        return None if self.journaled is None else self.journaled.inner_group(for_fallback=self.is_fallback)

    @property
    def inner_calls(self) -> "CallGroup | None":
        """The journaled calls that it has made, if it has made any."""
        return vars(self).get("run")

    def identify(self) -> tuple[str | None, str | None]:
        run_id, tenant = super().identify()
        try:
            own = self.spec.tenant and self.spec.tenant(*self.args, **self.kwargs)
        except Exception:
            own = None
        return run_id, tenant if own is None else str(own)

    def successor(self) -> "Attempt":
        """A context of its own for a retry, a hedge or the fallback, which a stray of this attempt cannot disturb."""
        following = Attempt(self.spec, self.args, self.kwargs, self.outer)
        for name in _CARRIED:
            setattr(following, name, getattr(self, name))
        following.first = self.first or self
        following.work = copy.copy(self.work)
        following.last_partial = self.last_partial if self.offered is NOTHING else self.offered
        return following

    def idempotency_key(self) -> str:
        first = self.first or self
        if first.key is None:
            first.key = first._new_key() if first.journaled is None else first.journaled.idempotency_key()  # noqa: SLF001
        return first.key

    def _new_key(self) -> str:
        """Outside a run, made from the enclosing step's key, so that it is the same on each attempt of that step."""
        around = self.parent
        while around is not None and not around.is_step:
            around = around.parent
        if not isinstance(around, Attempt):
            return os.urandom(16).hex()
        from agentguard._steps.identity import inner_key

        if around.keys_given is None:
            around.keys_given = {}
        outer_key = around.idempotency_key() + "fallback" * around.is_fallback
        return inner_key(outer_key, around.keys_given, self.spec, self.args, self.kwargs)

    def _has_ended(self) -> bool:
        return self.scope is not None and self.scope.ended is not None

    def offer(self, partial: object) -> None:
        if not self._has_ended():
            self.offered = partial
            if self.journaled is not None and not self.is_fallback:
                self.journaled.offer(partial)

    def add_cleanup(self, cleanup: Cleanup) -> None:
        if self.scope is not None and self.scope.loop is not None and self._has_ended():
            # From a stray thread, after the attempt's own clean-up.
            loop = self.scope.loop
            loop.call_soon(loop.spawn, functools.partial(run_cleanups, self.spec.name, [cleanup]))
        else:
            super().add_cleanup(cleanup)

    def new_scope(self) -> Scope:
        spec = self.spec
        scope = self.scope = Scope(spec.timeout, spec.name)
        scope.call = self
        if self.margin:
            scope.reserve = self.margin
        if spec.is_watched:
            scope.idle, scope.reschedulable = spec.idle, True
        return scope

    async def run_body(self, scope: Scope) -> Any:
        try:
            with scope:
                return await self.spec.invoke(*self.args, **self.kwargs)
        except BaseException as error:
            self.body_raised(error)
            if (inner := self.inner_calls) is not None:
                inner.escaped(error)
            self.strike_out_if_idle(was_refused=scope.refused)
            raise
        finally:
            if self.cleanups:
                await run_cleanups(self.spec.name, self.cleanups, self._cleanup_patience(), inline=self.inline)

    def _cleanup_patience(self) -> float:
        """How long clean-ups may take before they would cost this step's fallback, or an enclosing one, its turn."""
        patience = inf
        context: CallContext | None = self
        while context is not None:
            if isinstance(context, Attempt) and context.margin and not context.is_fallback:
                patience = min(patience, context.time_left + context.margin / 10)
            context = context.parent
        return patience


def current_attempt() -> Attempt:
    """For the library's own step bodies, which are directly inside theirs."""
    scope = current_scope()
    assert scope is not None and isinstance(scope.call, Attempt)
    return scope.call
