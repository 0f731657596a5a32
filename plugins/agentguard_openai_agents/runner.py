"""Sees each run start.

Only there can be found the run's model provider, a model that overrides the agent's, and the agent behind an agent
tool. Runs of agents that are not guarded pass through unchanged.
"""

import asyncio
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, replace
from typing import Any

from agents import Agent, Model, ModelProvider, RunConfig, RunContextWrapper, RunResult, RunResultStreaming, Usage
from agents.run import AgentRunner, get_default_agent_runner, set_default_agent_runner

from agentguard.agents import AgentGuard
from agentguard.runs import mark_waiting
from agentguard_openai_agents import history
from agentguard_openai_agents.models import GuardedModel


class Guarded:
    """A base of each guarded agent's class."""

    agentguard: AgentGuard
    name: str


@dataclass(slots=True)
class Delegation:
    """One call of an agent tool."""

    adopt: Callable[[Agent[Any]], Agent[Any]]
    tallies: list[Usage]
    """Its own usage, and that of the agent tools around it."""
    result: RunResult | RunResultStreaming | None = None


class _Models(ModelProvider):
    """The run's models, each under the guard of the agent whose turn it is."""

    def __init__(self, config: RunConfig, agent: Guarded) -> None:
        source = config.model_provider
        self.source: ModelProvider = source.source if isinstance(source, _Models) else source
        self.agent = agent

    def get_model(self, model_name: str | None) -> Model:
        return GuardedModel(self.source.get_model(model_name), self.agent.agentguard, self.agent.name)

    async def aclose(self) -> None:
        await self.source.aclose()


delegation: ContextVar[Delegation | None] = ContextVar("agentguard.delegation", default=None)
_models: ContextVar[_Models | None] = ContextVar("agentguard.models", default=None)
_closing: set[asyncio.Task[None]] = set()


def takes_turn(agent: Guarded, context: RunContextWrapper[Any]) -> None:
    if (known := history.current.get()) is not None:
        known.context = context
    if (models := _models.get()) is not None:
        models.agent = agent


class _Start:
    def __init__(self, agent: Agent[Any], options: dict[str, Any]) -> None:
        self.delegation = delegation.get()
        self.agent = agent if self.delegation is None else self.delegation.adopt(agent)
        self.options = options
        self.models: _Models | None = None
        self.history: history.RunHistory | None = None
        self.owns_provider = False
        if isinstance(self.agent, Guarded):
            given = options.get("run_config") or {}
            self.owns_provider = isinstance(given, dict) and "model_provider" not in given
            config = RunConfig(**given) if isinstance(given, dict) else given
            self.models = _Models(config, self.agent)
            tallies = [] if self.delegation is None else self.delegation.tallies
            self.history = history.RunHistory(self.models.source, options.get("session"), tallies)
            model = config.model
            if isinstance(model, Model):
                model = GuardedModel(model, self.agent.agentguard, self.agent.name)
            self.options = options | {"run_config": replace(config, model=model, model_provider=self.models)}

    def enter(self) -> Callable[[], None]:
        outer_delegation, outer_models = delegation.set(None), _models.set(self.models)
        outer_history = history.current.set(self.history)

        def leave() -> None:
            delegation.reset(outer_delegation)
            _models.reset(outer_models)
            history.current.reset(outer_history)

        return leave

    def note(self, result: Any) -> None:
        if self.delegation is not None:
            self.delegation.result = result
        if self.history is not None:
            self.history.result = result

    def one_agent(self) -> AbstractContextManager[None]:
        return self.agent.agentguard.one_agent() if isinstance(self.agent, Guarded) else nullcontext()

    def ended(self, result: Any) -> None:
        """``result`` may also be the ``run_data`` of an error, or None."""
        if self.history is not None:
            self.history.write_into(result)
            for item in getattr(result, "interruptions", ()):
                mark_waiting(item.call_id or "approval", f"waiting for approval of tool {item.name!r}")

    def close_provider(self, *_: object) -> None:
        """The SDK closes a provider that it made itself, and this one was made in its place."""
        if self.owns_provider and self.models is not None:
            task = asyncio.create_task(self.models.aclose())
            _closing.add(task)
            task.add_done_callback(_closing.discard)


class _Runner(AgentRunner):
    """``run_sync`` is inherited, and comes to ``run``."""

    def __init__(self, inner: AgentRunner) -> None:
        self._inner = inner

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        start = _Start(starting_agent, options)
        leave = start.enter()
        try:
            with start.one_agent():
                result = await self._inner.run(start.agent, input, **start.options)
        except Exception as error:
            start.ended(getattr(error, "run_data", None))
            raise
        finally:
            leave()
            if start.owns_provider and start.models is not None:
                await start.models.aclose()
        start.note(result)
        start.ended(result)
        return result

    def run_streamed(self, starting_agent: Agent[Any], input: Any, **options: Any) -> RunResultStreaming:
        start = _Start(starting_agent, options)
        leave = start.enter()
        # The run goes on in a task of its own, which inherits this context.
        context, block = copy_context(), start.one_agent()
        leave()
        context.run(block.__enter__)
        result = context.run(lambda: self._inner.run_streamed(start.agent, input, **start.options))
        if result.run_loop_task is not None:
            result.run_loop_task.add_done_callback(lambda task: block.__exit__(None, None, None), context=context)
            result.run_loop_task.add_done_callback(lambda task: start.ended(result))
            result.run_loop_task.add_done_callback(start.close_provider)
        start.note(result)
        return result


def install() -> None:
    if not isinstance(current := get_default_agent_runner(), _Runner):
        set_default_agent_runner(_Runner(current))
