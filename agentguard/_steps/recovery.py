"""What happens once a first attempt has failed: retries, then the breaker's count, then the fallback."""

from collections.abc import Awaitable, Callable
from typing import Any

from agentguard._runtime.loop import running_loop
from agentguard._steps.attempt import Attempt
from agentguard._steps.fallback import fall_back, gave_no_answer


class Recovery:
    def __init__(self, attempt: Attempt, run: Callable[[Attempt], Awaitable[Any]]) -> None:
        self.attempt = attempt
        """The latest one."""
        self._run = run

    async def after(self, error: Exception) -> tuple[Any, bool]:
        """Return the result, and whether it is a fallback's."""
        spec = self.attempt.spec
        if spec.attempts > 1:
            from agentguard._steps.retry import Retries

            retries = Retries(self.attempt, self._run)
            try:
                return await retries.after(error), False
            except Exception as last:
                error = last
            finally:
                self.attempt = retries.attempt
        attempt = self.attempt
        if attempt.outer is not None and attempt.outer.expired_scope() is not None:
            raise error
        no_answer = gave_no_answer(attempt, error)
        was_called = attempt.scope is not None and attempt.scope.started is not None and not attempt.scope.refused
        if spec.breaker is not None and was_called:
            if no_answer:
                spec.breaker.failed(attempt.path, running_loop().now)
            else:
                spec.breaker.answered(attempt.path)
        if not (no_answer and spec.fallbacks):
            raise error
        return await fall_back(attempt, error), True
