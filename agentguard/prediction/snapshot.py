"""Training and judging a model away from the predictor that will serve it."""

from dataclasses import dataclass

from agentguard._errors import ModelError


@dataclass(frozen=True, slots=True)
class Candidate:
    """A model that is ready to be offered to ``Predictor.adopt``."""

    trained_at: float


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Recent runs, detached from their predictor. Its methods are slow, and safe in any thread."""

    trainable: bool
    """Whether there are enough runs to train on."""

    def train(self) -> Candidate | None:
        """Train a model, unless there is too little data. Raises ``MissingExtra`` without the ``train`` extra."""
        return None

    def examine(self, data: bytes) -> Candidate:
        """Open and score what ``model_bytes()`` gave in another process. Raises ``ModelError`` if it is unusable."""
        raise ModelError("this is not an agentguard model")
