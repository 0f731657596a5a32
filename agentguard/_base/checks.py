"""Checks that refuse a bad option under the caller's own name for it."""

from collections.abc import Mapping
from datetime import timedelta
from numbers import Real

Seconds = float | timedelta


def number(option: str, value: object, kind: str = "a number") -> float:
    """Return a number that is neither negative nor NaN."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{option} must be {kind}, not {type(value).__name__}")
    result = float(value)
    if not result >= 0:
        raise ValueError(f"{option} must be zero or more, not {value!r}")
    return result


def seconds(option: str, value: object) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    return number(option, value, "a number of seconds or a timedelta")


def positive_seconds(option: str, value: object) -> float:
    result = seconds(option, value)
    if result == 0:
        raise ValueError(f"{option} must be above zero")
    return result


def fraction(option: str, value: object) -> float:
    """Return a number above 0 and at most 1."""
    result = number(option, value)
    if not 0 < result <= 1:
        raise ValueError(f"{option} must be above 0 and at most 1, not {value!r}")
    return result


def count(option: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{option} must be a whole number, not {type(value).__name__}")
    if value < least:
        raise ValueError(f"{option} must be at least {least}, not {value}")
    return value


def flag(option: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{option} must be True or False, not {value!r}")
    return value


def text(option: str, value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{option} must be a string, not {type(value).__name__}")
    if not value:
        raise ValueError(f"{option} must not be empty")
    return value


_RATES = ("input", "output", "cache_read", "cache_write", "cache_write_1h", "reasoning")


def price(option: str, value: object) -> dict[str, float]:
    """Return a model's rates by name."""
    if not isinstance(value, Mapping) or not {"input", "output"} <= value.keys() <= {*_RATES}:
        raise ValueError(
            f'{option} must be a dict of dollars a million tokens, with "input", "output" and optionally '
            f"{', '.join(_RATES[2:])}; not {value!r}"
        )
    rates = {name: number(f"{name} in {option}", rate) for name, rate in value.items()}
    if float("inf") in rates.values():
        raise ValueError(f"{option} must be finite")
    return rates


def function(option: str, value: object) -> None:
    if not callable(value):
        raise TypeError(f"{option} must be callable, not {type(value).__name__}")
