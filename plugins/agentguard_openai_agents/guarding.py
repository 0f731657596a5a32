"""``guard()``: a guarded copy of an agent, and of each agent that it can reach."""

import copy
import functools
import weakref
from typing import Any, TypeVar, Unpack

from agents import Agent, Handoff, Model, RunContextWrapper, Tool

from agentguard.agents import AgentGuard, GuardOptions
from agentguard_openai_agents import runner
from agentguard_openai_agents.models import GuardedModel
from agentguard_openai_agents.tools import guard_tool, unguarded

Context = TypeVar("Context")
Link = TypeVar("Link")


def guard(agent: Agent[Context], **options: Unpack[GuardOptions]) -> Agent[Context]:
    """Hold an agent to the current budget and its caps, and save its calls in the current run.

    Args:
        agent: The agent that starts the run. Those that it hands off to or uses as tools are guarded in the same way,
            unless they have a guard of their own.
        **options: See ``agentguard.agents.GuardOptions``. A ``backup`` is a ``Model``, or a name for the run's
            model provider.

    Returns:
        A guarded copy. ``agent`` is left as it was.
    """
    if not isinstance(agent, Agent):
        raise TypeError(f"guard() takes an Agent, not {type(agent).__name__}")
    runner.install()
    agent_guard = AgentGuard(**options)
    agent_guard.convert_backups(_as_model)
    return _GuardedCopies(agent_guard).copy_of(agent)


def _as_model(backup: object) -> Model | str:
    if not isinstance(backup, Model | str):
        raise TypeError(f"backup must be a Model or a model's name, not {type(backup).__name__}")
    return backup.wrapped if isinstance(backup, GuardedModel) else backup


class _GuardedCopies:
    """The agents guarded by one call of ``guard()``."""

    def __init__(self, guard: AgentGuard) -> None:
        self.guard = guard
        self._copies: dict[int, tuple[Agent[Any], Agent[Any]]] = {}
        self._classes: dict[type, type] = {}

    def adopt(self, agent: Agent[Any], *, lasting: bool = True) -> Agent[Any]:
        if isinstance(agent, runner.Guarded):
            return agent
        if known := self._copies.get(id(agent)):
            return known[1]
        if lasting:
            return self.copy_of(agent)
        # Met only at run time, and perhaps made anew for each run: remembering it would leak.
        passing = copy.copy(self)
        passing._copies = dict(self._copies)  # noqa: SLF001
        return passing.copy_of(agent)

    def copy_of(self, agent: Agent[Any]) -> Agent[Any]:
        twin = agent.clone(tools=[], handoffs=[])
        self._copies[id(agent)] = agent, twin
        twin.__class__ = self._class_for(type(agent))
        if isinstance(agent.model, Model):
            twin.model = GuardedModel(agent.model, self.guard, agent.name)
        twin.tools = [self._redirect(self._guard_tool(unguarded(tool))) for tool in agent.tools]
        twin.handoffs = [self._guard_handoff(each) for each in agent.handoffs]
        return twin

    def _guard_tool(self, tool: Tool) -> Tool:
        return guard_tool(self.guard, tool, functools.partial(self.adopt, lasting=False))

    def _guard_handoff(self, handoff: Agent[Any] | Handoff[Any, Any]) -> Agent[Any] | Handoff[Any, Any]:
        if isinstance(handoff, Agent):
            return self.adopt(handoff)

        async def hand_off(context: RunContextWrapper[Any], arguments: str) -> Agent[Any]:
            return self.adopt(await handoff.on_invoke_handoff(context, arguments), lasting=False)

        guarded = copy.copy(handoff)
        guarded.on_invoke_handoff = hand_off
        return self._redirect(guarded)

    def _redirect(self, link: Link) -> Link:
        """Point our copy of a hand-off or agent tool at the guarded agent, which a stored RunState is restored to."""
        for name, value in vars(link).items():
            if isinstance(value, Agent):
                vars(link)[name] = self.adopt(value)
            elif isinstance(value, weakref.ref) and isinstance(target := value(), Agent):
                vars(link)[name] = weakref.ref(self.adopt(target))
        return link

    def _class_for(self, base: type) -> type:
        """A subclass, so that clones stay guarded, and so are the tools that MCP servers list in each turn."""
        if issubclass(base, runner.Guarded):
            base = base.__bases__[0]
        if base not in self._classes:

            async def get_all_tools(agent: Any, run_context: RunContextWrapper[Any]) -> list[Tool]:
                runner.takes_turn(agent, run_context)
                return list(map(self._guard_tool, await base.get_all_tools(agent, run_context)))  # type: ignore[attr-defined]

            members = {"get_all_tools": get_all_tools, "agentguard": self.guard, "__module__": base.__module__}
            self._classes[base] = type(base.__name__, (base, runner.Guarded), members)
        return self._classes[base]
