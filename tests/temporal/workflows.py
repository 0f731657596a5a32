from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy


@workflow.defn
class Call:
    """Runs one activity, ``times`` times. Options that are numbers are seconds."""

    @workflow.run
    async def run(self, name: str, args: list, options: dict) -> object:
        execute = workflow.execute_local_activity if options.pop("local", False) else workflow.execute_activity
        if options.pop("wait_for_cancellation", False):
            options["cancellation_type"] = workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED
        times = options.pop("times", 1)
        options = {"start_to_close_timeout": 60, **options}
        options = {key: timedelta(seconds=v) if type(v) in (int, float) else v for key, v in options.items()}
        policy = RetryPolicy(initial_interval=timedelta(seconds=0.1), maximum_interval=timedelta(seconds=0.2))
        return [await execute(name, args=args, retry_policy=policy, **options) for _ in range(times)][-1]
