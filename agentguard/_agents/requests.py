"""One model's part in a model call: its request, the hold for that, and the retries made in its SDK's place."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import count
from math import inf
from typing import cast

from agentguard._agents import messages, sdk_retries
from agentguard._agents.accounts import Account, Funding, as_request
from agentguard._agents.conversations import Edits
from agentguard._agents.model_steps import ModelSteps
from agentguard._agents.new_results import AnyConversation, NewResults, call_ids
from agentguard._agents.sizes import Size
from agentguard._agents.turns import Turn, only_reserve_left
from agentguard._base.jitter import jitter
from agentguard._budgets.api import beat
from agentguard._budgets.context import NOTHING
from agentguard._budgets.scope import Scope, current_scope
from agentguard._isolation.tasks import run_in_task
from agentguard._runtime.loop import running_loop
from agentguard._spend import Usage, cost_nothing, hold_request, spend_left
from agentguard._steps.call import unjournaled
from agentguard._steps.errors import is_transient, retry_after

_FIRST_BACKOFF, _LONGEST_BACKOFF, _LONGEST_RETRY_AFTER = 0.5, 8.0, 60.0
"""As in OpenAI's and Anthropic's SDKs."""


@dataclass(slots=True)
class Situation:
    """What all the requests of one model call have in common."""

    conversation: AnyConversation
    new_results: NewResults
    outer: Scope | None
    reserve: float
    account: Account | None = None
    """None unless a cap applies."""
    instructions: object = None
    sent: list["Sent"] = field(default_factory=list)
    """The requests that have ended and may have been billed."""
    on_last_turn: Callable[[bool], object] = lambda is_spent: None
    """Told when a request draws on the money that was kept for the last turn, and if that money comes back."""

    @property
    def time_left(self) -> float:
        return inf if self.outer is None else self.outer.remaining


@dataclass(slots=True)
class Sent:
    """One request, and its reply if it got one."""

    turn: Turn
    funding: Funding
    edits: Edits
    reply: object = None
    uses_edits: bool = False
    """False if ``ask`` sent messages of its own."""

    @property
    def overran_hold(self) -> bool:
        usage, hold = self.turn.usage, self.funding.hold
        if usage is None or hold.max_output is None or hold.request.unbounded:
            return False
        return usage.input + usage.output > hold.request.input_tokens + hold.max_output

    @property
    def was_cut_by_cap(self) -> bool:
        usage, hold = self.turn.usage, self.funding.hold
        return hold.lowered and (self.turn.cut or (usage is not None and usage.output >= (hold.max_output or inf)))


class Contender:
    """Asks one model. ``choose`` says whether this one's reply is the one that counts, once it has shown something."""

    def __init__(self, situation: Situation, model: object, steps: ModelSteps, choose: Callable[["Contender"], bool]):
        self.model = model
        self.info = situation.conversation.describe(model)
        self.health, self._step = steps.of(self.info)
        self.final = False
        self.rival: Contender | None = None
        """The open request that this one races. It has the money that is kept for the last turn."""
        self.has_backup = False
        self.open: Sent | None = None
        self.sent_at: float | None = None
        self.on_sent: Callable[[], object] = lambda: None
        self._situation = situation
        self._choose = choose
        self._loop = running_loop()
        self._shown_at: float | None = None
        self._scope: Scope | None = None
        self._prepared: Sent | None = None
        self._cut_edits: Edits | None = None

    async def run(self) -> Sent:
        # Ahead of the step, as a wait for others' holds is no slowness of the model's.
        self._prepared = await self._prepare()
        try:
            if self._step is None:
                return await self.attempt()
            with unjournaled():
                return cast(Sent, await self._step(self.attempt))
        finally:
            if self._prepared is not None:
                self._prepared.funding.hold.release()

    async def attempt(self) -> Sent:
        self._scope = scope = current_scope()
        if self.has_backup and scope is not None and scope.call is not None:
            scope.call.forbid_retry()  # Attempts are for the last model, and must not delay the next.
        sdk = sdk_retries.TakenOver() if self.has_backup or self._situation.account else None
        for failures in count():
            sent, self._prepared = self._prepared or await self._prepare(), None
            try:
                with sdk or nullcontext():
                    await self._send(sent)
            except Exception as error:
                if not sent.was_cut_by_cap:
                    await self._wait_to_retry(error, sent, failures, sdk)
                    continue
            else:
                if not sent.was_cut_by_cap or self._is_an_answer(sent.reply):
                    return sent
            # No tool runs on arguments that may be incomplete. The request was answered, so its wording stays.
            self.final, self._cut_edits = True, sent.edits
        raise AssertionError

    def _is_an_answer(self, reply: object) -> bool:
        conversation = self._situation.conversation
        wants_tools, parts = conversation.wants_tools(reply), conversation.as_messages(reply)
        if wants_tools is None:
            return True
        has_text = any(conversation.view(part).text for part in parts)
        return has_text and not wants_tools and not call_ids(conversation, parts)

    async def _wait_to_retry(
        self, error: Exception, sent: Sent, failures: int, sdk: sdk_retries.TakenOver | None
    ) -> None:
        """Raises ``error`` if the SDK would not have retried, or if a backup can be asked instead."""
        if sdk is None or self.has_backup or self._shown_at is not None or not is_transient(error):
            raise error
        # One more try at a lost last turn either answers or says that the money has run out.
        lost_last_turn = self._situation.account and sent.funding.hold.final and not cost_nothing(error)
        backoff = min(_LONGEST_BACKOFF, _FIRST_BACKOFF * 2 ** min(failures, 8)) * jitter.uniform(0.75, 1)
        wait = retry_after(error) or backoff
        left = inf if self._scope is None else self._scope.remaining
        if failures >= max(sdk.retries, bool(lost_last_turn)) or wait >= min(left, _LONGEST_RETRY_AFTER):
            raise error
        await self._loop.sleep(wait)

    async def _hold(self, final: bool) -> Funding:
        situation = self._situation
        account, conversation = situation.account, situation.conversation
        if account is None:
            return Funding(await hold_request(as_request(self.info, Size(0, False), conversation)))
        request = account.request_for(conversation, situation.instructions, self.info)
        final = final or not conversation.may_call_tools
        rival = None if self.rival is None else self.rival.open
        if rival is None:
            left = situation.time_left
            return await account.hold(
                request, situation.new_results, final, left / 2 if final else left - situation.reserve
            )
        if final and not rival.funding.hold.final:
            return await account.hold(request, situation.new_results, True, 0)
        # The rival keeps the last turn, so this request may hold no more than that allows for, out of what is free.
        theirs = rival.funding.hold
        tokens = request.input_tokens if rival.funding.most_bytes is None else theirs.request.input_tokens
        limit = min(theirs.max_output or inf, request.max_output or inf)
        hold = await hold_request(
            account.padded(replace(request, input_tokens=tokens, max_output=int(limit))), None, theirs.final, 0
        )
        hold.request = replace(hold.request, max_output=request.max_output)
        return Funding(hold, rival.funding.most_bytes)

    async def _prepare(self) -> Sent:
        situation = self._situation
        conversation, reserve = situation.conversation, situation.reserve
        turn, conversation.first = conversation.first, None
        final = self.final or (only_reserve_left(situation.time_left, reserve) if turn is None else turn.final)
        funding = await self._hold(final)
        left = situation.time_left
        if turn is None:
            is_last = funding.hold.final and conversation.may_call_tools
            final = final or is_last or only_reserve_left(left, reserve)
            turn = Turn(final, messages.note(left, reserve, spend_left() if situation.account else None, final))
        self.final = turn.final
        turn.model, turn.instructions = self.model, situation.instructions
        turn.capped = situation.account is not None
        turn.max_output = funding.hold.max_output or self.info.max_output
        sent = Sent(turn, funding, self._cut_edits or situation.new_results.edits(turn.note, funding.most_bytes))

        def edited() -> list[object]:
            sent.uses_edits = True
            return conversation.edited(conversation.messages, sent.edits)

        turn.bind(edited, lambda text: self.open is sent and self._progress(text))
        return sent

    async def _send(self, sent: Sent) -> None:
        situation, conversation, hold = self._situation, self._situation.conversation, sent.funding.hold
        self.open, self.sent_at = sent, self._loop.now()
        self.on_sent()
        if last_turn := hold.final and hold.last_turn:
            situation.on_last_turn(True)
        is_billed = True
        try:
            with hold:
                try:
                    sent.reply = await run_in_task(conversation.ask, (sent.turn,), {})
                    if situation.account is not None:
                        situation.account.expect(len(call_ids(conversation, conversation.as_messages(sent.reply))))
                finally:
                    if sent.turn.usage is not None:
                        hold.settle(sent.turn.usage)
            self.health.answered(max(0.0, (self._shown_at or self._loop.now()) - self.sent_at))
        except Exception as error:
            is_billed = sent.turn.usage is not None or not cost_nothing(error)
            raise
        finally:
            self.open = None
            if is_billed:
                situation.sent.append(sent)
            elif last_turn and last_turn.amount:
                situation.on_last_turn(False)

    def _progress(self, text: str) -> bool:
        scope, conversation = self._scope, self._situation.conversation
        assert scope is not None and scope.call is not None
        if not self._choose(self) or scope.ended is not None:
            return False
        if self._shown_at is None:
            self._shown_at = self._loop.now()
            scope.call.forbid_retry()  # A retry would show the same pieces again.
        conversation.shown += text
        beat(scope, partial=conversation.shown or NOTHING)
        return True


def usages_beside(situation: Situation, winner: Sent | None) -> list[Usage | None]:
    return [sent.turn.usage for sent in situation.sent if sent is not winner]
