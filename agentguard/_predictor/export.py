"""Writes a predictor's profiles and calibration beside its model, and reads them back."""

import json
import os
from array import array
from collections import OrderedDict
from pathlib import Path
from typing import Any
from uuid import uuid4

from agentguard._base.errors import ModelError
from agentguard._predictor.calibration import AllTasks, Scores
from agentguard._predictor.censoring import Cuts, RetriedCuts, TimeoutRate
from agentguard._predictor.model import file as model_file
from agentguard._predictor.model.serve import ServedModel
from agentguard._predictor.profiles import Cell, SizeTrend, TaskProfile
from agentguard._predictor.statistics import Statistics, TaskStatistics
from agentguard._predictor.window import SortedWindow

# Only these can be named by a file, each by its name in format 1.
_RECORDS: dict[str, Any] = {
    "Cell": Cell, "Cuts": Cuts, "Knowledge": Statistics, "Pool": AllTasks, "Retries": RetriedCuts, "Scores": Scores,
    "SizeTrend": SizeTrend, "Task": TaskStatistics, "TaskProfile": TaskProfile, "TimeoutRate": TimeoutRate,
    "Window": SortedWindow,
}  # fmt: skip
_NAMES = {record: name for name, record in _RECORDS.items()}
_OPTIONAL_SLOTS = {"errors": 0}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict}
_START = '{"agentguard.profiles.format":'


def write(path: str | os.PathLike[str], statistics: Statistics, model: ServedModel | None) -> None:
    graph = model_file.EMPTY_GRAPH if model is None else model_file.unseal(model.data)
    state = {"graph_bytes": 0 if model is None else len(graph), "knowledge": _lower(statistics)}
    text = f"{_START}{model_file.FORMAT},{json.dumps(state, separators=(',', ':'))[1:]}"
    # A process that is watching the file must never see half of it.
    target = Path(path)
    draft = target.with_name(f".{uuid4().hex}.tmp")
    try:
        draft.write_bytes(model_file.seal(graph + model_file.entry(model_file.PROFILES_ENTRY, text)))
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def read(path: str | os.PathLike[str]) -> tuple[Statistics, ServedModel | None]:
    if os.path.getsize(path) > model_file.LARGEST_FILE:
        raise ModelError("the file is larger than any agentguard model")
    body = model_file.unseal(Path(path).read_bytes())
    # Quotes inside JSON strings are escaped, so no name of the user's can look like the start.
    start = body.rfind(_START.encode())
    if start < 0:
        raise ModelError("the file holds no profiles; write it with Predictor.export()")
    try:
        state = json.loads(body[start:])
        model_file.check_format(state["agentguard.profiles.format"])
        statistics, graph = _raise(state["knowledge"]), body[: state["graph_bytes"]]
        if not isinstance(statistics, Statistics):
            raise TypeError(type(statistics).__name__)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ModelError(f"its profiles do not match this version of agentguard: {error!r}") from error
    return statistics, ServedModel(model_file.seal(graph)) if graph else None


def _lower(value: Any) -> Any:
    kind = _NAMES.get(type(value), type(value).__name__)
    if kind in _RECORDS:
        return {kind: {slot: _lower(getattr(value, slot)) for slot in value.__slots__}}
    if kind in _MAPPINGS:
        return {kind: [[_lower(key), _lower(item)] for key, item in value.items()]}
    if isinstance(value, array):
        return {"array": [value.typecode, value.tolist()]}
    if isinstance(value, list | tuple):
        return {kind: [_lower(item) for item in value]}
    return value


def _raise(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]((_raise(key), _raise(item)) for key, item in content)
    if kind == "array":
        return array(*content)
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(map(_raise, content))
    record = object.__new__(_RECORDS[kind])
    for slot in _RECORDS[kind].__slots__:
        setattr(record, slot, _raise(content[slot]) if slot in content else _OPTIONAL_SLOTS[slot])
    return record
