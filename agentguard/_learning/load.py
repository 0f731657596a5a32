"""The load signal: how busy the machine and the pools are, from 0 to 1."""

import time
from collections.abc import Callable, Hashable

from agentguard._base.logs import log_once
from agentguard._base.settings import settings
from agentguard._runtime.background import Background
from agentguard._runtime.process import critical_section, on_fork

WEIGHTS = {"cpu": 0.4, "memory": 0.3, "gpu": 0.2, "queue": 0.1}
_IDLE_SAMPLES = 120
_STALE_SECONDS = 30.0
_SMOOTHING = 0.4

Reader = Callable[[], dict[str, float]]


class _Sampler:
    """Reads some signals in a thread of its own, for as long as anyone asks about load."""

    def __init__(self, name: str, open_reader: Callable[[], Reader], interval: float) -> None:
        self._open_reader, self._interval = open_reader, interval
        self.thread = Background(name, self._run)
        self._idle_samples = 0
        self.total = self.weight = self.fresh_until = 0.0

    def use(self) -> None:
        self._idle_samples = 0
        if not self.thread.running:
            self.thread.start()

    def _run(self) -> None:
        levels: dict[str, float] = {}
        read: Reader | None = None
        while self._idle_samples < _IDLE_SAMPLES:
            self._idle_samples += 1
            try:
                read = read or self._open_reader()
                now = {name: min(max(value, 0.0), 1.0) for name, value in read().items() if value == value}
            except Exception as error:
                log_once("a load signal cannot be read, and is left out", error)
                now = {}
            levels = {name: new + (1 - _SMOOTHING) * (levels.get(name, new) - new) for name, new in now.items()}
            self.total, self.weight = sum(WEIGHTS[n] * levels[n] for n in levels), sum(WEIGHTS[n] for n in levels)
            self.fresh_until = time.monotonic() + _STALE_SECONDS
            time.sleep(self._interval)


def _open_machine() -> Reader:
    with critical_section(by_exit=False):
        from agentguard._learning.cgroups import Machine

    machine = Machine()
    time.sleep(0.2)  # CPU use is measured between two readings.
    return machine.read


def _read_gpu() -> dict[str, float]:
    probe = settings.gpu_probe
    return {} if probe is None else {"gpu": float(probe())}


class LoadSignal:
    def __init__(self, open_machine: Callable[[], Reader] = _open_machine, interval: float = 1.0) -> None:
        self._machine = _Sampler("load", open_machine, interval)
        # The probe is the user's and may hang, so it has its own thread.
        self._gpu = _Sampler("gpu", lambda: _read_gpu, interval)
        self._queues: dict[Hashable, float] = {}
        self._queue: float | None = None

    def set_queue_depth(self, source: Hashable, fraction: float | None) -> None:
        """Say how full a queue is. The fullest queue counts towards the load.

        Args:
            source: Any key that tells this queue from the others.
            fraction: From 0 to 1. ``None`` withdraws the queue.
        """
        if fraction is not None and fraction > 0:
            self._queues[source] = min(fraction, 1.0)
        else:
            self._queues.pop(source, None)
        # An empty queue is still a signal: were it left out, the first waiter would lower the load.
        self._queue = max(self._queues.copy().values(), default=None if fraction is None else 0.0)

    def current(self, virtual: bool) -> float | None:
        """The load, which from now on is sampled. ``None`` until there is a reading."""
        if not virtual:
            self._machine.use()
            if settings.gpu_probe is not None:
                self._gpu.use()
        return self.latest(virtual)

    def latest(self, virtual: bool) -> float | None:
        """The load, if it is being sampled anyway. Under a virtual clock, only the queues count."""
        machine, gpu, queue = self._machine, self._gpu, self._queue
        if virtual:
            return queue
        total, weight = machine.total, machine.weight
        if not weight or (now := time.monotonic()) > machine.fresh_until:
            return None
        if now <= gpu.fresh_until and settings.gpu_probe is not None:
            total, weight = total + gpu.total, weight + gpu.weight
        if queue is not None:
            total, weight = total + WEIGHTS["queue"] * queue, weight + WEIGHTS["queue"]
        return total / weight

    def after_fork(self) -> None:
        self._machine.thread.forget()
        self._gpu.thread.forget()
        self._queues, self._queue = {}, None


process_load = LoadSignal()
on_fork(in_child=process_load.after_fork)
