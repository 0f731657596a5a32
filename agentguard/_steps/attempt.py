"""One attempt of a step: its budget, and the frame that the code inside it sees."""

import copy
import functools
import os
from typing import TYPE_CHECKING, Any

from agentguard._base.errors import CheckpointError, NotPerformed
from agentguard._budgets.context import NOTHING, CallContext, Cleanup
from agentguard._budgets.protocols import Work
from agentguard._budgets.scope import Scope
from agentguard._steps.options import Spec

if TYPE_CHECKING:
    from agentguard._isolation.threads import Job
    from agentguard._runs.calls import Entry
    from agentguard._telemetry.spans import Span

# What one attempt hands to the next of the same call.
_CARRIED = ("spec", "args", "kwargs", "outer", "parent", "margin", "store", "run_id", "entry", "span", "key", "work")


class Attempt(CallContext):
    entry: "Entry | None" = None
    span: "Span | None" = None
    work: Work | None = None
    """Set while history is on."""
    scope: Scope | None = None
    job: "Job | None" = None
    margin = 0.0
    """How far ahead of the inherited deadline it stops."""
    number = 1
    hedged = False
    performed = True
    """False if the body certainly did nothing."""
    repeatable = True
    """False once it has done something that a retry would do again."""
    recorded = False
    superseded = False
    """Whether a retry or the fallback has taken over."""

    def __init__(self, spec: Spec, args: tuple[Any, ...], kwargs: dict[str, Any], outer: Scope | None) -> None:
        self.spec = spec
        self.args = args
        self.kwargs = kwargs
        self.outer = outer
        self.parent = None if outer is None else outer.call

    @property
    def stage(self) -> str:
        return "" if self.outer is None else self.outer.path

    @property
    def path(self) -> str:
        return "/".join(filter(None, (self.stage, self.spec.name)))

    @property
    def time_left(self) -> float:
        """Until the call has to stop. May be negative."""
        return float("inf") if self.outer is None else self.outer.remaining - self.margin

    @property
    def is_fallback(self) -> bool:
        return self.cause is not None

    @functools.cached_property
    def branch(self) -> Any:
        return None if self.entry is None else self.entry.new_branch(for_fallback=self.is_fallback)

    def successor(self) -> "Attempt":
        """A frame of its own for a retry, a hedge or the fallback, which a stray of this attempt cannot disturb."""
        self.idempotency_key()
        following = Attempt.__new__(Attempt)
        for name in _CARRIED:
            setattr(following, name, getattr(self, name))
        following.number = self.number
        following.work = copy.copy(self.work)
        following.last_partial = self.last_partial if self.offered is NOTHING else self.offered
        return following

    def idempotency_key(self) -> str:
        if self.key is None:
            self.key = os.urandom(16).hex() if self.entry is None else self.entry.idempotency_key()
        return self.key

    def _has_ended(self) -> bool:
        return self.scope is not None and self.scope.ended is not None

    def offer(self, partial: object) -> None:
        if not self._has_ended():
            self.offered = partial
            if self.entry is not None and not self.is_fallback:
                self.entry.offer(partial)

    def add_cleanup(self, cleanup: Cleanup) -> None:
        if self.scope is not None and self.scope.loop is not None and self._has_ended():
            # From a stray thread, after the attempt's own clean-up.
            from agentguard._steps.cleanups import run_cleanups

            loop = self.scope.loop
            loop.call_soon(loop.spawn, functools.partial(run_cleanups, self.spec.name, [cleanup]))
        else:
            super().add_cleanup(cleanup)

    def note_effect(self, journal: object = None) -> None:
        spec = self.spec
        if not spec.idempotent and not self.is_fallback:
            return  # This step is an effect itself, and has told those around it.
        if self.superseded:
            raise RuntimeError(
                f"a task left over from a failed attempt of {spec.name!r} tried to start a step that is not "
                "idempotent. It was refused, because a retry or the fallback has taken over"
            )
        if spec.hedge is not None and not self.is_fallback:
            raise RuntimeError(
                f"a step that is not idempotent cannot run inside {spec.name!r}, which has hedge= and so may run "
                "twice at once: mark the inner step idempotent=True, or drop hedge="
            )
        if self.entry is None or self.entry.journal is not journal:
            if journal is None and self.entry is not None:
                raise CheckpointError(
                    f"a step that is not idempotent cannot be saved from the process that runs {spec.name!r}, so a "
                    "resumed run could repeat it: call it outside the isolated step, or mark it idempotent=True"
                )
            self.repeatable = False
        super().note_effect(journal)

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
        except NotPerformed as error:
            # An inner step's word is about that step alone.
            if not getattr(error, "_claimed", False):
                error._claimed = True  # type: ignore[attr-defined]
                self.performed = False
            raise
        finally:
            if self.cleanups:
                from agentguard._steps.cleanups import run_cleanups

                await run_cleanups(self.spec.name, self.cleanups)
