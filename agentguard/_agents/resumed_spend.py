"""Gives resumed agents back what they had kept for their last turns, before any of them spends again.

That money is not saved. Each agent keeps it anew as it replays, so the first to finish replaying waits for the others.
One that turns out to have finished keeps some for a moment too, so those who went short are repaid before a request.
"""

from dataclasses import dataclass, field, replace

from agentguard._agents.accounts import Account
from agentguard._agents.requests import Situation
from agentguard._budgets.context import RunContext
from agentguard._codec.fingerprints import fingerprint
from agentguard._runtime.loop import running_loop
from agentguard._spend import LastTurn

_MARK = "agents under a cap"
_SENT = b"sent"
_QUIET = 0.05
"""The replays have ended when there has been none for this long."""


@dataclass(slots=True)
class _Replays:
    count: int = 0
    have_ended: bool = False
    short: dict[LastTurn, None] = field(default_factory=dict)


def _replays_in(run: RunContext) -> _Replays:
    replays = run.scratch.get(_MARK)
    if not isinstance(replays, _Replays):
        replays = run.scratch[_MARK] = _Replays(have_ended=run.recall(_MARK) is None)
        run.remember(_MARK, b"yes")
    return replays


def note_replay(run: RunContext) -> None:
    """Also for a final answer, whose agent gives back money that another may still lack."""
    _replays_in(run).count += 1


async def after_replay(run: RunContext, account: Account, situation: Situation) -> None:
    conversation, last = situation.conversation, account.last_turn
    last.started = True
    account.expect(len(account.calls))
    if run.recall(_last_turn_after(account.link)) == _SENT:
        account.release()  # It has been spent, on a request that may have been lost.
        return
    request = account.request_for(conversation, situation.instructions, conversation.describe(conversation.model))
    known = (account.exchange and account.exchange.tokens) or request.input_tokens
    await last.restore(replace(request, input_tokens=known + last.margin))
    if last.owed:
        _replays_in(run).short[last] = None


async def before_request(run: RunContext, account: Account, situation: Situation) -> None:
    replays, seen = _replays_in(run), None
    while not replays.have_ended and replays.count != seen and situation.time_left > situation.reserve + _QUIET:
        seen = replays.count
        await running_loop().sleep(_QUIET)
    replays.have_ended = True
    for last in list(replays.short):
        await last.top_up()
        if last is account.last_turn or not last.owed:
            replays.short.pop(last, None)
    link = situation.new_results.link
    situation.on_last_turn = lambda is_spent: run.remember(_last_turn_after(link), _SENT if is_spent else b"kept")


def _last_turn_after(link: str | None) -> str:
    return f"last turn {fingerprint(link).hex()}"
