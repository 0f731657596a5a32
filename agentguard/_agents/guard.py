"""``AgentGuard``: the two calls that an agent's loop is made of."""

import functools
from collections.abc import Awaitable, Callable, Mapping
from math import inf
from typing import Any, TypeVar, Unpack

from agentguard._agents.blocking import in_thread
from agentguard._agents.model_calls import ModelCall, ModelStep, identify
from agentguard._agents.options import GuardOptions, Policy
from agentguard._agents.saving import AS_IT_IS, Form, Keeper
from agentguard._agents.tool_calls import Kind, ToolCall, ToolSteps
from agentguard._agents.turns import Turn
from agentguard._base import checks
from agentguard._budgets.scope import current_scope
from agentguard._runs.run import in_run
from agentguard._steps.decorator import options_of
from agentguard._steps.options import is_async

Reply = TypeVar("Reply")


class AgentGuard:
    """Holds an agent's tool and model calls to the current budget, and journals them in the current run.

    ``reserve`` is the time kept for the final answer. A guard keeps nothing about a run, so runs may share one.
    """

    def __init__(self, **options: Unpack[GuardOptions]) -> None:
        self._policy = Policy(options)
        self._tools = ToolSteps(self._policy)
        self._model = ModelStep(self._policy)

    def turn(self) -> Turn:
        """What a request made now should say. ``call_model`` makes its own unless it is given one as ``first``."""
        budget = current_scope()
        return Turn(inf if budget is None else budget.remaining, self._policy.reserve_in(budget))

    async def call_model(
        self,
        ask: Callable[[Turn], Awaitable[Reply]],
        messages: Any,
        *,
        key: Callable[[], object] | None = None,
        setup: Callable[[], object] | None = None,
        form: Form = AS_IT_IS,
        as_reply: Callable[[Any], Reply] | None = None,
        wants_tools: Callable[[Reply], bool] | None = None,
        ask_again: bool = True,
        first: Turn | None = None,
    ) -> Reply:
        """Get the model's reply to ``messages`` from ``ask(turn)``, from the run's journal, or from ``on_late``.

        In a run the call is known by ``messages``, or by ``key()``, and by ``setup()``: instructions and tools,
        which may change between sessions. ``as_reply`` makes a reply of what ``on_late`` returns.

        If the model is still silent when the reserve begins, it is asked again for a final answer, unless
        ``ask_again`` is false. The earlier reply counts if it comes first and ``wants_tools(reply)`` is false.
        """
        checks.function("ask", ask)
        budget, saving = current_scope(), in_run()
        keeper = Keeper(form, ask, "the model's reply", saving)
        reserve = self._policy.reserve_in(budget)
        call = ModelCall(ask, messages, keeper, as_reply, wants_tools, ask_again, first, budget, reserve)
        if saving:
            call.identity = await identify(messages if key is None else key(), setup and setup())
        reply: Reply = await self._model.call(call)
        return reply

    async def call_tool(
        self,
        name: str,
        function: Callable[..., Any] | None,
        arguments: Mapping[str, Any],
        *,
        call_id: str | None = None,
        run: Callable[[], Awaitable[Any]] | None = None,
        key: Callable[[], object] | None = None,
        form: Form = AS_IT_IS,
        control_flow: tuple[type[BaseException], ...] = (),
        guarded_agent: bool = False,
        span: bool = True,
    ) -> Any:
        """Return ``function(**arguments)``, or a ``NoResult`` for the model if it timed out or its outcome is unknown.

        ``run`` is awaited instead where a framework makes the call. In a run the call is known by ``name``,
        ``call_id`` and ``arguments``, or ``key()`` in their place. ``control_flow`` lists the exceptions that pause
        a call and are not failures. ``guarded_agent`` says that the tool does nothing but run a guarded agent,
        so that a resumed run may go back into it. ``span`` is false where the framework makes the tool's span.
        """
        checks.text("name", name)
        if not isinstance(arguments, Mapping):
            raise TypeError(f"arguments must be a dict, not {type(arguments).__name__}")
        if run is None:
            checks.function("function", function)
            assert function is not None
            caller = function if is_async(function) else functools.partial(in_thread, function)
            run = functools.partial(caller, **arguments)
        own = options_of(function)
        kind: Kind = "step" if own is not None else "agent" if guarded_agent else "function"
        budget, saving = current_scope(), in_run()
        call = ToolCall(
            name,
            kind,
            arguments,
            run,
            call_id,
            key or functools.partial(dict, arguments),
            Keeper(form, function, f"the result of tool {name!r}", saving),
            control_flow,
            budget,
            self._policy.reserve_in(budget),
            harmless=bool(own and own.get("idempotent")),
        )
        return await self._tools.call(call, span)
