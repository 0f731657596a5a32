"""What running work calls. All of it is safe from any thread and across ``fork``, never raises, and never waits long.

Importing it loads neither the predictor, numpy nor psutil.
"""

from typing import TYPE_CHECKING

from agentguard._budgets.protocols import AttemptLimit, Ending, Work
from agentguard._history.pools import WatchedPool
from agentguard._learning.attempt_limit import LearnedAttemptLimit
from agentguard._learning.hedge_timing import HedgeTiming
from agentguard._learning.load import process_load
from agentguard._learning.service import service_for, virtual_loop
from agentguard._predictor.limits import LimitOptions

if TYPE_CHECKING:
    from agentguard._predictor.estimate import Estimate

set_queue_depth = process_load.set_queue_depth


async def prepare(work: Work) -> None:
    """Wait, without blocking the loop, for the first reading of the store's history and model."""
    shared = service_for(work, virtual_loop()).serving()
    if not shared.ready:
        await shared.await_ready()


def allow(work: Work, options: LimitOptions) -> AttemptLimit:
    """Decide the limit of one attempt."""
    loop = virtual_loop()
    service = service_for(work, loop)
    return LearnedAttemptLimit(service, work, options, service.now(loop), service.load.current(loop is not None))


def record(work: Work, ending: Ending) -> None:
    """Write the history of an attempt that has just ended, and had no learned limit."""
    loop = virtual_loop()
    service = service_for(work, loop)
    service.record(work, ending, service.now(loop) - ending.seconds, service.load.latest(loop is not None))


def forecast(work: Work) -> "Estimate | None":
    """Predict the duration of any task that has history. ``None`` if no run of it has finished."""
    loop = virtual_loop()
    service = service_for(work, loop)
    return service.serving().forecast(work, service.now(loop), service.load.latest(loop is not None))


def hedge_timing(work: Work) -> HedgeTiming:
    return service_for(work, virtual_loop()).hedge_timing


def watch_pool(work: Work, pool: WatchedPool) -> None:
    """Keep the store that has the work's history told how full the pool is."""
    service_for(work, virtual_loop()).history.watch_pool(pool)


def load() -> float:
    """How busy this process's machine and pools are, from 0 to 1. Under the virtual clock, only the pools count."""
    return process_load.current(virtual_loop() is not None) or 0.0
