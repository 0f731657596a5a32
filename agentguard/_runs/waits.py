"""Waits that outlast the process: for a signal, or for a time."""

import asyncio
import functools
import time
from math import inf
from typing import Any

from agentguard._base import checks
from agentguard._base.checks import Seconds
from agentguard._base.errors import BudgetExceeded, CheckpointError
from agentguard._base.logs import log_once
from agentguard._budgets.scope import current_scope, internal_scope, join_path
from agentguard._budgets.timings import show
from agentguard._codec.decoding import decode
from agentguard._codec.fingerprints import fingerprint
from agentguard._codec.known import KnownTypes
from agentguard._runs import inbox, records
from agentguard._runs.calls import JournaledCall
from agentguard._runs.context import group_of
from agentguard._runs.control import TIMED_OUT_WAIT, OpenWait, Parked, RunControl, RunParked, current_control
from agentguard._runs.known_steps import Identity, KnownStep
from agentguard._runs.states import WaitInfo
from agentguard._runs.store_calls import StoreCall
from agentguard._runtime.loop import running_loop

_FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.25
_QUIET_TURNS = 16
_WAIT = KnownStep(b"a durable wait", {}, (), False)


async def wait_for(name: str, *, timeout: Seconds | None = None, park: bool = False) -> Any:
    """Wait for a signal to the current run, and return its value. A resumed run gets the same value again.

    Signals of one name queue, and each wait takes one. A signal may be sent before the wait begins.

    Args:
        name: The name given to ``agentguard.runs.signal``.
        timeout: How long to wait, downtime included. A resumed run times out at the same wait.
        park: If the signal is not there yet, let the running steps finish and then leave the ``resumable`` block,
            with ``run.parked`` set. Enter the run again to go on.

    Raises:
        BudgetExceeded: The timeout passed first.
        RuntimeError: There is no current run.
    """
    checks.text("name", name)
    seconds = inf if timeout is None else checks.seconds("timeout", timeout)
    checks.flag("park", park)
    control = current_control()
    if control is None:
        raise RuntimeError("wait_for() must be called inside resumable(), in the process that entered it")
    call = await _wait(control, name, seconds, park)
    if (value := control.steering.woken.get(call)) is not None:
        return _loaded(control, name, value)
    scope = current_scope()
    error = BudgetExceeded(
        f"run {control.journal.run_id!r} waited {show(seconds)} for the signal {name!r}, which did not come. "
        f"To wait again, enter the run with retry=True, or run `{control.journal.command('retry')}`",
        path=join_path(scope.path if scope else "", name),
        limit=seconds,
        elapsed=seconds,
    )
    vars(error)[TIMED_OUT_WAIT] = call
    raise error


async def sleep(seconds: Seconds, *, park: bool = False) -> None:
    """Sleep until a time that is saved with the current run, so that a resumed run sleeps only what is left.

    Outside a run, this is an ordinary sleep.

    Args:
        seconds: How long to sleep, downtime included.
        park: Let the running steps finish and then leave the ``resumable`` block, with ``run.parked`` set. Enter
            the run again once the time has come.
    """
    length = checks.seconds("seconds", seconds)
    checks.flag("park", park)
    control = current_control()
    if control is None:
        await running_loop().sleep(length)
    else:
        await _wait(control, None, length, park)


def mark_waiting(key: str, reason: str) -> None:
    """Show the current run, if there is one, as ``waiting``. If the block ends so, the run is not finished.

    Args:
        key: Tells this from anything else that the run waits for.
        reason: What it waits for, such as "waiting for the approval of send_mail".
    """
    if control := current_control():
        control.record("wait", _mark(key), None, None, checks.text("reason", reason))


def clear_waiting(key: str) -> None:
    """Withdraw a ``mark_waiting``.

    Args:
        key: The key that it was given.
    """
    if (control := current_control()) and _mark(key) in control.steering.waiting:
        control.record("left", _mark(key))


def _mark(key: str) -> bytes:
    return fingerprint(checks.text("key", key))


def _loaded(control: RunControl, name: str, value: bytes) -> Any:
    try:
        return decode(value)
    except CheckpointError as error:
        raise type(error)(f"the signal {name!r} to run {control.journal.run_id!r} cannot be loaded: {error}") from error


async def _wait(control: RunControl, name: str | None, seconds: float, park: bool) -> bytes:
    """Return the wait's id once it has an outcome.

    It is a call in the journal, so it is told from identical ones, and replays being cut off, as a step does.
    """
    outer = current_scope()
    assert outer is not None and outer.call is not None and outer.call.run is not None
    group, steering = group_of(outer.call.run), control.steering
    title = "sleep" if name is None else f"wait_for {name}"
    identity = Identity("", "", title, True, KnownTypes(), digest=_WAIT.digest)
    call = JournaledCall(group, identity, _WAIT, group.trail(), running_loop(), {})
    try:
        call.find(fingerprint(name))
        if call.rivals:
            await call.settle()
        saved = call.begin(outer)
        if saved is not None and steering.has_outcome(call.key):
            await call.replay(saved)
            return call.key
        if call.replays_failure and (error := await call.replay_failure()) is not None:
            raise error
        call.start(outer.path)
        if steering.has_outcome(call.key):
            await call.save(None, 1, False, False, None)
        else:
            call.announce()
            await _stay_open(control, call, name, seconds, park)
    except BaseException as error:
        was_loose = group.loose
        if control.parked:
            call.fail(Parked(), 1, "waiting", None, None)
            _excuse_task()
        else:
            call.fail(error, 1, "error" if isinstance(error, CheckpointError) else "cancelled", None, None)
        group.loose = was_loose  # Giving up on a wait leaves no work undone.
        if isinstance(error, RunParked):
            raise Parked from None
        raise
    return call.key


async def _stay_open(control: RunControl, call: JournaledCall, name: str | None, seconds: float, park: bool) -> None:
    steering, loop = control.steering, running_loop()
    calls = list(call.with_enclosing())
    if park and any(isinstance(each, JournaledCall) and not each.identity.idempotent for each in calls):
        log_once("a wait inside a step that is not idempotent stays live: parking would leave it unsettled")
        park = False
    if resumed := steering.begun.get(call.key):
        info, seconds = resumed, inf if resumed.until is None else resumed.until - time.time()
    else:
        until = None if seconds == inf else time.time() + seconds
        info = WaitInfo(name, until, "sleeping" if name is None else f"waiting for the signal {name!r}")
    wait = OpenWait(loop, loop.flag(), name and inbox.digest(name), calls, resumed.until if resumed else None)
    control.open(wait)
    try:
        with internal_scope():  # It lets the run's cancellation reach a task that has no other scope.
            await _await_outcome(control, call.key, wait, info, loop.now() + seconds, park)
        await call.save(None, 1, False, False, None)
        _conclude(control, call.key, wait, name)
    finally:
        control.close(wait)
        if call.key in steering.waiting and not control.parked:
            control.record("left", call.key)


async def _await_outcome(
    control: RunControl, call: bytes, wait: OpenWait, info: WaitInfo, deadline: float, park: bool
) -> None:
    journal, loop = control.journal, wait.loop

    async def look() -> None:
        if wait.name_digest is not None and wait.offer is None:
            await StoreCall(journal.store, "signals", functools.partial(control.deliver, wait.name_digest)).wait()

    await look()
    if wait.offer is None and loop.now() < deadline:
        control.record("wait", call, info.name, info.until, info.description)
        pause, wait.is_idle = _FIRST_PAUSE if park else inf, True
        while wait.offer is None and (left := deadline - loop.now()) > 0:
            journal.check_open()
            if park and await _is_at_rest(control) and wait.offer is None:
                control.park()
                raise Parked
            if not await loop.wait(wait.woken, min(left, pause)) and left <= pause:
                wait.is_idle = False
                await look()  # One that was sent in the last moment has not been heard yet.
                break
            pause = min(2 * pause, _LONGEST_PAUSE) if park else inf
        wait.is_idle = False


def _conclude(control: RunControl, call: bytes, wait: OpenWait, name: str | None) -> None:
    """No await may follow this, or a cancellation could lose the signal that it takes."""
    if wait.offer is not None:
        _loaded(control, name or "", wait.offer[1])  # One that cannot be loaded stays in the queue.
        control.take(call, *wait.offer)
    elif name is None:
        control.record("woke", call, None, None)
    else:
        control.record("timed out", call)
        # This lets a retry make other effects than those that follow now.
        control.journal.record((records.INCOMPLETE, time.time(), call))


async def _is_at_rest(control: RunControl) -> bool:
    """A result that has just come must first reach whoever awaits it, who may go on, or give up on this wait."""
    if control.is_busy():
        return False
    journal, loop = control.journal, running_loop()
    written = journal.log.position
    await journal.commit(None)
    await loop.sleep(_FIRST_PAUSE)
    for _ in range(_QUIET_TURNS):
        await loop.checkpoint()
    await journal.commit(None)
    return journal.log.position == written and not control.is_busy()


def _excuse_task() -> None:
    """A task that parking ends is often never awaited, which asyncio would log as an error."""
    if isinstance(task := running_loop().current_task(), asyncio.Task):
        task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())
