"""Boosts two corrections to the profiles, of the median and of a high quantile. Needs the ``train`` extra."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import lightgbm
import numpy as np
from numpy.typing import NDArray

from agentguard._errors import ModelError
from agentguard.prediction.calibration import FLOORED_SCORE, POOL_RUNS, TASK_RUNS, width_of
from agentguard.prediction.calls import INPUTS, MOST_FEATURES, Example
from agentguard.prediction.conversion import Head, to_onnx
from agentguard.prediction.model import Model, Schema
from agentguard.prediction.model_file import FORMAT, MODEL_ENTRY, entry, seal
from agentguard.prediction.snapshot import HIGH_QUANTILE

Vector = NDArray[np.float64]

_FOLDS = 3
_MOST_CATEGORIES = 500
_LEAST_IN_CATEGORY = 5
_CENTRE_ROUNDS, _HIGH_ROUNDS = 30, 50
# Tails are learned from few runs. Small trees with random splits generalised best.
_TREES = {
    "num_leaves": 8,
    "min_data_in_leaf": 20,
    "lambda_l2": 2,
    "learning_rate": 0.2,
    "feature_fraction": 0.5,
    "extra_trees": True,
    "max_bin": 63,
    "use_missing": False,
    "feature_pre_filter": False,
    "force_col_wise": True,
    "num_threads": 1,
    "verbose": -1,
}


def train(examples: Sequence[Example]) -> tuple[Model, list[float]]:
    """Return the model, and for each run the high correction of a like model that was trained without it."""
    targets = np.array([(example.above_centre, example.above_high) for example in examples])
    held_out = np.zeros_like(targets)
    # Folds are spans of time, because neighbouring runs are alike.
    for fold in np.array_split(np.arange(len(examples)), _FOLDS):
        start, end = fold[0], fold[-1] + 1
        schema, _, heads = _fit([*examples[:start], *examples[end:]], np.delete(targets, fold, axis=0))
        held_out[fold] = _predict(heads, schema.matrix(examples[start:end]))
    schema, matrix, heads = _fit(examples, targets)
    for column, (head, quantile) in enumerate(zip(heads, (0.5, HIGH_QUANTILE), strict=True)):
        trust = _trust(targets[:, column], held_out[:, column] - head.base, quantile)
        held_out[:, column] = head.base + trust * (held_out[:, column] - head.base)
        head.factor *= trust

    about = {
        "format": FORMAT,
        "trained_at": time.time(),
        "data_until": max(example.at for example in examples),
        "inputs": INPUTS,
        "tasks": schema.tasks,
        "tenants": schema.tenants,
        "numbers": schema.numbers,
        "strings": schema.strings,
        "scores": _scores(examples, held_out.tolist()),
    }
    model = Model(seal(to_onnx(heads, matrix.shape[1]) + entry(MODEL_ENTRY, json.dumps(about))))
    sample = matrix[-1000:]
    if not np.allclose(model.correct_many(sample), _predict(heads, sample), atol=1e-3):
        raise ModelError("the ONNX model does not give the predictions of the model that it was converted from")
    return model, held_out[:, 1].tolist()


def _fit(examples: Sequence[Example], targets: Vector) -> tuple[Schema, NDArray[np.float32], list[Head]]:
    schema = _schema(examples)
    matrix = schema.matrix(examples)
    data = lightgbm.Dataset(matrix, params=_TREES, free_raw_data=False)
    return (
        schema,
        matrix,
        [_boost(data, targets[:, 0], 0.5, _CENTRE_ROUNDS), _boost(data, targets[:, 1], HIGH_QUANTILE, _HIGH_ROUNDS)],
    )


def _boost(data: lightgbm.Dataset, target: Vector, quantile: float, rounds: int) -> Head:
    """Minimise a smoothed quantile loss, which also learns from the runs that come near the quantile."""
    base, low, high = np.quantile(target, (quantile, 0.7, 0.95))
    smoothing = 0.2 * max(high - low, 0.02)
    scaled = (target - base) / smoothing

    def slopes(predicted: Any, _: object) -> tuple[Vector, Vector]:
        above = 1 / (1 + np.exp(np.clip(predicted - scaled, -30, 30)))
        return 1 - quantile - above, (above * (1 - above) + min(1 - quantile, 0.1)) / 2

    booster = lightgbm.train({**_TREES, "objective": slopes}, data, rounds)
    return Head(booster, float(base), float(smoothing))


def _predict(heads: list[Head], matrix: NDArray[np.float32]) -> Vector:
    return np.column_stack(
        [head.base + head.factor * np.asarray(head.booster.predict(matrix, num_threads=1)) for head in heads]
    )


def _trust(target: Vector, correction: Vector, quantile: float) -> float:
    """The share of the corrections that did best on held-out runs."""

    def loss(share: float) -> float:
        misses = target - share * correction
        misses -= np.quantile(misses, quantile)
        return float(np.mean(misses * (quantile - (misses < 0))))

    return min((0.25, 0.5, 0.75, 1.0), key=loss)


def _schema(examples: Sequence[Example]) -> Schema:
    numbers: Counter[str] = Counter()
    strings: defaultdict[str, list[tuple[str, float]]] = defaultdict(list)
    for example in examples:
        for name, value in (example.features or {}).items():
            if isinstance(value, str):
                strings[name].append((value, example.above_centre))
            else:
                numbers[name] += 1
    commonest = sorted(strings, key=lambda name: -len(strings[name]))[:MOST_FEATURES]
    tasks = _codes((example.task, example.above_centre) for example in examples)
    return Schema(
        {example.task: tasks.get(example.task, 0.0) for example in examples},
        _codes((example.tenant, example.above_centre) for example in examples if example.tenant),
        [name for name, _ in numbers.most_common(MOST_FEATURES)],
        {name: codes for name in commonest if (codes := _codes(strings[name]))},
    )


def _codes(effects: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Each common category's mean effect, drawn towards none."""
    found = defaultdict(list)
    for category, effect in effects:
        found[category].append(effect)
    commonest = sorted(found.items(), key=lambda item: -len(item[1]))[:_MOST_CATEGORIES]
    return {name: sum(seen) / (len(seen) + 5) for name, seen in commonest if len(seen) >= _LEAST_IN_CATEGORY}


def _scores(
    examples: Sequence[Example], held_out: list[list[float]]
) -> list[tuple[str | None, list[float], list[float]]]:
    """Score each run by the model that served it, or else by one that had not seen it."""
    found: defaultdict[str | None, list[tuple[float, float]]] = defaultdict(list, {None: []})
    for example, corrections in zip(examples, held_out, strict=True):
        centre, high = example.served or corrections
        score = round((example.at_risk - high) / example.scale, 4)
        width = width_of(centre, example.above_centre - example.above_high + high)
        deviation = round((example.above_centre - centre) / width, 4)
        found[example.task].append((score, deviation))
        if example.pooled:
            found[None].append((min(score, FLOORED_SCORE) if example.floored else score, deviation))
    return [
        (
            task,
            [pair[0] for pair in pairs[-(TASK_RUNS if task else POOL_RUNS) :]],
            [pair[1] for pair in pairs[-TASK_RUNS:]],
        )
        for task, pairs in found.items()
    ]
