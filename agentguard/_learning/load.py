"""Load: how busy the machine and the pools are, and how much more time that earns a learned limit."""

import time
from collections.abc import Callable, Hashable

from agentguard._base.logs import log_once
from agentguard._base.settings import settings
from agentguard._runtime.background import Background
from agentguard._runtime.process import critical_section, on_fork

WEIGHTS = {"cpu": 0.4, "memory": 0.3, "gpu": 0.2, "queue": 0.1}
CALM = 0.5
FULL = 0.95
MOST_WIDENING = 0.5
MOST_PRIORITY_MARGIN = 0.5
INTERVAL = 1.0
IDLE_SAMPLES = 120
_STALE_SECONDS = 30.0
_SMOOTHING = 0.4

Reader = Callable[[], dict[str, float]]


def margin(load: float | None, priority: int) -> float:
    """What a learned limit is multiplied by."""
    factor = 1.0
    if load is not None and load > CALM:
        widening = MOST_WIDENING * min(1.0, (load - CALM) / (FULL - CALM))
        if priority < 0:
            # It is the first to be starved, so its slowness says least about its health. Up to twice the widening.
            widening *= 1 + priority / (priority - 1)
        factor += widening
    if priority > 0:
        factor *= 1 + MOST_PRIORITY_MARGIN * priority / (priority + 2)
    return factor


class _Sampler:
    """Reads some signals in a thread of its own, for as long as anyone asks about load."""

    def __init__(self, name: str, open_reader: Callable[[], Reader]) -> None:
        self._open_reader = open_reader
        self.chore = Background(name, self._run)
        self.idle_samples = 0
        self.total = self.weight = self.fresh_until = 0.0

    def _run(self) -> None:
        levels: dict[str, float] = {}
        read: Reader | None = None
        while self.idle_samples < IDLE_SAMPLES:
            self.idle_samples += 1
            try:
                read = read or self._open_reader()
                now = {name: min(max(value, 0.0), 1.0) for name, value in read().items() if value == value}
            except Exception as error:
                log_once("a load signal cannot be read, and is left out", error)
                now = {}
            levels = {name: new + (1 - _SMOOTHING) * (levels.get(name, new) - new) for name, new in now.items()}
            self.total, self.weight = sum(WEIGHTS[n] * levels[n] for n in levels), sum(WEIGHTS[n] for n in levels)
            self.fresh_until = time.monotonic() + _STALE_SECONDS
            time.sleep(INTERVAL)


def _open_machine() -> Reader:
    with critical_section(by_exit=False):
        from agentguard._learning.cgroups import Machine

    machine = Machine()
    time.sleep(0.2)  # CPU use is measured between two readings.
    return machine.read


def _read_gpu() -> dict[str, float]:
    probe = settings.gpu_probe
    return {} if probe is None else {"gpu": float(probe())}


# The probe is the user's and may hang, so it has its own thread.
_machine, _gpu = _Sampler("load", _open_machine), _Sampler("gpu", lambda: _read_gpu)
_queues: dict[Hashable, float] = {}
_queue: float | None = None


def set_queue_depth(source: Hashable, fraction: float | None) -> None:
    """Say how full a queue is, from 0 to 1. The fullest counts. ``None`` withdraws the source."""
    global _queue
    if fraction is not None and fraction > 0:
        _queues[source] = min(fraction, 1.0)
    else:
        _queues.pop(source, None)
    # An empty queue is still a signal: were it left out, the first waiter would lower the load.
    _queue = max(_queues.copy().values(), default=None if fraction is None else 0.0)


def current_load(virtual: bool) -> float | None:
    """The load, which from now on is sampled. ``None`` until there is a reading."""
    if not virtual:
        _machine.idle_samples = 0
        if not _machine.chore.running:
            _machine.chore.start()
        if settings.gpu_probe is not None:
            _gpu.idle_samples = 0
            if not _gpu.chore.running:
                _gpu.chore.start()
    return last_load(virtual)


def last_load(virtual: bool) -> float | None:
    """The load, if it is being sampled anyway."""
    if virtual:
        return _queue
    if not _machine.weight or (now := time.monotonic()) > _machine.fresh_until:
        return None
    total, weight = _machine.total, _machine.weight
    if now <= _gpu.fresh_until and settings.gpu_probe is not None:
        total, weight = total + _gpu.total, weight + _gpu.weight
    if (queue := _queue) is not None:
        total, weight = total + WEIGHTS["queue"] * queue, weight + WEIGHTS["queue"]
    return total / weight if weight else None


def _after_fork() -> None:
    global _queue
    _machine.chore.forget()
    _gpu.chore.forget()
    _queues.clear()
    _queue = None


on_fork(in_child=_after_fork)
