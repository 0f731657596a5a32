"""Steering runs from outside, in any process. These functions block."""

import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import cast

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._base.errors import CheckpointError, RunLocked
from agentguard._base.logs import log
from agentguard._budgets.context import NOTHING
from agentguard._codec.encoding import encode
from agentguard._codec.known import ANY_CLASS
from agentguard._codec.seals import JOURNAL_VERSION, seal
from agentguard._runs import inbox, leases, listener, records, retention, selection
from agentguard._runs.control import run_cancelled
from agentguard._runs.inspection import find_run
from agentguard._runs.records import Record
from agentguard._runs.run import checked_id
from agentguard._runs.state import State
from agentguard._runs.states import STATES, Story
from agentguard._stores.protocol import Append, Label, Lease, RunEntry, RunIndex, Store
from agentguard._stores.urls import open_store


def list_runs(
    *, state: str | Collection[str] | None = None, limit: int | None = None, store: str | Store | None = None
) -> list[RunEntry]:
    """List runs with their states, the most recent first.

    Args:
        state: One or several of ``STATES``. The default is all.
        limit: The most to list.
        store: A store or its URL, if not the default one.
    """
    wanted = STATES if state is None else tuple(state) if isinstance(state, Collection) else (state,)
    wanted = (state,) if isinstance(state, str) else wanted
    for each in wanted:
        if each not in STATES:
            raise ValueError(f"state must be one of {', '.join(STATES)}, not {each!r}")
    return selection.select(open_store(store), wanted, None if limit is None else checks.count("limit", limit))


def signal(run_id: str, name: str, value: object = None, *, store: str | Store | None = None) -> None:
    """Send a signal to a run. It is kept until a ``wait_for`` takes it, even if the run has not been entered yet.

    Args:
        run_id: The run's id.
        name: The name that the run waits for.
        value: What ``wait_for`` is to return: a value of built-in or registered types.
        store: A store or its URL, if not the default one.
    """
    checked_id(run_id)
    checks.text("name", name)
    try:
        data = encode(value)
    except CheckpointError as error:
        raise CheckpointError(f"the signal {name!r} cannot be sent: {error}") from error
    opened = open_store(store)
    inbox.put_signal(opened, run_id, name, data)
    if run := listener.held_here(opened, run_id):
        run.hear(inbox.SIGNAL_BELL)
    elif (entry := opened.entry(run_id)) is not None and entry.owner is not None:
        inbox.ring(opened, run_id, inbox.SIGNAL_BELL)


def cancel(run_id: str, *, reason: str | None = None, store: str | Store | None = None) -> bool:
    """End a run's live work within a second, and refuse every later entry that lacks ``fresh=True``.

    Args:
        run_id: The run's id. It need not have been entered yet.
        reason: Why, for ``RunCancelled`` and ``inspect_run``.
        store: A store or its URL, if not the default one.

    Returns:
        False if the run had already finished, and so is left as it is.
    """
    checked_id(run_id)
    why = "no reason was given" if reason is None else checks.text("reason", reason)
    opened = open_store(store)
    entry = opened.entry(run_id)
    if entry is not None and entry.finished:
        return False
    if entry is None or entry.owner is None:
        with suppress(RunLocked), leases.briefly_held(opened, run_id, finished=False, wait=0) as lease:
            inbox.mark_cancelled(opened, run_id, why)
            if length := len(opened.read(run_id)):  # Release 0.1.0 reads no marks, but refuses this record.
                _append(opened, lease, length, [(records.CONTROL, "stopped", why)])
            if hasattr(opened, "label"):
                cast(RunIndex, opened).label([(lease, Label("cancelled"))])
            return True
    inbox.mark_cancelled(opened, run_id, why)
    inbox.ring(opened, run_id, inbox.CANCEL_BELL)
    if run := listener.held_here(opened, run_id):
        run.hear(inbox.CANCEL_BELL)
    return True


def retry(run_id: str, *, store: str | Store | None = None) -> None:
    """Let the next entry try again what failed, although the run has acted on the failure. Saved effects replay.

    Args:
        run_id: The run's id.
        store: A store or its URL, if not the default one.

    Raises:
        RunLocked: The run is held.
        RunCancelled: The run is cancelled.
    """
    opened = open_store(store)
    finished = find_run(opened, run_id).finished
    if not finished and (why := inbox.cancellation(opened, run_id)) is not None:
        raise run_cancelled(run_id, why)
    # A run that gave up on a wait may have finished all the same, and now has something to do again.
    reopens = finished and bool(Story(records.read(opened, run_id)).steering.timed_out)
    _amend(opened, run_id, lambda state: [(records.RETRY, time.time()), (records.CONTROL, "retry")], reopens=reopens)


def settle(
    run_id: str, call_id: str, *, result: object = NOTHING, rerun: bool = False, store: str | Store | None = None
) -> None:
    """Say what became of an effect whose outcome is unknown.

    Args:
        run_id: The run's id.
        call_id: The call's id, or enough of its start to be unique.
        result: The effect happened, and this is what the step would have returned.
        rerun: The effect did not happen, so the step may run again.
        store: A store or its URL, if not the default one.

    Raises:
        RunLocked: The run is held.
    """
    if checks.flag("rerun", rerun) == (result is not NOTHING):
        raise ValueError("give either result= or rerun=True")
    checks.text("call_id", call_id)
    value = None if rerun else encode(result, ANY_CLASS)  # The step's annotations decide what is loaded.

    def decide(state: State) -> list[Record]:
        call = _one(state.unsettled, call_id, f"unsettled calls of run {run_id!r}")
        if rerun and state.was_acted_on(call):
            raise CheckpointError(
                f"run {run_id!r} has acted on this call's fallback value, so running it again could repeat what "
                "followed. Make the effect yourself if it is still wanted, and settle the call with a result"
            )
        return [(records.RERUN, call) if rerun else (records.SETTLED, call, value)]

    _amend(open_store(store), run_id, decide)


def match(run_id: str, call_id: str, *, store: str | Store | None = None) -> None:
    """Go on with a run that has diverged: a step's saved calls replay in their order, whatever the arguments now are.

    Args:
        run_id: The run's id.
        call_id: The id of a saved call of that step, as the error gave it, or enough of its start to be unique.
        store: A store or its URL, if not the default one.

    Raises:
        RunLocked: The run is held.
    """
    checks.text("call_id", call_id)
    what = f"calls of run {run_id!r}"
    _amend(open_store(store), run_id, lambda state: [(records.MATCH, _one(state.calls, call_id, what))])


def _one(calls: Iterable[bytes], call_id: str, what: str) -> bytes:
    matches = [call for call in calls if call.hex().startswith(call_id.lower())]
    if len(matches) != 1:
        raise CheckpointError(f"{call_id!r} matches {len(matches)} {what}, not one")
    return matches[0]


def _amend(store: Store, run_id: str, decide: Callable[[State], list[Record]], *, reopens: bool = False) -> None:
    with leases.briefly_held(store, run_id, finished=find_run(store, run_id).finished and not reopens) as lease:
        journal = list(records.read(store, run_id))
        amendments = decide(State(journal))
        if journal:
            _append(store, lease, len(journal), amendments)


def _append(store: Store, lease: Lease, position: int, new: list[Record]) -> None:
    pack = records.new_packer().pack
    sealed = [seal(pack(record), place, JOURNAL_VERSION) for place, record in enumerate(new, position)]
    if error := store.append([Append(lease, position, sealed)])[0]:
        raise error


def delete_run(run_id: str, *, store: str | Store | None = None) -> None:
    """Delete a run. If it made effects, a small marker stays, and its id then needs ``fresh=True``.

    Args:
        run_id: The run's id.
        store: A store or its URL, if not the default one.

    Raises:
        RunLocked: The run is held.
    """
    opened = open_store(store)
    with leases.briefly_held(opened, run_id, finished=find_run(opened, run_id).finished) as lease:
        retention.remove(opened, lease)


def prune_runs(
    *, older_than: Seconds | None = None, unfinished: bool = False, store: str | Store | None = None
) -> list[str]:
    """Delete old finished runs, as ``delete_run`` does. Runs that are held stay, and so do unsettled ones.

    Args:
        older_than: How long ago a run must have been last entered. The default is the ``keep_finished_runs`` setting.
        unfinished: Delete the unfinished runs of that age too. The log names the unsettled ones that stay.
        store: A store or its URL, if not the default one.

    Returns:
        The ids of the deleted runs.
    """
    deleted, unsettled = prune(open_store(store), older_than, checks.flag("unfinished", unfinished))
    if unsettled:
        log.warning("%s", unsettled_notice(unsettled))
    return deleted


def prune(store: Store, older_than: Seconds | None, unfinished: bool) -> retention.Pruning:
    age = retention.kept_for() if older_than is None else checks.seconds("older_than", older_than)
    before = max(0.0, time.time() - age)
    runs = store.runs() if unfinished else store.runs(finished_before=before)
    return retention.prune(store, [run for run in runs if run.updated_at < before])


def unsettled_notice(run_ids: list[str]) -> str:
    named = ", ".join(map(repr, run_ids[:10])) + (", ..." if len(run_ids) > 10 else "")
    return f"Skipped {len(run_ids):,} unsettled run{'s' * (len(run_ids) != 1)}, to be settled first: {named}"
