"""One call as the predictor sees it: its checked inputs, and what was expected of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from struct import Struct
from typing import NamedTuple, cast

from agentguard._base import checks

MOST_FEATURES = 100
_LONGEST_CATEGORY = 200
_LARGEST = 1e29
MISSING = -1e30
"""Stands for an unknown input, below every real one."""

INPUTS = (
    "runs", "thin", "noise", "high", "centre", "typical", "median", "p90", "top",
    "task_last", "task_peak", "task_record", "task_high", "task_cut", "task_idle", "task_cuts",
    "tenant_last", "tenant_peak", "tenant_record", "tenant_high", "tenant_cut", "tenant_idle", "tenant_runs",
    "class_last", "class_peak", "class_record", "class_high", "class_runs",
    "all_tasks_pace", "all_tasks_ceiling", "size", "minute_of_day", "day_of_week", "priority", "load",
)  # fmt: skip
"""The model's built-in inputs. Durations among them are logarithms, relative to the profile's ``high``."""
CENTRE_INPUT = INPUTS.index("centre")
PACKED_INPUTS = Struct(f"{len(INPUTS)}f")

Values = dict[str, float | str]


@dataclass(slots=True)
class Call:
    task: str
    tenant: str | None
    size: float | None
    features: Values | None
    at: float
    priority: float
    load: float
    assumed_size: float | None
    """The size, or else the tenant's previous one."""
    cut_at: float | None = None
    least: float = 0.0
    """The limit's ``min``."""

    # The rest is filled in by prediction. Levels are log seconds.
    evidence: int = 0
    finished_before: tuple[int, int] = (0, 0)
    """How many runs of the task, and of the tenant, had finished."""
    inputs: bytes = b""
    profile_centre: float = 0.0
    profile_high: float = 0.0
    centre: float = 0.0
    high: float = 0.0
    scale: float = 1.0
    width: float = 1.0
    trend: float = 0.0
    """The part of the levels above that comes from the trend in size."""
    beyond: float = 0.0
    """Widening for a size outside the known ones."""
    doubt: float = 0.0
    """Widening after a run of cuts."""
    probe: bool = False
    usual_limit: float = 0.0
    """The limit's level before doubt, probing, the default, ``min`` and ``max``."""
    ceiling: float = 0.0
    corrections: tuple[float, float] | None = None
    """What a model added to the profile's centre and high level."""

    def again(self) -> "Call":
        """The same call, not yet predicted."""
        known = self.task, self.tenant, self.size, self.features, self.at, self.priority, self.load
        return Call(*known, self.size, self.cut_at, self.least)


class Example(NamedTuple):
    """A run to train on. Levels are relative to the profile's, which is what the model corrects."""

    inputs: bytes
    task: str
    tenant: str | None
    features: Values | None
    at: float
    above_centre: float
    above_high: float
    at_risk: float
    """Like ``above_high``, as calibration counts it."""
    scale: float
    pooled: bool
    least: float
    """The limit's ``min``."""
    served: tuple[float, float] | None
    """The corrections to the centre and the high level that a model made at the time."""


def checked_call(
    task: object, tenant: object, size: object, features: object, at: object, priority: object, load: object
) -> Call:
    """Refuse bad inputs by name. The usual types are let through without a function call, since this is hot."""
    if type(task) is not str or not task:
        task = checks.text("task", task)
    if tenant is not None and not isinstance(tenant, str):
        raise TypeError(f"tenant must be a string or None, not {type(tenant).__name__}")
    if size is not None and not ((type(size) is float or type(size) is int) and 0 <= size < _LARGEST):
        size = _finite("size", size, signed=False)
    if type(at) is not float or not -_LARGEST < at < _LARGEST:
        at = _finite("at", at)
    if type(priority) is not int or not -_LARGEST < priority < _LARGEST:
        priority = _finite("priority", priority)
    if load is None:
        load = MISSING
    elif type(load) is not float or not 0 <= load < _LARGEST:
        load = _finite("load", load, signed=False)
    return Call(task, tenant or None, size, None if features is None else _values(features), at, priority, load, size)


def _finite(option: str, value: object, *, signed: bool = True) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{option} must be a number, not {type(value).__name__}")
    if not abs(cast(float, value)) < _LARGEST:
        raise ValueError(f"{option} must be a finite number below {_LARGEST:g}, not {value!r}")
    return float(value) if signed else checks.number(option, value)


def _values(features: object) -> Values:
    """Copy the features that have a value. Booleans become numbers; NaN and vast numbers count as unknown."""
    if type(features) is not dict and not isinstance(features, Mapping):
        raise TypeError(f"features must be a mapping of names to numbers or strings, not {type(features).__name__}")
    if len(features) > MOST_FEATURES:
        raise ValueError(f"features must have at most {MOST_FEATURES} entries, not {len(features)}")
    values: Values = {}
    for name, value in features.items():
        if not isinstance(name, str):
            raise TypeError(f"the names in features must be strings, not {type(name).__name__}")
        if type(value) is float and -_LARGEST < value < _LARGEST:
            values[name] = value
        elif isinstance(value, str):
            values[name] = value[:_LONGEST_CATEGORY]
        elif isinstance(value, (float, int, Real)):
            if abs(cast(float, value)) < _LARGEST:
                values[name] = float(value)
        elif value is not None:
            raise TypeError(f"features[{name!r}] must be a number, a string or None, not {type(value).__name__}")
    return values
