"""What one agent keeps of the caps for its last turn, from one model call to the next."""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from math import inf
from typing import NamedTuple

from agentguard._agents import messages
from agentguard._agents.models import ModelInfo
from agentguard._agents.new_results import AnyConversation, NewResults
from agentguard._agents.sizes import Exchange, Size, size_of_first
from agentguard._base.errors import SpendExceeded
from agentguard._budgets.scope import Scope
from agentguard._runtime.loop import find_loop
from agentguard._runtime.process import on_fork
from agentguard._spend import Hold, LastTurn, ModelRequest, hold_request, output_floor, spend_left

NOTE_BYTES = 240
MARGIN = 900
"""Input tokens kept for a note and for a tool result or two at their shortest."""
_PER_RESULT = 410
"""The same for each result, with the call that it answers, once the number of calls is known."""
_MARKER_BYTES = len(messages.shortened(10**9))
_WORTH_GOING_ON = 2000
"""The least of its tool results, in bytes, that an agent gets to see if they are cut so that it can go on."""
_INTERRUPTION_TAKES = 0.25
_DEAREST_OUTPUT = 8
"""No model's output costs more than this many times its input."""


class Funding(NamedTuple):
    hold: Hold
    most_bytes: int | None = None
    """What each new tool result has to be cut to."""


def as_request(model: ModelInfo, size: Size, conversation: AnyConversation) -> ModelRequest:
    return ModelRequest(
        model.name,
        size.tokens,
        model.max_output,
        model.provider,
        model.url,
        model.thinking_budget,
        model.reasoning,
        model.service_tier,
        model.long_cache,
        size.has_media or conversation.held_by_server or conversation.has_hosted_tools,
    )


class Account:
    def __init__(self, home: Scope, *, started: bool) -> None:
        self.home = home
        """The budget that the agent does not outlive."""
        self.calls: Sequence[str] = ()
        """The tool calls that the agent is waiting for."""
        self.refuses_calls = False
        self.link: str | None = None
        self.last_turn = LastTurn(MARGIN, started=started)
        self.exchange: Exchange | None = None
        self.counted_by = ""
        """The model that reported the exchange's tokens."""

    def request_for(self, conversation: AnyConversation, instructions: object, model: ModelInfo) -> ModelRequest:
        exchange = self.exchange
        size = (size_of_first if exchange is None else exchange.size_of_next)(conversation, instructions)
        return as_request(model, Size(size.tokens + NOTE_BYTES, size.has_media), conversation)

    def padded(self, request: ModelRequest) -> ModelRequest:
        """Another model may make more tokens of the same text."""
        if self.exchange is None or request.model == self.counted_by:
            return request
        return replace(request, input_tokens=request.input_tokens + self.exchange.tokens)

    async def hold(self, request: ModelRequest, new_results: NewResults, final: bool, patience: float) -> Funding:
        """Hold ``request``, with its new tool results shortened if the last turn could not afford them."""
        last, padded, most_bytes = self.last_turn, self.padded(request), None
        last.margin = MARGIN
        try:
            return Funding(await hold_request(padded, last, final, patience))
        except SpendExceeded:
            if not last.started:
                raise
        tokens = await last.fit(padded, 0)
        if tokens < request.input_tokens:
            sizes = sorted(new_results.sizes().values())
            others = request.input_tokens - sum(sizes)
            going_on = (tokens - _cost_of_a_turn(request)) // 2
            if not final and going_on - others >= _WORTH_GOING_ON:
                tokens = going_on
            most_bytes = _most_bytes(sizes, tokens - others)
            tokens = others + sum(min(size, most_bytes + _MARKER_BYTES) for size in sizes)
        return Funding(await hold_request(replace(request, input_tokens=tokens), last, final, 0), most_bytes)

    def expect(self, results: int) -> None:
        """Call it before the request is settled, which gives back what the last turn turns out not to need."""
        self.last_turn.margin = max(MARGIN, NOTE_BYTES + _PER_RESULT * results)

    def release(self) -> None:
        """Give the last turn's money back. It is kept anew if the agent goes on after all."""
        loop = find_loop()
        if loop is not None and isinstance(sys.exception(), loop.cancelled):
            # Agents that are interrupted together end one by one. Those still running would spend it, and this one
            # would have no last turn when it is resumed.
            loop.call_at(loop.now() + _INTERRUPTION_TAKES, self.last_turn.close)
        else:
            self.last_turn.close()


def _cost_of_a_turn(request: ModelRequest) -> int:
    """In input tokens, what one more turn costs beyond sending the conversation again."""
    return MARGIN + output_floor(request) * (1 + (1 if spend_left().dollars == inf else _DEAREST_OUTPUT))


def _most_bytes(sizes: list[int], room: int) -> int:
    """The length to cut results to, so that they share ``room`` and the short ones stay whole. ``sizes`` ascend."""
    for position, size in enumerate(sizes):
        share = room // (len(sizes) - position)
        if size > share:
            return max(0, share - _MARKER_BYTES)
        room -= size
    return max(sizes, default=0)


_opened: ContextVar[list[Account] | None] = ContextVar("agentguard.accounts", default=None)


class _Parked:
    """The accounts of agents that are between two model calls. Frameworks give no other way to carry one over."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._lock = threading.Lock()
        self._by_link: dict[str | None, list[Account]] = {}
        self._by_home: dict[Scope, set[Account]] = {}
        self._by_call: dict[str, list[Account]] = {}

    def take(self, conversation: AnyConversation, new_results: NewResults, scope: Scope) -> Account:
        """The conversation's account, or a new one. ``scope`` is the innermost one."""
        home = _home(scope, conversation.spans_budgets)
        with self._lock:
            for ended in [each for each in self._by_home if each.ended is not None]:
                for account in list(self._by_home[ended]):
                    self._remove(account)
                    account.release()
            near = [account for account in self._by_link.get(new_results.link, ()) if account.home is home]
            found = next((each for each in near if each.exchange and each.exchange.is_continued_by(conversation)), None)
            if found is None and new_results.link is not None and near:
                found = near[0]
            if found is not None:
                self._remove(found)
                return found
        account = Account(home, started=bool(new_results.answered))
        if (opened := _opened.get()) is not None:
            opened.append(account)
        return account

    def park(self, account: Account) -> None:
        with self._lock:
            self._by_link.setdefault(account.link, []).append(account)
            self._by_home.setdefault(account.home, set()).add(account)
            for call_id in account.calls:
                self._by_call.setdefault(call_id, []).append(account)

    def close(self, account: Account) -> None:
        with self._lock:
            if account in self._by_home.get(account.home, ()):
                self._remove(account)
        account.release()

    def waiting_for(self, call_id: str | None) -> Account | None:
        return next(iter(self._by_call.get(call_id or "", ())), None)

    def _remove(self, account: Account) -> None:
        self._by_home[account.home].remove(account)
        if not self._by_home[account.home]:
            del self._by_home[account.home]
        self._by_link[account.link].remove(account)
        if not self._by_link[account.link]:
            del self._by_link[account.link]
        for call_id in account.calls:
            self._by_call[call_id].remove(account)
            if not self._by_call[call_id]:
                del self._by_call[call_id]


def _home(scope: Scope, spans_budgets: bool) -> Scope:
    while scope.parent is not None:
        is_cap = scope.meter is not None and scope.meter.is_cap
        if is_cap or not (spans_budgets or scope.internal):
            break
        scope = scope.parent
    return scope


parked = _Parked()
on_fork(in_child=parked.reset)


@contextmanager
def one_agent() -> Iterator[None]:
    opened: list[Account] = []
    outer = _opened.get()
    _opened.set(opened)
    try:
        yield
    finally:
        _opened.set(outer)
        for account in opened:
            parked.close(account)
