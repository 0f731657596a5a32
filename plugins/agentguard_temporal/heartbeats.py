"""Tells Temporal that an activity's worker is alive, which is also how a cancellation reaches it."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from temporalio import activity
from temporalio.common import RawValue
from temporalio.worker import ActivityOutboundInterceptor

import agentguard as ag

SLOWEST = 1.0


class Heartbeats(ActivityOutboundInterceptor):
    """Each heartbeat replaces the details that a retry will get, so ours repeat the activity's latest."""

    def __init__(self, next: ActivityOutboundInterceptor) -> None:
        super().__init__(next)
        self._details: Sequence[Any] = next.info().heartbeat_details

    def heartbeat(self, *details: Any) -> None:
        ag.heartbeat()
        self._details = details
        # As they are now, since the activity may change them. Temporal itself reports those that it cannot convert.
        with suppress(Exception):
            self._details = [RawValue(each) for each in activity.payload_converter().to_payloads(details)]
        super().heartbeat(*self._details)

    async def keep_sending(self) -> None:
        """Temporal's SDK sends on only as many as the server needs."""
        timeout = self.info().heartbeat_timeout
        interval = min(SLOWEST, timeout.total_seconds() / 4) if timeout else SLOWEST
        while True:
            await asyncio.sleep(interval)
            super().heartbeat(*self._details)
