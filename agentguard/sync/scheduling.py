"""Pools, plans and promises for blocking code."""

from collections.abc import Callable, Iterable
from typing import Any

from agentguard import scheduling
from agentguard._base.checks import Seconds
from agentguard._blocking.functions import driven
from agentguard._blocking.portal import on_loop
from agentguard._blocking.steps import as_async
from agentguard._scheduling.plan import DEFAULT_SLOTS
from agentguard.scheduling import PlanResult, Pool, Promise, current_promise

__all__ = ["Plan", "PlanResult", "Pool", "Promise", "current_promise", "promise", "promise_scan"]

promise = driven(scheduling.promise)
promise_scan = driven(scheduling.promise_scan)


class Plan:
    """``agentguard.scheduling.Plan`` with plain functions for nodes, which run in threads.

    Args:
        name: Plans of one name share what is learned about their nodes.
        key: A plain value that tells apart like plans in one run.
    """

    def __init__(self, name: str | None = None, *, key: object = None) -> None:
        self._plan = scheduling.Plan(name, key=key)

    @property
    def results(self) -> dict[str, Any]:
        """The results of the nodes that have finished, by name."""
        return self._plan.results

    def add(self, name: str, fn: Callable[..., object], *, after: str | Iterable[str] = (), **options: Any) -> None:
        """Add a node.

        Args:
            name: The node's name.
            fn: A blocking step, or any plain function.
            after: The nodes that must finish first.
            **options: The rest of ``agentguard.scheduling.Plan.add``'s, such as ``args`` and ``expected``.
        """
        self._plan.add(name, as_async(fn) if callable(fn) else fn, after=after, **options)

    def promise(self, *, slots: int = DEFAULT_SLOTS, reserve: Seconds | None = None) -> Promise | None:
        """Say when the plan would end. None if a node has neither a history nor an ``expected`` time.

        Args:
            slots: How many nodes run at once.
            reserve: How long before the deadline it would stop.
        """
        return on_loop(self._plan.promise, slots=slots, reserve=reserve)

    def run(
        self, *, slots: int = DEFAULT_SLOTS, reserve: Seconds | None = None, refuse_hopeless: bool = False
    ) -> PlanResult:
        """Run the nodes, and stop ahead of the deadline. A node's error is in the result, not raised.

        Args:
            slots: How many nodes run at once.
            reserve: How long before the deadline to stop.
            refuse_hopeless: Start nothing if the required nodes have under a 5% chance of finishing in time.
        """
        return on_loop(self._plan.run, slots=slots, reserve=reserve, refuse_hopeless=refuse_hopeless)
