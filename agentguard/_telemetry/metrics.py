"""Metrics on the global meter provider. While there is none, nothing is measured."""

import sys
from typing import Any

from agentguard._telemetry import conventions as names

MAX_NAMES = 200
OTHER = "_OTHER"
_SECONDS = (0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28, 2.56, 5.12, 10.24, 20.48, 40.96, 81.92, 300, 900, 3600)
_RATIOS = (0.1, 0.25, 0.5, 0.67, 0.8, 0.9, 1.1, 1.25, 1.5, 2, 4, 10)
_COUNTERS = {
    "timeout": ("agentguard.timeouts", "Budgets and attempts that ran out of time"),
    "retry": ("agentguard.retries", "Attempts after the first"),
    "degraded": ("agentguard.degradations", "Fallbacks, skipped optional budgets and incomplete scans"),
    "overrun": ("agentguard.overruns", "Work that ran past its deadline"),
}

strays: set[Any] = set()
"""The threads that are still running a plain step whose caller has gone."""


class _Instruments:
    def __init__(self, meter: Any) -> None:
        self.names: set[str] = set()
        self.duration = meter.create_histogram(
            names.TOOL_DURATION, "s", "Steps, with their retries", explicit_bucket_boundaries_advisory=_SECONDS
        )
        self.prediction_error = meter.create_histogram(
            "agentguard.prediction.error",
            "1",
            "Actual duration over the predicted median",
            explicit_bucket_boundaries_advisory=_RATIOS,
        )
        self.counters = {kind: meter.create_counter(name, "1", text) for kind, (name, text) in _COUNTERS.items()}
        meter.create_observable_gauge("agentguard.stray_threads", [lambda _: [_api.Observation(len(strays))]])

    def labels(self, name: str) -> dict[str, str]:
        if len(self.names) < MAX_NAMES:
            self.names.add(name)
        return {names.TOOL_NAME: name if name in self.names else OTHER}


_api: Any = None
_provider: Any = None
_instruments: _Instruments | None = None
_modules = sys.modules


def measuring() -> _Instruments | None:
    global _api, _provider, _instruments
    if _api is None:
        if "opentelemetry.sdk.metrics" not in _modules:
            return None
        from opentelemetry import metrics

        _api = metrics
    provider = _api.get_meter_provider()
    if provider is not _provider:
        from opentelemetry.sdk.metrics import MeterProvider

        _instruments = _Instruments(provider.get_meter("agentguard")) if isinstance(provider, MeterProvider) else None
        _provider = provider
    return _instruments


def step_took(instruments: _Instruments, name: str, seconds: float, outcome: str) -> None:
    instruments.duration.record(seconds, {**instruments.labels(name), names.OUTCOME: outcome})


def prediction_was_off(name: str, ratio: float) -> None:
    if instruments := measuring():
        instruments.prediction_error.record(ratio, instruments.labels(name))


def count(kind: str, path: str) -> None:
    if kind in _COUNTERS and (instruments := measuring()):
        instruments.counters[kind].add(1, instruments.labels(path.rpartition("/")[2]))
