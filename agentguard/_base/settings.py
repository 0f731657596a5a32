"""The few settings that hold for a whole process."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict, Unpack

from agentguard._base import checks


class Changes(TypedDict, total=False):
    history: bool
    history_rows: int
    shadow: bool
    retrain: bool
    model: str | os.PathLike[str] | None
    gpu_probe: Callable[[], float] | None
    max_stray_threads: int
    alert_timeout_rate: float
    alert_false_kill_rate: float
    alert_drift: float
    trace_values: bool
    thread_pools: bool
    log_error_text: bool
    prices: Mapping[str, Any] | Callable[..., Any] | None
    min_output_tokens: int
    keep_finished_runs: checks.Seconds


def _switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


@dataclass(slots=True)
class Settings:
    history: bool = _switched_on("AGENTGUARD_HISTORY")
    history_rows: int = 2_000_000
    shadow: bool = _switched_on("AGENTGUARD_SHADOW")
    retrain: bool = True
    model: str | os.PathLike[str] | None = os.environ.get("AGENTGUARD_MODEL") or None
    gpu_probe: Callable[[], float] | None = None
    max_stray_threads: int = 1000
    alert_timeout_rate: float = 0.05
    alert_false_kill_rate: float = 0.01
    alert_drift: float = 1.3
    trace_values: bool = False
    thread_pools: bool = True
    log_error_text: bool = False
    prices: Mapping[str, Any] | Callable[..., Any] | None = None
    min_output_tokens: int = 1024
    keep_finished_runs: checks.Seconds = 7 * 86_400.0


def _path(option: str, value: object) -> None:
    if value is not None and not isinstance(value, str | os.PathLike):
        raise TypeError(f"{option} must be a path, not {type(value).__name__}")


def _probe(option: str, value: object) -> None:
    if value is not None:
        checks.function(option, value)


def _prices(option: str, value: object) -> None:
    if value is not None and not isinstance(value, Mapping):
        checks.function(option, value)
    for model, rates in value.items() if isinstance(value, Mapping) else ():
        checks.price(f"{option}[{model!r}]", rates)


def _ratio(option: str, value: object) -> None:
    if checks.number(option, value) <= 1:
        raise ValueError(f"{option} must be above 1, not {value!r}")


_CHECKS: dict[str, Callable[[str, Any], object]] = {
    "history": checks.flag,
    "history_rows": checks.count,
    "shadow": checks.flag,
    "retrain": checks.flag,
    "model": _path,
    "gpu_probe": _probe,
    "max_stray_threads": checks.count,
    "alert_timeout_rate": checks.fraction,
    "alert_false_kill_rate": checks.fraction,
    "alert_drift": _ratio,
    "trace_values": checks.flag,
    "thread_pools": checks.flag,
    "log_error_text": checks.flag,
    "prices": _prices,
    "min_output_tokens": checks.count,
    "keep_finished_runs": checks.positive_seconds,
}

settings = Settings()


def configure(**changes: Unpack[Changes]) -> None:
    """Change settings that hold for the whole process. Those that are not named keep their values.

    Args:
        **changes: New values, by the names that the settings page of the manual lists.

    Raises:
        TypeError: There is no such setting, or a value has the wrong type. Nothing is changed.
        ValueError: A value is out of range. Nothing is changed.
    """
    for option, value in changes.items():
        if option not in _CHECKS:
            raise TypeError(f"there is no setting {option!r}; the settings are {', '.join(_CHECKS)}")
        _CHECKS[option](option, value)
    for option, value in changes.items():
        setattr(settings, option, value)
