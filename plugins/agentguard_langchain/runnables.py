"""A guarded call of a chat model that may be bound to tools, parsed, prompted or given fallbacks."""

from collections.abc import Mapping, Sequence
from typing import Any

from langchain.agents.middleware import ModelRequest, ModelResponse
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, HumanMessage, convert_to_messages
from langchain_core.prompt_values import PromptValue
from langchain_core.runnables import (
    Runnable,
    RunnableBinding,
    RunnableLambda,
    RunnableParallel,
    RunnableSequence,
    RunnableWithFallbacks,
)
from langchain_core.utils.function_calling import convert_to_openai_tool
from pydantic_core import to_jsonable_python

from agentguard.agents import AgentGuard
from agentguard_langchain.conversation import LangChainConversation

AnyRunnable = Runnable[Any, Any]


async def invoke(guard: AgentGuard, runnable: AnyRunnable, given: object, tools: Sequence[Any]) -> Any:
    if isinstance(runnable, BaseChatModel):
        return await _call(guard, runnable, {}, given, tools, None)
    if not isinstance(runnable, Runnable) or _first_model(runnable) is None:
        raise TypeError(f"model must be a chat model, or a runnable made of one, not {type(runnable).__name__}")
    return await _guarded(guard, runnable, tools, None).ainvoke(given)


def _parts(runnable: AnyRunnable) -> Sequence[AnyRunnable]:
    if isinstance(runnable, RunnableSequence):
        return runnable.steps
    if isinstance(runnable, RunnableParallel):
        return list(runnable.steps__.values())
    if isinstance(runnable, RunnableWithFallbacks):
        return list(runnable.runnables)
    return [runnable.bound] if isinstance(runnable, RunnableBinding) else ()


def _first_model(runnable: AnyRunnable) -> BaseChatModel | None:
    if isinstance(runnable, BaseChatModel):
        return runnable
    return next(filter(None, map(_first_model, _parts(runnable))), None)


def _guarded(
    guard: AgentGuard, runnable: AnyRunnable, tools: Sequence[Any], after: BaseChatModel | None
) -> AnyRunnable:
    """Only the model is replaced. Prompts and parsers run as they would, on a replay too."""
    is_binding = isinstance(runnable, RunnableBinding)
    model = runnable.bound if isinstance(runnable, RunnableBinding) else runnable
    if isinstance(model, BaseChatModel):
        bound = runnable.kwargs if isinstance(runnable, RunnableBinding) else {}

        async def call(given: object) -> AIMessage:
            return await _call(guard, model, bound, given, tools, after)

        guarded = RunnableLambda(call, name="Guard")
        return guarded.with_config(runnable.config) if isinstance(runnable, RunnableBinding) else guarded
    parts = _parts(runnable)
    if isinstance(runnable, RunnableWithFallbacks):
        following = [*map(_first_model, parts[1:]), after]
        first, *others = (_guarded(guard, part, tools, each) for part, each in zip(parts, following, strict=True))
        return runnable.model_copy(update={"runnable": first, "fallbacks": others})
    changed = [_guarded(guard, part, tools, after) for part in parts]
    if isinstance(runnable, RunnableSequence):
        return RunnableSequence(*changed, name=runnable.name)
    if isinstance(runnable, RunnableParallel):
        return RunnableParallel(dict(zip(runnable.steps__, changed, strict=True)))
    return runnable.model_copy(update={"bound": changed[0]}) if is_binding else runnable  # type: ignore[attr-defined]


async def _call(
    guard: AgentGuard,
    model: BaseChatModel,
    bound: Mapping[str, Any],
    given: Any,
    tools: Sequence[Any],
    next_model: BaseChatModel | None,
) -> AIMessage:
    settings = dict(bound)
    # with_structured_output binds its schema as a tool, which stays callable in the last turn.
    is_structured = "ls_structured_output_format" in settings
    tools = [*tools, *settings.pop("tools", ())]
    choice = settings.pop("tool_choice", None)

    async def handler(request: ModelRequest[Any]) -> ModelResponse[Any]:
        options = dict(request.model_settings)
        if tools:
            is_same_kind = isinstance(request.model, type(model))
            wanted = choice if is_same_kind else "any" if is_structured else None
            if is_structured or request.tool_choice is not None:
                options["tool_choice"] = wanted
            asked = request.model.bind_tools(tools, **options)
        else:
            asked = request.model.bind(**options) if options else request.model
        return ModelResponse([await asked.ainvoke(request.messages)])

    if isinstance(given, PromptValue):
        given = given.to_messages()
    messages: Any = [HumanMessage(given)] if isinstance(given, str) else convert_to_messages(given)
    offered = [] if is_structured else tools
    call = LangChainConversation(
        ModelRequest(model=model, messages=messages, tools=offered, tool_choice=choice, model_settings=settings),
        handler,
    )
    call.next_model, call.tools = next_model, [*call.tools, *tools[len(offered) :]]
    call.spans_budgets = True  # A node may have a budget of its own.
    response = await guard.reply_to(call)
    reply = response.result[0]
    assert isinstance(reply, AIMessage)
    if response.structured_response is not None:  # From on_late, and put where the parsers look.
        reply.additional_kwargs["parsed"] = response.structured_response
        if is_structured and tools:
            name = convert_to_openai_tool(tools[0])["function"]["name"]
            reply.tool_calls = [{"id": "late", "name": name, "args": to_jsonable_python(response.structured_response)}]
    return reply
