"""A model call as a step: its identity in a run, ``on_late``, and what it leaves for the conversation's next call."""

from dataclasses import dataclass
from typing import Any

from agentguard._agents import resumed_spend
from agentguard._agents.accounts import parked
from agentguard._agents.failover import Race
from agentguard._agents.instructions import Instructions
from agentguard._agents.model_steps import ModelSteps
from agentguard._agents.new_results import AnyConversation, NewResults, call_ids, link_of
from agentguard._agents.options import Policy
from agentguard._agents.requests import Situation, usages_beside
from agentguard._agents.saving import SavedValue, run_of
from agentguard._agents.sizes import Exchange
from agentguard._base.errors import BreakerOpen, BudgetExceeded, CheckpointError, SpendExceeded
from agentguard._base.logs import log_once
from agentguard._budgets.context import RunContext
from agentguard._budgets.scope import Scope
from agentguard._codec.fingerprints import fingerprint
from agentguard._isolation.threads import call_hook
from agentguard._runs.waits import clear_waiting
from agentguard._runtime.loop import running_loop
from agentguard._spend import is_capped
from agentguard._steps.decorator import as_bookkeeping, step


@dataclass(slots=True)
class ModelCall:
    situation: Situation
    saved: SavedValue
    steps: ModelSteps
    backups: list[object]
    run: RunContext | None
    identity: object = None
    instructions: Instructions | None = None
    is_live: bool = False


def _link(conversation: AnyConversation, reply: object) -> str | None:
    return link_of([view for view in map(conversation.view, conversation.as_messages(reply)) if view.from_model])


async def _ask_model(call: ModelCall) -> object:
    situation, conversation = call.situation, call.situation.conversation
    call.is_live = True
    if call.run is not None and situation.account is not None:
        await resumed_spend.before_request(call.run, situation.account, situation)
    sent = await Race(situation, call.steps, call.backups).run()
    reply, usage = sent.reply, sent.turn.usage
    if sent.overran_hold:
        log_once(
            "a model request used more tokens than were held for it, so a cap may be passed. In your own loop, send "
            "turn.messages and turn.max_output, and give call_model the instructions and tools"
        )
    if others := usages_beside(situation, sent):
        reply = conversation.with_usage(reply, others)
    # What a replay needs in order to leave the conversation as this call did.
    request: dict[str, object] = {
        "edits": {call_id: list(edit) for call_id, edit in sent.edits.items()} if sent.uses_edits else {},
        "tokens": None if usage is None else usage.input + usage.output,
        "model": sent.funding.hold.request.model,
        "was_last": sent.funding.hold.final,
    }
    if call.instructions is not None:
        call.instructions.save(_link(conversation, reply))
        request["instructions"] = call.instructions.digest
    return call.saved.pack(reply, request=request)


# Instructions often hold today's date. Were they part of a call's identity, a resumed run would start a new
# conversation and repeat its effects; were they not, two agents given one prompt could get each other's replies.
# So instructions that the run has seen stand for themselves, and new ones for those that were in their place.


@as_bookkeeping
@step(name="model (first setup)", idempotent=True, span=False, key=lambda conversation, setup: conversation)
async def _first_setup(conversation: bytes, setup: bytes) -> bytes:
    return setup


@as_bookkeeping
@step(name="model (setup)", idempotent=True, span=False, key=lambda conversation, setup, first: (conversation, setup))
async def _setup_identity(conversation: bytes, setup: bytes, first: bytes) -> bytes:
    return first


async def _identify(call: ModelCall, run: RunContext) -> None:
    conversation, new_results = call.situation.conversation, call.situation.new_results
    key, setup = conversation.key(new_results.without_note()), conversation.setup()
    try:
        place = fingerprint(key)
        now = None if setup is None else fingerprint(setup)
        if conversation.instructions:
            call.instructions = Instructions(run, conversation, new_results.link)
            call.situation.instructions = call.instructions.to_send()
    except CheckpointError as error:
        raise CheckpointError(f"a model call cannot be identified: {error}. Give call_model a key=") from error
    call.identity = place, now and await _setup_identity(place, now, await _first_setup(place, now))


class ModelCalls:
    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._steps = ModelSteps(policy)
        self._step = step(_ask_model, name="model", idempotent=True, attempts=1, span=False, key=_identity)
        self._with_on_late = self._step.with_options(fallback=self._answer_late) if policy.on_late else self._step

    async def _answer_late(self, error: Exception, call: ModelCall) -> object:
        if not isinstance(error, BudgetExceeded | BreakerOpen | SpendExceeded):
            raise error
        assert self._policy.on_late is not None
        conversation = call.situation.conversation
        vars(error)["partial"] = conversation.shown or vars(error).get("partial")
        answer = await call_hook(self._policy.on_late, error, conversation.history())
        if answer is None:
            raise error
        reply = conversation.late_reply(answer)
        if others := usages_beside(call.situation, None):
            reply = conversation.with_usage(reply, others)
        return call.saved.pack(reply)

    async def call(self, conversation: AnyConversation, scope: Scope | None) -> object:
        run = run_of(scope)
        new_results = NewResults(conversation)
        situation = Situation(
            conversation, new_results, scope, self._policy.reserve_in(scope), None, conversation.instructions
        )
        saved = SavedValue(conversation.form, "the model's reply", saving=run is not None)
        call = ModelCall(
            situation, saved, self._steps, self._policy.backups if conversation.next_model is None else [], run
        )
        if run is not None:
            await _identify(call, run)
            for call_id in filter(None, new_results.answered):
                clear_waiting(call_id)
            await running_loop().stop_if_cancelled()
            run.acted_on()  # The model is about to see the timeouts, errors and fallbacks so far, so they must replay.
        if scope is not None and is_capped():
            situation.account = parked.take(conversation, new_results, scope)
        try:
            packed = await (self._with_on_late if conversation.next_model is None else self._step)(call)
            reply, request = saved.unpack(packed), saved.request_in(packed)
            await self._carry_over(call, reply, request)
        except BaseException:
            if (account := situation.account) is not None:
                account.release()
                if account.exchange is not None:  # The framework may try again, or try another model.
                    parked.park(account)
            raise
        return reply

    async def _carry_over(self, call: ModelCall, reply: object, request: dict[str, Any]) -> None:
        situation, conversation = call.situation, call.situation.conversation
        if call.instructions is not None:
            call.instructions.follow(_link(conversation, reply), request.get("instructions"))
            conversation.instructions = situation.instructions = call.instructions.to_send()
        edits = request.get("edits", {})
        await conversation.keep(reply, edits)
        if (account := situation.account) is None:
            return
        if call.run is not None and not call.is_live:
            resumed_spend.note_replay(call.run)
        if not conversation.wants_tools(reply):
            account.release()
            return
        account.link, account.calls = (
            _link(conversation, reply),
            call_ids(conversation, conversation.as_messages(reply)),
        )
        account.refuses_calls = bool(request.get("was_last"))
        tokens, account.counted_by = request.get("tokens") or 0, request.get("model", "")
        sent = conversation.edited(conversation.messages, edits)
        account.exchange = Exchange(conversation, sent, situation.instructions, tokens)
        if call.run is not None and not call.is_live:
            await resumed_spend.after_replay(call.run, account, situation)
        parked.park(account)


def _identity(call: ModelCall) -> object:
    return call.identity
