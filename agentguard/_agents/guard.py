"""``AgentGuard``: the two calls that an agent's loop is made of."""

import functools
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import replace
from math import inf
from typing import Any, TypeVar, Unpack, cast

from agentguard._agents import messages as wording
from agentguard._agents.accounts import one_agent, parked
from agentguard._agents.blocking import in_thread
from agentguard._agents.conversations import Conversation
from agentguard._agents.model_calls import ModelCalls
from agentguard._agents.options import GuardOptions, Policy
from agentguard._agents.own_loop import OwnLoop, mentions
from agentguard._agents.saving import AS_IT_IS, Form, SavedValue, run_of
from agentguard._agents.tool_calls import Kind, ToolCall, ToolCalls
from agentguard._agents.turns import Turn, only_reserve_left
from agentguard._base import checks
from agentguard._budgets.scope import current_scope
from agentguard._isolation.threads import is_async
from agentguard._steps.decorator import options_of

Reply = TypeVar("Reply")

_own_messages: ContextVar[object] = ContextVar("agentguard.messages", default=())
"""Those of the caller's latest ``call_model`` in a run."""


class AgentGuard:
    """Holds an agent's tool and model calls to the current budget and its caps, and saves them in the current run.

    Concurrent agents and runs may share one guard.

    Args:
        **options: See ``GuardOptions``.
    """

    def __init__(self, **options: Unpack[GuardOptions]) -> None:
        self._policy = Policy(options)
        self._tools = ToolCalls(self._policy)
        self._models = ModelCalls(self._policy)

    def turn(self) -> Turn:
        """Return the ``note`` and ``final`` of a request made now, by the time alone. ``call_model`` makes its own."""
        scope = current_scope()
        left, reserve = inf if scope is None else scope.remaining, self._policy.reserve_in(scope)
        final = only_reserve_left(left, reserve)
        return Turn(final, wording.note(left, reserve, None, final))

    async def call_model(
        self,
        ask: Callable[[Turn], Awaitable[Reply]],
        messages: Any,
        *,
        model: object = None,
        instructions: object = None,
        tools: Sequence[object] | None = None,
        max_output: int | None = None,
        key: Callable[[], object] | None = None,
        setup: Callable[[], object] | None = None,
        form: Form = AS_IT_IS,
        as_reply: Callable[[Any], Reply] | None = None,
        wants_tools: Callable[[Reply], bool] | None = None,
        ask_again: bool = True,
        first: Turn | None = None,
    ) -> Reply:
        """Get the model's reply from ``ask``, from the run's journal, or from ``on_late``.

        Args:
            ask: Sends one request as its ``Turn`` says, and returns the reply. It may be called more than once.
            messages: The conversation, in the form of OpenAI's, Anthropic's or Bedrock's API. If ``ask`` sends
                ``turn.messages``, the note is added to the newest tool result here too, so that it stays.
            model: The first model's name, or a ``ModelInfo``. It comes back as ``turn.model``. A dollar cap needs it.
            instructions: The system prompt. It comes back as ``turn.instructions``.
            tools: The tool definitions that ``ask`` sends, so that a cap can allow for them.
            max_output: Your own output limit. ``turn.max_output`` is never above it.
            key: Returns what identifies the call in a run, in place of ``messages``.
            setup: Returns what tells apart agents that are given the same messages, in place of ``instructions``
                and ``tools``. It may change between entries of a run.
            form: Converts the reply for the journal.
            as_reply: Makes a reply of what ``on_late`` returns.
            wants_tools: Says whether a reply calls tools, for replies that are not in one of the forms above.
            ask_again: If false, no second request is sent while one is open.
            first: The ``turn()`` that the first request has been built for already.

        Raises:
            BudgetExceeded: The model was late, and ``on_late`` gave no answer.
            SpendExceeded: The caps have no room for the request, and ``on_late`` gave no answer.
        """
        checks.function("ask", ask)
        if max_output is not None:
            checks.count("max_output", max_output)
        form = form if form.types else replace(form, types=ask)
        conversation = OwnLoop(ask, messages, key, setup, as_reply, wants_tools, max_output, form)
        conversation.model, conversation.instructions, conversation.tools = model, instructions, tools or ()
        conversation.may_call_tools = tools is None or bool(tools)
        conversation.may_race, conversation.first = ask_again, first
        scope = current_scope()
        if run_of(scope) is not None:
            _own_messages.set(messages)
        return cast(Reply, await self._models.call(conversation, scope))

    async def reply_to(self, conversation: Conversation[Any, Reply]) -> Reply:
        """Do the work of ``call_model`` for a plugin.

        Args:
            conversation: The model call, in the framework's own terms.
        """
        return cast(Reply, await self._models.call(conversation, current_scope()))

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
        seen: Callable[[str], bool] | None = None,
        guarded_agent: bool = False,
        span: bool = True,
    ) -> Any:
        """Call a tool as a step that ends before the reserve.

        Args:
            name: The tool's name, as in the guard's ``tools`` option.
            function: The tool, plain or async.
            arguments: Its keyword arguments.
            call_id: The id that the model gave the call. In a run, the call is known by this, ``name`` and
                ``arguments``.
            run: Awaited in place of ``function(**arguments)``, where a framework makes the call.
            key: Returns what identifies the call, in place of ``arguments``.
            form: Converts the result for the journal.
            control_flow: The exceptions that pause a call and are not failures. The run is then ``waiting``.
            seen: Says whether the call with an id is in the conversation that the model sees. By default the
                messages of the caller's latest ``call_model`` are searched.
            guarded_agent: Whether the tool only runs a guarded agent, so that a resumed run may go back into it.
            span: False where the framework makes the tool's span.

        Returns:
            The tool's result, or a ``NoResult`` to give to the model.
        """
        checks.text("name", name)
        if not isinstance(arguments, Mapping):
            raise TypeError(f"arguments must be a dict, not {type(arguments).__name__}")
        if run is None:
            checks.function("function", function)
            assert function is not None
            caller = function if is_async(function) else functools.partial(in_thread, function)
            run = functools.partial(caller, **arguments)
        own, scope = options_of(function), current_scope()
        saving = run_of(scope) is not None
        if saving and function is not None and not form.types:
            form = replace(form, types=function)
        call = ToolCall(
            name,
            _kind(own is not None, guarded_agent),
            arguments,
            run,
            call_id,
            key or functools.partial(dict, arguments),
            SavedValue(form, f"the result of tool {name!r}", saving=saving),
            control_flow,
            seen or functools.partial(mentions, _own_messages.get()),
            scope,
            self._policy.reserve_in(scope),
            harmless=bool(own and own.get("idempotent")),
        )
        return await self._tools.call(call, span)

    def convert_backups(self, convert: Callable[[object], object]) -> None:
        """Put the backups into a framework's own form.

        Args:
            convert: Gives the model for each backup, or raises ``TypeError``.
        """
        self._policy.backups[:] = map(convert, self._policy.backups)

    def handles(self, name: str, function: Callable[..., Any] | None, error: Exception) -> bool:
        """Say whether a tool's error has to reach the guard, in a framework that would turn it into a message first.

        Args:
            name: The tool's name.
            function: The tool.
            error: What the tool raised.
        """
        return self._tools.handles(name, _kind(options_of(function) is not None, False), error)

    def one_agent(self) -> AbstractContextManager[None]:
        """Return a ``with`` block for one agent's loop. What a cap keeps for its last turn is freed at the block's end.

        Without it, an agent that stops with tool calls open keeps that money until the cap's own block ends.
        """
        return one_agent()

    def stopped_at(self, call_id: str) -> None:
        """Free what a cap keeps for an agent's last turn, where ``one_agent`` cannot be put around the agent.

        Args:
            call_id: The tool call with which the agent ends.
        """
        if (account := parked.waiting_for(call_id)) is not None:
            account.release()


def _kind(is_step: bool, is_agent: bool) -> Kind:
    return "step" if is_step else "agent" if is_agent else "function"
