"""Each model's own step, which gives it its own breaker, learned limit and attempts."""

from collections.abc import Awaitable, Callable

from agentguard._agents.models import Health, ModelInfo, task_name
from agentguard._agents.options import Policy
from agentguard._steps.breaker import Breaker
from agentguard._steps.decorator import step

_MODELS_KEPT = 1024

_Send = Callable[[], Awaitable[object]]
_ModelStep = Callable[[_Send], Awaitable[object]]


class ModelSteps:
    """A model's step is made when it is first asked. With no ``model`` options, none is needed."""

    def __init__(self, policy: Policy) -> None:
        self._options = policy.model
        self._known: dict[tuple[str, str | None], tuple[Health, _ModelStep | None]] = {}

    def of(self, model: ModelInfo) -> tuple[Health, _ModelStep | None]:
        key = model.name, model.url
        if (known := self._known.get(key)) is None:
            if len(self._known) >= _MODELS_KEPT:
                del self._known[next(iter(self._known))]
            known = self._known.setdefault(key, self._make(model))
        return known

    def _make(self, model: ModelInfo) -> tuple[Health, _ModelStep | None]:
        if not self._options:
            return Health(None), None
        given = self._options.get("breaker")
        if not isinstance(given, Breaker):
            breaker = Breaker() if given else None
        else:  # The caller's own is the first model's.
            breaker = Breaker(failures=given.failures, recovery=given.recovery) if self._known else given
        options = self._options.copy()
        options.update({"name": task_name(model), "span": False, "breaker": breaker, "idempotent": True})
        options.setdefault("attempts", 1)  # The SDKs retry by themselves, and attempts here would multiply theirs.
        return Health(breaker), step(_attempt, **options)


async def _attempt(send: _Send) -> object:
    return await send()
