"""What Temporal's facts about an attempt mean for its budget and its run."""

import hashlib
import math
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

from temporalio import activity, workflow
from temporalio.api.common.v1 import Payload
from temporalio.worker import StartLocalActivityInput, WorkflowInboundInterceptor, WorkflowOutboundInterceptor

MARGIN_SHARE, LONGEST_MARGIN = 0.1, 2.0
"""The part of its time that an attempt leaves for cleaning up and reporting, and the most seconds."""
_LONGEST_PART = 150
_LOCAL_NUMBER = "agentguard-local-activity"


class NumberLocalActivities(WorkflowInboundInterceptor):
    """A local activity gets a new id after a long wait between attempts, so a header numbers it instead."""

    def init(self, outbound: WorkflowOutboundInterceptor) -> None:
        super().init(_Numbering(outbound))


class _Numbering(WorkflowOutboundInterceptor):
    _count = 0

    def start_local_activity(self, input: StartLocalActivityInput) -> workflow.ActivityHandle[Any]:
        self._count += 1
        input.headers = {**input.headers, _LOCAL_NUMBER: Payload(data=str(self._count).encode())}
        return super().start_local_activity(input)


def run_id_of(info: activity.Info, headers: Mapping[str, Payload]) -> str:
    """The id of the run that all attempts of an activity share."""
    if info.is_local:
        which = "local", headers[_LOCAL_NUMBER].data.decode()
    else:  # A workflow may use an activity id again once that activity has ended. The time tells the two apart.
        which = info.scheduled_time.strftime("%Y%m%dT%H%M%S.%f"), info.activity_id
    parts = info.namespace, info.workflow_run_id or info.activity_run_id or "", *which
    return "/".join(["temporal", *map(_as_part, parts)])


def _as_part(text: str) -> str:
    quoted = quote(text, safe="")
    return quoted if len(quoted) <= _LONGEST_PART else hashlib.sha256(text.encode()).hexdigest()


def seconds_for(info: activity.Info) -> float:
    """The attempt's budget. Both times are the server's, so the worker's own clock plays no part."""
    seconds = info.start_to_close_timeout.total_seconds() if info.start_to_close_timeout else math.inf
    if info.schedule_to_close_timeout:
        gone = max(0.0, (info.started_time - info.scheduled_time).total_seconds())
        seconds = min(seconds, max(0.0, info.schedule_to_close_timeout.total_seconds() - gone))
    return seconds - min(LONGEST_MARGIN, MARGIN_SHARE * seconds)
