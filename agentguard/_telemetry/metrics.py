"""Metrics on the global meter provider. While there is none, nothing is measured."""

import importlib
import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Protocol

from agentguard._telemetry import conventions as names

MAX_NAMES = 200
OTHER = "_OTHER"
_SECONDS = (0.01, 0.02, 0.04, 0.08, 0.16, 0.32, 0.64, 1.28, 2.56, 5.12, 10.24, 20.48, 40.96, 81.92, 300, 900, 3600)
_STORE_SECONDS = (0.0001, 0.0005, 0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5, 10)
_RATIOS = (0.1, 0.25, 0.5, 0.67, 0.8, 0.9, 1.1, 1.25, 1.5, 2, 4, 10)
_COUNTERS = {
    "timeout": ("agentguard.timeouts", "Budgets and attempts that ran out of time"),
    "retry": ("agentguard.retries", "Attempts after the first"),
    "degraded": ("agentguard.degradations", "Fallbacks, skipped optional budgets and incomplete scans"),
    "overrun": ("agentguard.overruns", "Work that ran past its deadline"),
}


class GaugedPool(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def slots(self) -> int: ...
    @property
    def in_use(self) -> int: ...
    @property
    def waiting(self) -> int: ...


strays: set[Any] = set()
"""The threads that are still running a plain step whose caller has gone."""
pools: "weakref.WeakSet[GaugedPool]" = weakref.WeakSet()
"""Read whenever metrics are collected."""


class Instruments:
    def __init__(self, meter: Any) -> None:
        self._names: dict[str, set[str]] = {}

        def histogram(name: str, unit: str, text: str, bounds: tuple[float, ...] = _SECONDS) -> Any:
            return meter.create_histogram(name, unit, text, explicit_bucket_boundaries_advisory=bounds)

        self.duration = histogram(names.TOOL_DURATION, "s", "Steps, with their retries")
        self.prediction_error = histogram(
            "agentguard.prediction.error", "1", "Actual duration over the predicted median", _RATIOS
        )
        self.counters = {kind: meter.create_counter(name, "1", text) for kind, (name, text) in _COUNTERS.items()}
        self.pool_wait = histogram("agentguard.pool.wait", "s", "Waits for a slot")
        self.runs_active = meter.create_up_down_counter("agentguard.runs.active", "1", "Runs open in this process")
        self.run_duration = histogram("agentguard.run.duration", "s", "Entries of runs, by the state that each left")
        self.store_duration = histogram("agentguard.store.duration", "s", "Operations on a store", _STORE_SECONDS)
        self.tokens = meter.create_counter(names.SPENT_TOKENS, "{token}", "Tokens charged")
        self.dollars = meter.create_counter(names.SPENT_DOLLARS, "USD", "Dollars charged")
        meter.create_observable_gauge("agentguard.stray_threads", [lambda _: [_api.Observation(len(strays))]])
        for reading in ("slots", "in_use", "waiting"):
            meter.create_observable_gauge(f"agentguard.pool.{reading}", [partial(self._read_pools, reading)])

    def labels(self, name: str, key: str = names.TOOL_NAME) -> dict[str, str]:
        known = self._names.setdefault(key, set())
        if len(known) < MAX_NAMES:
            known.add(name)
        return {key: name if name in known else OTHER}

    def _read_pools(self, reading: str, options: object) -> Iterator[object]:
        totals: Counter[str] = Counter()
        for pool in _snapshot(pools):
            totals[self.labels(pool.name, names.POOL)[names.POOL]] += getattr(pool, reading)
        for name, total in totals.items():
            yield _api.Observation(total, {names.POOL: name})


def _snapshot(watched: Iterable[GaugedPool]) -> list[GaugedPool]:
    try:
        return list(watched)
    except RuntimeError:  # Another thread made a pool meanwhile.
        return _snapshot(watched)


_api: Any = None
_provider: object = None
_instruments: Instruments | None = None
_modules = sys.modules


def measuring() -> Instruments | None:
    global _api, _provider, _instruments
    if _api is None:
        if "opentelemetry.sdk.metrics" not in _modules:
            return None
        _api = importlib.import_module("opentelemetry.metrics")
    provider = _api.get_meter_provider()
    if provider is not _provider:
        is_real = isinstance(provider, getattr(_modules["opentelemetry.sdk.metrics"], "MeterProvider", ()))
        _instruments = Instruments(provider.get_meter("agentguard")) if is_real else None
        _provider = provider
    return _instruments


def step_took(instruments: Instruments, name: str, seconds: float, outcome: str) -> None:
    instruments.duration.record(seconds, {**instruments.labels(name), names.OUTCOME: outcome})


def prediction_was_off(name: str, ratio: float) -> None:
    if instruments := measuring():
        instruments.prediction_error.record(ratio, instruments.labels(name))


def count(kind: str, path: str) -> None:
    if kind in _COUNTERS and (instruments := measuring()):
        instruments.counters[kind].add(1, instruments.labels(path.rpartition("/")[2]))


def pool_waited(name: str, seconds: float, *, granted: bool) -> None:
    if instruments := measuring():
        outcome = "ok" if granted else "cancelled"
        instruments.pool_wait.record(seconds, {**instruments.labels(name, names.POOL), names.OUTCOME: outcome})


def run_entered() -> None:
    if instruments := measuring():
        instruments.runs_active.add(1)


def run_left(seconds: float, state: str, *, resumed: bool) -> None:
    if instruments := measuring():
        instruments.runs_active.add(-1)
        instruments.run_duration.record(seconds, {names.RUN_STATE: state, names.RESUMED: resumed})


def store_took(url: str, operation: str, seconds: float, error: BaseException | None) -> None:
    if instruments := measuring():
        labels = {names.STORE: url.partition(":")[0], names.STORE_OPERATION: operation}
        instruments.store_duration.record(seconds, labels | ({names.ERROR_TYPE: type(error).__name__} if error else {}))


def spent(tokens: float, dollars: float, model: str) -> None:
    if instruments := measuring():
        labels = instruments.labels(model, names.MODEL) if model else {}
        instruments.tokens.add(tokens, labels)
        instruments.dollars.add(dollars, labels)
