"""Keeps what the guard added to tool results in everything that the next turn of a chat may be built from."""

import asyncio
import inspect
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any

from agents import ModelProvider, RunContextWrapper, Session, Usage

from agentguard_openai_agents.results import text_in


def _key(item: Any) -> tuple[str, str] | None:
    return None if (text := text_in(item)) is None else (item.get("call_id"), text)


class RunHistory:
    """What the guard knows of one call of ``Runner.run``. The SDK builds each request anew from its own items."""

    def __init__(self, provider: ModelProvider, session: Session | None, tallies: list[Usage]) -> None:
        self.provider = provider
        self.context: RunContextWrapper[Any] | None = None
        self.tallies = tallies
        """The usage of each agent tool that this run is inside."""
        self.result: Any = None
        self.seen: list[Any] | None = None
        """The latest request's items. None if there has been none, or if the server holds the rest."""
        self.computer_call: str | None = None
        self._session = session
        self._outputs: dict[tuple[str, str] | None, object] = {}

    def as_sent(self, items: Iterable[Any]) -> list[Any]:
        outputs = self._outputs
        return [
            item | {"output": outputs[key]} if outputs and (key := _key(item)) in outputs else item for item in items
        ]

    def can_see(self, call_id: str) -> bool:
        return self.seen is None or any(isinstance(item, dict) and item.get("call_id") == call_id for item in self.seen)

    async def keep(self, changes: Iterable[tuple[Any, Any]], newest: int) -> None:
        """``changes`` are items before and after, all among the ``newest`` few of the conversation."""
        self._outputs.update((_key(before), after["output"]) for before, after in changes)
        self.write_into(self.result)
        if self._session is not None:
            await asyncio.shield(self._write_into_session(self._session, newest))

    def write_into(self, result: Any) -> None:
        """``result`` is a run's result, or the ``run_data`` of its error. An item's ``output`` stays the tool's own."""
        if result is None or not self._outputs:
            return
        for item in result.new_items:
            if (key := _key(item.raw_item)) in self._outputs:
                item.raw_item["output"] = self._outputs[key]
        if isinstance(result.input, list):
            result.input = self.as_sent(result.input)

    async def _write_into_session(self, session: Session, newest: int) -> None:
        """The SDK stored the results before the request was made, and a session can be changed only at its end."""
        takes_context = "wrapper" in inspect.signature(session.add_items).parameters
        options: Any = {"wrapper": self.context} if takes_context else {}
        stored = await session.get_items(limit=newest, **options)
        first = next((n for n, item in enumerate(stored) if _key(item) in self._outputs), len(stored))
        for _ in stored[first:]:
            await session.pop_item(**options)
        if stored[first:]:
            await session.add_items(self.as_sent(stored[first:]), **options)


current: ContextVar[RunHistory | None] = ContextVar("agentguard.history", default=None)
