"""A model call as a step."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from agentguard._agents.options import Policy
from agentguard._agents.saving import Keeper
from agentguard._agents.turns import Requests, Turn
from agentguard._base.errors import BudgetExceeded, CheckpointError
from agentguard._budgets.scope import Scope
from agentguard._codec.fingerprints import fingerprint
from agentguard._runs.run import acted_on
from agentguard._steps.decorator import step
from agentguard._steps.plain import call_hook


@dataclass(slots=True)
class ModelCall:
    ask: Callable[[Turn], Awaitable[Any]]
    messages: Any
    keeper: Keeper
    as_reply: Callable[[Any], Any] | None
    wants_tools: Callable[[Any], bool] | None
    ask_again: bool
    first: Turn | None
    outer: Scope | None
    reserve: float
    identity: object = None


async def _ask_model(call: ModelCall) -> object:
    first, call.first = call.first, None
    reply = await Requests(call.ask, call.outer, call.reserve).reply(first, call.ask_again, call.wants_tools)
    return call.keeper.pack(reply)


# Instructions often hold today's date. Were they part of a call's identity, a resumed run would start a new
# conversation and repeat its effects; were they not, two agents given one prompt could get each other's replies.
# So instructions that the run has seen stand for themselves, and new ones for those that were in their place.


@step(name="model (first setup)", idempotent=True, span=False, key=lambda conversation, setup: conversation)
async def _first_setup(conversation: bytes, setup: bytes) -> bytes:
    return setup


@step(name="model (setup)", idempotent=True, span=False, key=lambda conversation, setup, first: (conversation, setup))
async def _setup_identity(conversation: bytes, setup: bytes, first: bytes) -> bytes:
    return first


async def identify(conversation: object, setup: object) -> object:
    try:
        place = fingerprint(conversation)
        now = None if setup is None else fingerprint(setup)
    except CheckpointError as error:
        raise CheckpointError(f"a model call cannot be identified: {error}. Give call_model a key=") from error
    return place, now and await _setup_identity(place, now, await _first_setup(place, now))


class ModelStep:
    def __init__(self, policy: Policy) -> None:
        self._on_late = policy.on_late
        options: Any = policy.model | {"name": "model", "span": False, "key": lambda call: call.identity}
        self._step = step(_ask_model, **options, fallback=self._degrade if self._on_late else None)

    async def _degrade(self, error: Exception, call: ModelCall) -> object:
        if not isinstance(error, BudgetExceeded):
            raise error
        assert self._on_late is not None
        answer = await call_hook(self._on_late, error, call.messages)
        if answer is None:
            raise error
        return call.keeper.pack(answer if call.as_reply is None else call.as_reply(answer))

    async def call(self, call: ModelCall) -> Any:
        acted_on()  # The model is about to see the timeouts and fallbacks so far, so they must replay as they were.
        return call.keeper.unpack(await self._step(call))[0]
