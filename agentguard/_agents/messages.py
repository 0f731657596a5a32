"""Everything that a model is told."""

import reprlib

from agentguard._base.errors import BudgetExceeded
from agentguard._budgets.timings import show

MAX_PARTIAL = 4000

_abridged = reprlib.Repr()
_abridged.maxstring = _abridged.maxother = MAX_PARTIAL
_abridged.maxlist = _abridged.maxtuple = _abridged.maxdict = _abridged.maxset = 100


def _seconds(seconds: float) -> str:
    return f"{seconds:.1f} seconds" if seconds < 10 else f"{seconds:.0f} seconds"


def time_note(left: float, reserve: float) -> str:
    note = f"Time left for this task: {_seconds(left)}."
    if reserve:
        note += f" Tools stop in {_seconds(left - reserve)}; the rest is kept for your final answer."
    return note


def final_note(left: float) -> str:
    return (
        f"Time left for this task: {_seconds(left)}. Tools are no longer available. "
        "Give your final answer now with what you have, and say what is missing."
    )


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
    if may_have_acted:
        text += " If it changes anything, that may or may not have happened."
    if error.partial is not None and (partial := _partial_text(error.partial)):
        text += f"\nPartial output:\n{partial}"
    return text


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


def unavailable(tool: str, error: Exception) -> str:
    return f"Tool {tool!r} is unavailable and was not started: {error}"


def with_time_left(text: str, left: float) -> str:
    return text if left == float("inf") else f"{text.rstrip()}\nTime left: {_seconds(left)}."
