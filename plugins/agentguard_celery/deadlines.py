"""A deadline that survives a queue, and machines whose clocks disagree."""

import logging
import math
import time
from typing import Any

from agentguard_celery.messages import header

DEADLINE = "agentguard_deadline"
SECONDS = "agentguard_seconds"
MEASURE_EVERY = 300.0


class BrokerClock:
    """The broker's own time if it is Redis, so that no two machines need agree. Otherwise this machine's."""

    def __init__(self, app: Any) -> None:
        self._app = app
        self._offset = 0.0
        self._measured_at = -math.inf

    def now(self) -> float:
        if time.monotonic() - self._measured_at > MEASURE_EVERY:
            self._measured_at = time.monotonic()
            try:
                self._measure()
            except Exception as error:
                logging.getLogger("agentguard").warning("the broker's time is unknown: %s", type(error).__name__)
        return time.time() + self._offset

    def _measure(self) -> None:
        with self._app.connection_for_write() as connection:
            if connection.transport.driver_type == "redis":
                client = connection.ensure_connection(max_retries=0).default_channel.client
                before = time.time()
                seconds, microseconds = client.time()
                self._offset = seconds + microseconds / 1e6 - (before + time.time()) / 2


def stamp(seconds: float, clock: BrokerClock) -> dict[str, float]:
    return {} if seconds == math.inf else {DEADLINE: clock.now() + seconds, SECONDS: seconds}


def time_left(request: Any, clock: BrokerClock, skew: float) -> float | None:
    deadline, seconds = header(request, DEADLINE), header(request, SECONDS)
    if not (isinstance(deadline, int | float) and isinstance(seconds, int | float)):
        return None
    # Never more than the caller had, however far behind our clock is.
    return max(0.0, min(seconds, deadline + skew - clock.now()))


def ahead_of_time_limit(task: Any) -> float:
    """The seconds after which a task stops itself, so that it can clean up before ``time_limit`` kills it."""
    hard = task.request.time_limit or task.time_limit
    if not hard:
        return math.inf
    soft = task.request.soft_time_limit or task.soft_time_limit or 0
    return float(hard - min(1.0, hard / 10, max(0, hard - soft) / 2))
