"""What the guard knows of a model: its name and limits, and how it has been doing."""

from collections import deque
from dataclasses import dataclass
from urllib.parse import urlsplit

from agentguard._steps.breaker import Breaker

_SAMPLES = 200
_ENOUGH_SAMPLES = 20
_SHORTEST_WAIT = 0.5
_RACES_EARNED = 0.03
"""Each answer earns this much of a race, which bounds the extra requests that a healthy model costs."""
_MOST_RACES_SAVED = 3.0
_PATIENT_EVERY = 8
"""After this many lost races the model gets a long wait once, in case it is slower than it was and not down."""


@dataclass(frozen=True, slots=True)
class ModelInfo:
    """A model and the settings that it is called with, as far as caps and breakers depend on them.

    Attributes:
        name: The provider's name for the model. Prices are found by it.
        url: The endpoint. The same name at two endpoints is two models.
        provider: The provider's id, such as ``"anthropic"``, where the URL does not show it.
        max_output: The output limit that the caller set, or the model's own. The guard never goes above it.
        thinking_budget: The tokens set aside for thinking. The guard's output limit stays above them.
        reasoning: Whether the model reasons before it answers, and so needs a higher output limit.
        service_tier: A tier with other prices, such as ``"priority"``.
        long_cache: Whether requests may write to the one-hour cache, which is dearer.
    """

    name: str = ""
    url: str | None = None
    provider: str | None = None
    max_output: int | None = None
    thinking_budget: int = 0
    reasoning: bool = False
    service_tier: str | None = None
    long_cache: bool = False


def task_name(model: ModelInfo) -> str:
    """The name of a model's step, under which its limit is learned."""
    host = urlsplit(model.url).netloc.rpartition("@")[2] if model.url else ""
    return f"{model.name or 'request'}{f' at {host}' if host else ''}"


class Health:
    """How long one model is usually silent, and whether a backup may race it."""

    def __init__(self, breaker: Breaker | None) -> None:
        self.breaker = breaker
        self._silences: deque[float] = deque(maxlen=_SAMPLES)
        self._races_saved = 1.0
        self._races_lost = 0

    @property
    def usual_silence(self) -> float | None:
        """Seconds that the model is seldom silent for. None if it has never answered."""
        silences = sorted(self._silences)
        if not silences:
            return None
        longest = 3 * silences[-1] if len(silences) < _ENOUGH_SAMPLES else 1.2 * silences[int(0.98 * len(silences))]
        return max(_SHORTEST_WAIT, longest)

    def wait_before_race(self, backup: "Health") -> float | None:
        """None where there is nothing to go by."""
        if not self._races_lost:
            return self.usual_silence
        return self.usual_silence or backup.usual_silence if self._races_lost % _PATIENT_EVERY else None

    def take_race(self) -> bool:
        """A model that has not answered since it lost a race may be down, so racing it is not rationed."""
        if self._races_lost:
            return True
        if self._races_saved < 1:
            return False
        self._races_saved -= 1
        return True

    def answered(self, silence: float) -> None:
        self._silences.append(silence)
        self._races_saved = min(_MOST_RACES_SAVED, self._races_saved + _RACES_EARNED)
        self._races_lost = 0

    def stayed_silent(self, path: str) -> None:
        self._races_lost += 1
        if self.breaker is not None:
            self.breaker.failed(path)
