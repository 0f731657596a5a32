"""Training and judging a model away from the predictor that will serve it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import sqrt
from statistics import fmean

from agentguard._base.extras import needs_extra
from agentguard._predictor.calibration import HIGH_QUANTILE
from agentguard._predictor.inputs import Example
from agentguard._predictor.model.serve import CarriedScores, ServedModel

LEAST_TO_TRAIN = 200
_LEAST_JUDGED, _MOST_JUDGED = 50, 2000
_TOLERANCE = 0.05


@dataclass(frozen=True, slots=True)
class Candidate:
    """A model that is ready to be offered to ``Predictor.adopt``."""

    trained_at: float
    acceptable: bool
    """False if it did clearly worse on recent runs than what was serving."""
    model: ServedModel = field(repr=False)
    scores: CarriedScores = field(repr=False)


@dataclass(frozen=True, slots=True)
class Snapshot:
    """Recent runs, detached from their predictor. Its methods are slow, and safe in any thread."""

    _examples: Sequence[Example] = field(repr=False)
    _serving: ServedModel | None = field(repr=False)

    @property
    def trainable(self) -> bool:
        """Whether there are enough runs to train on."""
        return len(self._examples) >= LEAST_TO_TRAIN

    def train(self) -> Candidate | None:
        """Train a model, unless there is too little data. Raises ``MissingExtra`` without the ``train`` extra."""
        if not self.trainable:
            return None
        with needs_extra("train"):
            from agentguard._predictor.model.train import train

        model, held_out = train(self._examples)
        # A first model needs no test: training has already scaled it down to what held-out runs bear out.
        fresh = self._unseen_by_serving() if self._serving is not None else []
        acceptable = len(fresh) < _LEAST_JUDGED or self._no_worse(fresh, [held_out[index] for index in fresh])
        return Candidate(model.trained_at, acceptable, model, model.carried_scores())

    def examine(self, data: bytes) -> Candidate:
        """Open and score what ``model_bytes()`` gave in another process. Raises ``ModelError`` if it is unusable."""
        if not isinstance(data, bytes):
            raise TypeError(f"a model must be a Candidate or bytes, not {type(data).__name__}")
        model = ServedModel(data)
        judged = self._unseen_by_serving()
        if len(judged) < _LEAST_JUDGED:
            judged = list(range(len(self._examples)))[-_MOST_JUDGED:]
        acceptable = len(judged) < _LEAST_JUDGED or self._no_worse(judged, self._corrections(model, judged))
        return Candidate(model.trained_at, acceptable, model, model.carried_scores())

    def _unseen_by_serving(self) -> list[int]:
        serving = self._serving
        newer = [index for index, run in enumerate(self._examples) if serving is None or run.at > serving.data_until]
        return newer[-_MOST_JUDGED:]

    def _corrections(self, model: ServedModel | None, chosen: list[int]) -> list[float]:
        runs = [self._examples[index] for index in chosen]
        return [0.0] * len(runs) if model is None else model.high_corrections(runs)

    def _no_worse(self, chosen: list[int], corrections: list[float]) -> bool:
        """Tail losses are noisy, so worse means by a twentieth and by two standard errors."""
        levels = [self._examples[index].above_high for index in chosen]
        new, old = _losses(levels, corrections), _losses(levels, self._corrections(self._serving, chosen))
        excess = fmean(new) - fmean(old)
        error = sqrt(fmean((a - b - excess) ** 2 for a, b in zip(new, old, strict=True)) / len(chosen))
        return excess <= _TOLERANCE * fmean(old) + 2 * error


def _losses(levels: list[float], corrections: list[float]) -> list[float]:
    misses = [level - correction for level, correction in zip(levels, corrections, strict=True)]
    return [miss * (HIGH_QUANTILE - (miss < 0)) for miss in misses]
