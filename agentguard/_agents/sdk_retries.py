"""Switches off the retries of OpenAI's and Anthropic's SDKs for one request, so that the guard can make them.

Each retry has to be held against the caps, and must not delay a backup. Frameworks keep their clients to themselves,
and both SDKs ask one method how often to retry a request. That method is wrapped when first needed.
"""

import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Self

_MODULES = ("openai._models", "anthropic._models")
_wrapped: set[str] = set()
_current: ContextVar["TakenOver | None"] = ContextVar("agentguard.sdk_retries", default=None)


class TakenOver:
    """A block in which the SDKs make one attempt. Afterwards, ``retries`` is how many more they would have made."""

    retries = 0

    def __enter__(self) -> Self:
        for name in _MODULES:
            if name not in _wrapped and (options := getattr(sys.modules.get(name), "FinalRequestOptions", None)):
                _wrapped.add(name)
                options.get_max_retries = _wrap(options.get_max_retries)
        self._token = _current.set(self)
        return self

    def __exit__(self, *exc_info: object) -> None:
        _current.reset(self._token)


def _wrap(original: Callable[[object, int], int]) -> Callable[[object, int], int]:
    @functools.wraps(original)
    def get_max_retries(options: object, max_retries: int) -> int:
        retries = original(options, max_retries)
        if (block := _current.get()) is None:
            return retries
        block.retries = max(block.retries, retries)
        return 0

    return get_max_retries
