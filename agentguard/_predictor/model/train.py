"""Boosts two corrections to the profiles, of the median and of a high quantile. Needs the ``train`` extra."""

import json
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

import numpy as np

from agentguard._base.errors import ModelError
from agentguard._predictor.calibration import FLOORED_SCORE, HIGH_QUANTILE, POOL_RUNS, TASK_RUNS, width_of
from agentguard._predictor.inputs import CENTRE_INPUT, INPUTS, MOST_FEATURES, Example
from agentguard._predictor.model.boosting import TreeHead, Vector, best_share, binned, boost_median, boost_tail
from agentguard._predictor.model.file import FORMAT, MODEL_ENTRY, entry, seal
from agentguard._predictor.model.serve import Schema, ServedModel
from agentguard._predictor.model.to_onnx import to_onnx

_FOLDS = 3
_MOST_CATEGORIES = 500
_LEAST_IN_CATEGORY = 5
_SHARES = (0.25, 0.5, 0.75, 1.0)
_FOLLOW = (0.0, 0.25, 0.5, 0.75, 1.0)


class _Fit:
    """One training set: every run but those of a span of time, since neighbouring runs are alike."""

    def __init__(self, examples: Sequence[Example], start: int, end: int) -> None:
        self.left_out = slice(start, end)
        self.schema = _schema([*examples[:start], *examples[end:]])
        self.matrix = self.schema.matrix(examples)
        self._data = binned(np.delete(self.matrix, self.left_out, axis=0))

    def boost(self, how: Callable[..., TreeHead], columns: Sequence[Vector]) -> TreeHead:
        return how(self._data, *(np.delete(column, self.left_out) for column in columns))


def _head(
    whole: _Fit, folds: list[_Fit], quantile: float, how: Callable[..., TreeHead], *columns: Vector
) -> tuple[TreeHead, Vector]:
    """A head, scaled down to what held-out runs bear out, and its held-out prediction for each run."""
    head = whole.boost(how, columns)
    moves = np.concatenate([fold.boost(how, columns).predict(fold.matrix[fold.left_out]) for fold in folds])
    moves -= head.base
    trust = best_share(columns[0], moves, quantile, _SHARES)
    head.factor *= trust
    return head, head.base + trust * moves


def train(examples: Sequence[Example]) -> tuple[ServedModel, list[float]]:
    """Return the model, and for each run the high correction of a like model that was trained without it."""
    edges = [len(examples) * fold // _FOLDS for fold in range(_FOLDS + 1)]
    whole, folds = _Fit(examples, 0, 0), [_Fit(examples, *span) for span in pairwise(edges)]
    schema, matrix = whole.schema, whole.matrix
    above_centre, above_high, scale, least = np.array(
        [(example.above_centre, example.above_high, example.scale, example.least) for example in examples]
    ).T
    centre_head, centres = _head(whole, folds, 0.5, boost_median, above_centre)
    # Where inputs move a whole distribution, the tail can follow the centre, which is learned from far more runs.
    lead = centres + matrix[:, CENTRE_INPUT]
    follow = best_share(above_high, lead, HIGH_QUANTILE, _FOLLOW)
    lead *= follow
    high_head, highs = _head(whole, folds, HIGH_QUANTILE, boost_tail, above_high - lead, scale, least - lead)
    highs += lead
    heads = [centre_head, high_head]

    about = {
        "format": FORMAT,
        "trained_at": time.time(),
        "data_until": max(example.at for example in examples),
        "inputs": INPUTS,
        "follow": follow,
        "tasks": schema.tasks,
        "tenants": schema.tenants,
        "numbers": schema.numbers,
        "strings": schema.strings,
        "scores": _scores(examples, np.column_stack([centres, highs]).tolist()),
    }
    model = ServedModel(seal(to_onnx(heads, matrix.shape[1]) + entry(MODEL_ENTRY, json.dumps(about))))
    sample = matrix[-1000:]
    if not np.allclose(model.outputs(sample), np.column_stack([head.predict(sample) for head in heads]), atol=1e-3):
        raise ModelError("the ONNX model does not give the predictions of the model that it was converted from")
    return model, highs.tolist()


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
            floored = example.above_high <= example.least
            found[None].append((min(score, FLOORED_SCORE) if floored else score, deviation))
    return [
        (
            task,
            [pair[0] for pair in pairs[-(TASK_RUNS if task else POOL_RUNS) :]],
            [pair[1] for pair in pairs[-TASK_RUNS:]],
        )
        for task, pairs in found.items()
    ]
