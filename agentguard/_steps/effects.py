"""No effect happens twice: what an attempt knows of its own effect and of those inside it, and what follows from that.

An attempt is not repeated once it has done something that nobody would replay. In a run, an effect's start is made
durable first, and is struck out again only if the body certainly did nothing.
"""

from typing import TYPE_CHECKING

from agentguard._base.errors import CheckpointError, NotPerformed
from agentguard._budgets.context import CallContext, is_pause
from agentguard._steps.options import Spec

if TYPE_CHECKING:
    from agentguard._runs.calls import JournaledCall

_CLAIMED = "_claimed"


class Effects(CallContext):
    """The part of an attempt that decides whether it may be made again."""

    spec: Spec
    journaled: "JournaledCall | None" = None
    performed = True
    """False if the body certainly did nothing."""
    repeatable = True
    """False once it has done something that a retry would do again."""
    superseded = False
    """Whether a retry or the fallback has taken over."""

    @property
    def is_fallback(self) -> bool:
        return self.cause is not None

    def forbid_retry(self) -> None:
        self.repeatable = False

    def supersede(self) -> None:
        self.superseded = True

    def note_performed(self, performed: bool) -> None:
        self.performed = performed

    def not_performed(self) -> None:
        self.performed = False
        if self.journaled is not None:
            self.journaled.clear_inner_effects()

    def note_effect(self, session: object = None) -> None:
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
        if self.journaled is None or self.journaled.journal is not session:
            if session is None and self.journaled is not None:
                raise CheckpointError(
                    f"a step that is not idempotent cannot be saved from the process that runs {spec.name!r}, so a "
                    "resumed run could repeat it: call it outside the isolated step, or mark it idempotent=True"
                )
            self.repeatable = False
        super().note_effect(session)

    async def start_effect(self) -> None:
        """Tell the calls around that this one is about to have an effect, and make that durable."""
        if self.parent is not None:
            self.parent.note_effect(self.journaled and self.journaled.journal)
        if self.journaled is not None:
            await self.journaled.intend()

    def body_raised(self, error: BaseException) -> None:
        if isinstance(error, NotPerformed):
            # It applies only to the step that raised it. Enclosing steps may already have had effects.
            if not vars(error).get(_CLAIMED):
                vars(error)[_CLAIMED] = True
                self.performed = False
        elif is_pause(error) and any(kind.__name__ == "GraphInterrupt" for kind in type(error).__mro__):
            self.performed = False

    def strike_out_if_idle(self, *, was_refused: bool) -> None:
        """After a failure. ``was_refused`` says that its budget never let the body start."""
        if self.journaled is not None and self.journaled.unsettled and (was_refused or not self.performed):
            self.journaled.not_performed()
