"""One request and its response under a budget: all that the sync and async clients have in common."""

from math import inf
from typing import Any

from agentguard._base.errors import BudgetExceeded
from agentguard._budgets.api import beat
from agentguard._budgets.blocking import expired_scope
from agentguard._budgets.scope import Scope, current_scope
from agentguard._http import headers, llm_sdks
from agentguard._http.httpcore_patches import Pool
from agentguard._telemetry.spans import trace_headers

_STAMPED = "agentguard.headers"
"""The extension that lists the headers we added, which a redirect or a second send must not carry over."""


class Exchange:
    __slots__ = ("budget", "extensions", "library", "pools", "request")

    def __init__(self, request: Any, library: Any, pools: list[Pool]) -> None:
        self.request, self.library, self.pools = request, library, pools
        self.budget = budget = current_scope()
        # A copy of its own, by which a pool also knows this request.
        self.extensions = request.extensions = dict(request.extensions)
        for name in self.extensions.pop(_STAMPED, ()):
            request.headers.pop(name, None)
        if budget is not None:
            self.check(budget)
            added = trace_headers()
            if added and "traceparent" in request.headers:
                added = {}
            if (seconds := budget.remaining) != inf:
                added[headers.TIMEOUT] = str(headers.milliseconds(min(seconds, 1e11)))
            for name, value in added.items():
                request.headers[name] = value
            self.extensions[_STAMPED] = tuple(added)

    def check(self, budget: Scope) -> None:
        if (blamed := expired_scope(budget)) is not None:
            raise llm_sdks.final_expiry(self.request, blamed.error())

    def answered(self, response: Any) -> None:
        if self.budget is not None:
            beat(self.budget)
            if response.status_code >= 400:
                llm_sdks.forbid_late_retry(self.request, response, self.budget)

    def opener(self) -> Scope | None:
        """The budget of a reader that has none: the one that the request was sent in, while that is open."""
        return self.budget if self.budget is not None and self.budget.ended is None else None

    def recover(self) -> None:
        for pool in self.pools:
            pool.recover(self.extensions)

    def fail(self, error: BaseException, budget: Scope | None) -> None:
        """Tidy up after ``error``, and raise in its place if the budget has something to say about it."""
        self.recover()
        if budget is None or not isinstance(error, self.library.TransportError | BudgetExceeded):
            return
        if (blamed := expired_scope(budget)) is not None:
            raise llm_sdks.final_expiry(self.request, blamed.error()) from error
        if isinstance(error, BudgetExceeded):
            final: Exception | None = llm_sdks.final_expiry(self.request, error)
        else:
            final = llm_sdks.final_failure(self.request, error, budget, self.library)
        if final is not None and final is not error:
            raise final from error
