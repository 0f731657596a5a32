"""Boosted trees for the median and for the tail. Needs the ``train`` extra."""

from dataclasses import dataclass

import lightgbm
import numpy as np
from numpy.typing import NDArray

from agentguard._predictor.calibration import HIGH_QUANTILE

Vector = NDArray[np.float64]
Matrix = NDArray[np.float32]

_TREES = {
    "max_bin": 63,
    "min_data_in_bin": 1,
    "use_missing": False,
    "feature_pre_filter": False,
    "force_col_wise": True,
    "num_threads": 1,
    "verbose": -1,
}
_MEDIAN = {
    "num_iterations": 20,
    "learning_rate": 0.3,
    "num_leaves": 8,
    "min_data_in_leaf": 20,
    "lambda_l2": 2,
    "feature_fraction": 0.7,
}
# A tail is learned from few runs, and random splits generalise better there.
_TAIL = {
    "num_iterations": 50,
    "learning_rate": 0.2,
    "num_leaves": 32,
    "min_data_in_leaf": 50,
    "lambda_l2": 20,
    "feature_fraction": 0.5,
    "extra_trees": True,
}
_TRAINED_QUANTILE = 0.985
_TAIL_SMOOTHING, _FLOOR_SMOOTHING = 0.15, 0.3
_FAR_RUNS = 0.5
"""How hard a run far past the level still pulls on it."""


@dataclass(slots=True)
class TreeHead:
    """One output: ``base`` plus ``factor`` times the sum of the trees."""

    booster: lightgbm.Booster
    base: float
    factor: float

    def predict(self, matrix: Matrix) -> Vector:
        return self.base + self.factor * np.asarray(self.booster.predict(matrix, num_threads=1), np.float64)


def binned(matrix: Matrix) -> lightgbm.Dataset:
    # Random splits never fall below a column's last bin, so one with two values would be unusable without a spare.
    padded = np.vstack([matrix, np.full_like(matrix[:1], 1e30)])
    return lightgbm.Dataset(matrix, params=_TREES, reference=lightgbm.Dataset(padded, params=_TREES)).construct()


def boost_median(data: lightgbm.Dataset, target: Vector) -> TreeHead:
    """Minimise a smoothed absolute error."""
    low, base, high = np.quantile(target, (0.25, 0.5, 0.75))
    smoothing = 0.2 * max(high - low, 0.02)
    scaled = (target - base) / smoothing

    def slopes(predicted: Vector, _: object) -> tuple[Vector, Vector]:
        above = _sigmoid(scaled - predicted)
        # Far from its run the loss is flat, and the constant keeps steps there from being vast.
        return 0.5 - above, (above * (1 - above) + 0.25) / 2

    return TreeHead(lightgbm.train({**_TREES, **_MEDIAN, "objective": slopes}, data), float(base), float(smoothing))


def boost_tail(data: lightgbm.Dataset, target: Vector, scale: Vector, least: Vector) -> TreeHead:
    """Move a high level to where it saves most waiting for the same number of kills.

    Runs near the level count for more than in a quantile loss, since a small move decides their fate. Where ``least``
    would be the limit anyway, there is nothing to save.
    """
    base = np.quantile(target, HIGH_QUANTILE)
    start = base + np.quantile((target - base) / scale, _TRAINED_QUANTILE) * scale
    smoothing = _TAIL_SMOOTHING * scale

    def slopes(predicted: Vector, _: object) -> tuple[Vector, Vector]:
        level = start + predicted
        killed = _sigmoid((target - level) / smoothing)
        waiting = _sigmoid((level + scale / 2 - least) / _FLOOR_SMOOTHING)
        saving = waiting * (target > least) * killed * (1 - killed + _FAR_RUNS) / smoothing
        # Kills are priced so that moving every level together gains nothing. That is left to calibration.
        saving *= waiting.sum() / max(saving.sum(), 1e-300)
        return waiting - saving, (waiting + saving) / (2 * smoothing) + 1e-3

    return TreeHead(lightgbm.train({**_TREES, **_TAIL, "objective": slopes}, data), float(base), 1.0)


def _sigmoid(x: Vector) -> Vector:
    return np.asarray(1 / (1 + np.exp(-np.clip(x, -30, 30))), np.float64)


def best_share(target: Vector, correction: Vector, quantile: float, shares: tuple[float, ...]) -> float:
    """The share of ``correction`` that predicts the quantile best, given the best constant to go with it."""

    def loss(share: float) -> float:
        misses = target - share * correction
        misses -= np.quantile(misses, quantile)
        return float(np.mean(misses * (quantile - (misses < 0))))

    return min(shares, key=loss)
