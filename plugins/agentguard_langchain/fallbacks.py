"""Tells the guard which model ``ModelFallbackMiddleware`` would try next.

LangChain shows a middleware nothing of the others, and ``on_late`` must not answer while a fallback is still to come.
So the fallback middleware's two hooks are wrapped, to note that a call is inside them and nothing else.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from langchain.agents.middleware import ModelFallbackMiddleware
from langchain_core.language_models import BaseChatModel

_models: ContextVar[list[BaseChatModel] | None] = ContextVar("agentguard_langchain.fallbacks", default=None)


def next_after(model: BaseChatModel) -> BaseChatModel | None:
    models = _models.get() or []
    tried = max((position for position, each in enumerate(models, 1) if each is model), default=0)
    return next(iter(models[tried:]), None)


@contextmanager
def _inside(middleware: ModelFallbackMiddleware[Any, Any]) -> Iterator[None]:
    token = _models.set(middleware.models)
    try:
        yield
    finally:
        _models.reset(token)


@functools.cache
def install() -> None:
    plain, awaited = ModelFallbackMiddleware.wrap_model_call, ModelFallbackMiddleware.awrap_model_call

    @functools.wraps(plain)
    def wrap_model_call(self: Any, request: Any, handler: Any) -> Any:
        with _inside(self):
            return plain(self, request, handler)

    @functools.wraps(awaited)
    async def awrap_model_call(self: Any, request: Any, handler: Any) -> Any:
        with _inside(self):
            return await awaited(self, request, handler)

    ModelFallbackMiddleware.wrap_model_call = wrap_model_call  # type: ignore[method-assign]
    ModelFallbackMiddleware.awrap_model_call = awrap_model_call  # type: ignore[method-assign]
