"""Everything that a model is told."""

import reprlib
from math import inf

from agentguard._base.errors import BudgetExceeded
from agentguard._budgets.meters import Spend
from agentguard._budgets.timings import show

MAX_PARTIAL = 4000
_TIME_LEFT, _SPEND_LEFT = "Time left for this task: ", "Left to spend on this task: "
_NOTE_STARTS = f"[{_TIME_LEFT}", f"[{_SPEND_LEFT}"

_abridged = reprlib.Repr()
_abridged.maxstring = _abridged.maxother = MAX_PARTIAL
_abridged.maxlist = _abridged.maxtuple = _abridged.maxdict = _abridged.maxset = 100


def _seconds(seconds: float) -> str:
    return f"{seconds:.1f} seconds" if seconds < 10 else f"{seconds:.0f} seconds"


def note(left: float, reserve: float, money: Spend | None, final: bool) -> str | None:
    """What is left of the time and of the caps. None if there is no limit on either."""
    sentences = []
    if left != inf:
        sentences.append(f"{_TIME_LEFT}{_seconds(left)}.")
        if reserve and not final:
            sentences.append(f"Tools stop in {_seconds(left - reserve)}; the rest is kept for your final answer.")
    if money is not None:
        amounts = [f"{money.tokens:.0f} tokens"] * (money.tokens != inf)
        amounts += [f"${money.dollars:.{2 if money.dollars >= 1 else 4}f}"] * (money.dollars != inf)
        sentences.append(f"{_SPEND_LEFT}{' and '.join(amounts)}.")
    if final and sentences:
        sentences.append(
            "Tools are no longer available. Give your final answer now with what you have, and say what is missing."
        )
    return " ".join(sentences) or None


def as_suffix(text: str) -> str:
    """A note as it stands at the end of a tool result."""
    return f"\n\n[{text}]"


def without_note(result: str) -> str:
    before, _, last = result.rpartition("\n\n")
    return before if last.startswith(_NOTE_STARTS) and last.endswith("]") else result


def shortened(left_out: int) -> str:
    return f"\n[Shortened to fit the spending cap: {left_out} characters left out.]"


def timed_out(tool: str, error: BudgetExceeded, kept: float | None, started: bool, may_have_acted: bool) -> str:
    """``kept`` is the reserve, if that is what ended the call."""
    if kept is None:
        text = f"Tool {tool!r} timed out: {error}"
    else:
        when = f"after {show(error.elapsed)}" if started else "before it could start"
        text = (
            f"Tool {tool!r} timed out {when}: the task's time limit for tools ran out, "
            f"which is its budget less the {show(kept)} kept in reserve for the answer."
        )
    text += _MAY_HAVE_ACTED * may_have_acted
    if error.partial is not None and (partial := _partial_text(error.partial)):
        text += f"\nPartial output:\n{partial}"
    return text


_MAY_HAVE_ACTED = " If it changes anything, that may or may not have happened."


def _partial_text(partial: object) -> str:
    if isinstance(partial, bytes):
        partial = partial.decode(errors="replace")
    text = partial if isinstance(partial, str) else _abridged.repr(partial)
    return text if len(text) <= MAX_PARTIAL else f"[earlier output left out]\n{text[-MAX_PARTIAL:]}"


def outcome_unknown(tool: str) -> str:
    return (
        f"Tool {tool!r} was interrupted and has an unknown outcome: it may or may not have taken effect, "
        "and it was not run again. Do not repeat it without checking first."
    )


def not_repeated(tool: str) -> str:
    return (
        f"Tool {tool!r} was not run: it was already called with these arguments before this task was resumed, "
        "and that call may have taken effect. Check first if that matters. If it should run once more, call it again."
    )


def unavailable(tool: str, error: BaseException) -> str:
    return f"Tool {tool!r} is unavailable and was not started: {error}"


def failed(tool: str, cause: str, may_have_acted: bool) -> str:
    return f"Tool {tool!r} gave no result: {cause}." + _MAY_HAVE_ACTED * may_have_acted


def refused(tool: str) -> str:
    return f"Tool {tool!r} was not run: tools are no longer available. Give your final answer now."
