"""Ends a budget whose process tree shows no sign of work."""

import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from agentguard._base.logs import log_once
from agentguard._base.settings import settings
from agentguard._budgets.scope import Scope
from agentguard._isolation.process.tree import Tree
from agentguard._runtime.process import start_thread

IDLE_CPU = 0.005
"""The share of a core that timers and idle loops use, which is not work."""
IDLE_GPU = 0.01


@dataclass(slots=True)
class _Usage:
    cpu: float = 0.0
    io: dict[int, object] = field(default_factory=dict)
    wakeups: dict[int, object] = field(default_factory=dict)


def watch_for_stall(tree: Tree, scope: Scope, seconds: float) -> threading.Event:
    """Expire ``scope`` once ``tree`` has done nothing for ``seconds``. Set the event to stop watching."""
    stop = threading.Event()

    def watch() -> None:
        before, since = _measure(tree), time.monotonic()
        while not stop.wait(min(1.0, seconds / 5)):
            usage, now = _measure(tree), time.monotonic()
            if abs(usage.cpu - before.cpu) > IDLE_CPU * seconds or usage.io != before.io or _gpu_is_busy():
                before, since = usage, now
            elif now - since >= seconds:
                if not any(
                    count != before.wakeups.get(pid) and _is_online(pid) for pid, count in usage.wakeups.items()
                ):
                    if not stop.is_set():
                        scope.expire("stalled")
                    return
                before, since = usage, now

    start_thread("stall", watch)
    return stop


def _measure(tree: Tree) -> _Usage:
    usage = _Usage()
    for pid in tree.members():
        with suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            usage.cpu += sum(process.cpu_times()[:4])
            usage.wakeups[pid] = process.num_ctx_switches().voluntary
            usage.io[pid] = process.io_counters() if hasattr(process, "io_counters") else None
    return usage


def _is_online(pid: int) -> bool:
    """I/O counters leave out sockets, so a process that has a connection and keeps waking is taken to be using it."""
    with suppress(psutil.Error, OSError):
        return any(connection.raddr for connection in psutil.Process(pid).net_connections())
    return False


def _gpu_is_busy() -> bool:
    try:
        return settings.gpu_probe is not None and settings.gpu_probe() > IDLE_GPU
    except Exception as error:
        log_once("gpu_probe failed, so the work is taken to be alive", error)
        return True
