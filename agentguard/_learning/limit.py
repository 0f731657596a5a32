"""``learned(...)``: a limit that comes from history. Every program imports this file, so it stays light."""

import os
import sys
from collections.abc import Awaitable, Callable
from functools import cache

from agentguard._base.checks import Seconds
from agentguard._budgets.protocols import AdaptiveLimit, AttemptLimit, Work
from agentguard._predictor.limits import LimitOptions


class Learned(LimitOptions, AdaptiveLimit):
    """What ``learned(...)`` returns."""

    __slots__ = ()

    def allow(self, work: Work) -> AttemptLimit:
        return _service()[0](work, self)

    async def prepare(self, work: Work) -> None:
        await _service()[1](work)


@cache
def _service() -> tuple[Callable[[Work, LimitOptions], AttemptLimit], Callable[[Work], Awaitable[None]]]:
    from agentguard._learning import live

    return live.allow, live.prepare


def learned(
    default: Seconds, *, min: Seconds | None = None, max: Seconds | None = None, false_kill_rate: float = 0.005
) -> Learned:
    """A limit for a step or a named budget that follows how long the work really takes.

    Args:
        default: The limit until there is evidence.
        min: The shortest limit. Unless given, 1 s, or ``default`` if that is less.
        max: The longest limit. Unless given, ten times ``default`` up to 24 h, and at least ``default``.
        false_kill_rate: The share of healthy runs that may be cut.

    Raises:
        ValueError: ``default`` is not finite, or does not lie between ``min`` and ``max``.
    """
    return Learned.checked(default, min, max, false_kill_rate)


def origin_of(function: object) -> str:
    """What tells a step's function from others of its name, in every process. Empty if nothing does."""
    named = function if hasattr(function, "__qualname__") else type(function)
    module = getattr(named, "__module__", None) or ""
    if module in ("__main__", "__mp_main__"):
        # A script goes by the name under which it would be imported. A notebook or a shell has none.
        script = sys.modules.get(module)
        module = getattr(getattr(script, "__spec__", None), "name", "")
        if not module and (file := os.path.basename(getattr(script, "__file__", "<>")))[:1] != "<":
            module = os.path.splitext(file)[0]
    return module and f"{module}.{getattr(named, '__qualname__', '')}"
