"""The worker interceptor."""

import asyncio
import functools
import logging
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError, CancelledError
from temporalio.worker import (
    ActivityInboundInterceptor,
    ActivityOutboundInterceptor,
    ExecuteActivityInput,
    Interceptor,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
)

import agentguard as ag
from agentguard.stores import Store, open_store
from agentguard_temporal.attempts import NumberLocalActivities, run_id_of, seconds_for
from agentguard_temporal.heartbeats import Heartbeats

_FINAL = (ag.OutcomeUnknown, ag.SpendExceeded, ag.RunCancelled)
_MOST_CAUSES = 8

_run_id: ContextVar[str] = ContextVar("agentguard.temporal_run")


def current_run_id() -> str:
    """The id of this activity's run, for ``agentguard runs`` and ``agentguard.runs``.

    Raises:
        RuntimeError: Outside an activity of a guarded worker.
    """
    if (run_id := _run_id.get(None)) is None:
        raise RuntimeError("current_run_id() must be called in an activity of a worker that has a Guard")
    return run_id


class Guard(Interceptor):
    """Runs each activity of a worker in a budget and a resumable run: ``Worker(..., interceptors=[Guard(...)])``.

    Args:
        store: A store that all workers share, or its URL. ``None`` means the default store.
        lease: The seconds for which the run of a dead worker's activity stays locked.
    """

    def __init__(self, *, store: str | Store | None = None, lease: float | timedelta = 15) -> None:
        ag.resumable("check", store=store, lease=lease)  # Refuses bad options now, not in an activity.
        self._store, self._lease = open_store(store), lease

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        """Temporal calls this for each attempt of an activity.

        Args:
            next: The rest of the worker's interceptors.
        """
        return _GuardedActivity(next, self._store, self._lease)

    def workflow_interceptor_class(self, input: WorkflowInterceptorClassInput) -> type[WorkflowInboundInterceptor]:
        """Temporal calls this when the worker starts.

        Args:
            input: Not used.
        """
        return NumberLocalActivities


class _GuardedActivity(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, store: Store, lease: float | timedelta) -> None:
        super().__init__(next)
        self._store, self._lease = store, lease

    def init(self, outbound: ActivityOutboundInterceptor) -> None:
        self._heartbeats = Heartbeats(outbound)
        super().init(self._heartbeats)

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        info = activity.info()
        _run_id.set(run_id_of(info, input.headers))
        if input.executor is not None and not isinstance(input.executor, ThreadPoolExecutor):
            _warn_of_process_pool(info.activity_type)
        beating = asyncio.create_task(self._heartbeats.keep_sending())
        try:
            return await self._attempt(info, input)
        except (asyncio.CancelledError, CancelledError):
            # A timeout, a pause, a reset and a worker's shutdown arrive the same way, and a retry follows those.
            if (why := activity.cancellation_details()) and why.cancel_requested:
                await self._cancel_run(current_run_id())
            raise
        except Exception as error:
            if (final := _final_error(error)) is not None:
                raise ApplicationError(str(final), type=type(final).__name__, non_retryable=True) from error
            raise
        finally:
            beating.cancel()

    async def _attempt(self, info: activity.Info, input: ExecuteActivityInput) -> Any:
        with ag.budget(seconds_for(info), name=info.activity_type) as budget:
            run = ag.resumable(
                current_run_id(),
                store=self._store,
                lease=self._lease,
                wait=budget.remaining + 1,
                retry=ag.runs.EngineRetry(attempt=info.attempt - 1),
            )
            async with run:
                return await super().execute_activity(input)
        raise ApplicationError(f"run {run.id!r} is parked, and a retry will look at it again", type="RunParked")

    async def _cancel_run(self, run_id: str) -> None:
        try:
            await asyncio.to_thread(ag.runs.cancel, run_id, reason="its activity was cancelled", store=self._store)
        except ag.CheckpointError as error:
            logging.getLogger("agentguard").warning("run %r could not be marked as cancelled: %s", run_id, error)


def _final_error(error: BaseException | None, depth: int = 0) -> BaseException | None:
    """An error that no retry can mend, also in a task group or behind a framework's own."""
    if error is None or isinstance(error, _FINAL):
        return error
    if isinstance(error, ApplicationError) or depth > _MOST_CAUSES:  # The activity has said itself what it wants.
        return None
    inner = error.exceptions if isinstance(error, BaseExceptionGroup) else [error.__cause__]
    return next(filter(None, (_final_error(each, depth + 1) for each in inner)), None)


@functools.lru_cache(1000)
def _warn_of_process_pool(name: str) -> None:
    logging.getLogger("agentguard").warning(
        "activity %r runs in a process pool, which its budget and its run cannot reach, so a retry repeats its steps. "
        'Use a ThreadPoolExecutor, and isolate="process" on the steps that need it',
        name,
    )
