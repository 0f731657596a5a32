"""Boosted trees for one quantile. Needs the ``train`` extra."""

from dataclasses import dataclass
from typing import Any

import lightgbm
import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]
Matrix = NDArray[np.float32]

_TREES = {
    "num_leaves": 8,
    "min_data_in_leaf": 20,
    "lambda_l2": 2,
    "learning_rate": 0.2,
    "max_bin": 63,
    "min_data_in_bin": 1,
    "use_missing": False,
    "feature_pre_filter": False,
    "force_col_wise": True,
    "num_threads": 1,
    "verbose": -1,
}
_MEDIAN = {"num_iterations": 30, "feature_fraction": 0.7}
# A tail is learned from few runs, and random splits generalise better there.
_TAIL = {"num_iterations": 50, "feature_fraction": 0.5, "extra_trees": True}


@dataclass(slots=True)
class Head:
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


def boost(data: lightgbm.Dataset, target: Vector, quantile: float) -> Head:
    """Minimise a smoothed quantile loss, which also learns from the runs that come near the quantile."""
    tail = quantile > 0.5
    base, low, high = np.quantile(target, (quantile, 0.7, 0.95) if tail else (quantile, 0.25, 0.75))
    smoothing = 0.2 * max(high - low, 0.02)
    scaled = (target - base) / smoothing

    def slopes(predicted: Any, _: object) -> tuple[Vector, Vector]:
        above = 1 / (1 + np.exp(np.clip(predicted - scaled, -30, 30)))
        # Far from its run the loss is flat, and the constant keeps steps there from being vast.
        return 1 - quantile - above, (above * (1 - above) + min(1 - quantile, 0.25)) / 2

    options: dict[str, Any] = {**_TREES, **(_TAIL if tail else _MEDIAN), "objective": slopes}
    return Head(lightgbm.train(options, data), float(base), float(smoothing))


def best_share(target: Vector, correction: Vector, quantile: float, shares: tuple[float, ...]) -> float:
    """The share of ``correction`` that predicts the quantile best, given the best constant to go with it."""

    def loss(share: float) -> float:
        misses = target - share * correction
        misses -= np.quantile(misses, quantile)
        return float(np.mean(misses * (quantile - (misses < 0))))

    return min(shares, key=loss)
