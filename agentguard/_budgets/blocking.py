"""Blocking waits that end with the current budget, where no cancel scope can end them."""

import math
import socket
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from typing import Any, TypeVar

from agentguard._budgets.scope import Scope

T = TypeVar("T")

POLL_SECONDS = 0.05
"""How soon a blocked thread notices that its deadline was brought forward."""
LONGEST = 86_400.0
"""Sockets and locks refuse an infinite timeout."""
_SHORTEST = 1e-4  # Zero would make a socket non-blocking.


def spent(budget: Scope) -> Scope | None:
    """The budget whose time is up, if any is."""
    if budget.until_expiry() > 0:
        return None
    if budget.expired_scope() is None:
        # An idle timer is due, but its loop has not run it. We may be what blocks that loop.
        for outer in budget.lineage():
            if outer.idle is not None and outer.ended is None and outer.now() >= outer.last_beat + outer.idle:
                outer.expire("idle")
    return budget.expired_scope()


def capped(budget: Scope, timeout: float | None) -> float:
    """A timeout for a wait that cannot be taken up again."""
    return max(_SHORTEST, min(LONGEST if timeout is None else timeout, budget.remaining))


def patiently(budget: Scope, timeout: float | None, attempt: Callable[[float], T], timed_out: type[Exception]) -> T:
    """Call ``attempt(seconds)`` until it stops raising ``timed_out``, or ``timeout`` or the budget has run out."""
    give_up_at = math.inf if timeout is None else time.monotonic() + timeout
    while True:
        began, seconds = budget.now(), budget.until_expiry()
        if seconds <= 0 and spent(budget):
            raise timed_out("timed out")
        seconds = min(seconds, POLL_SECONDS if budget.reschedulable else LONGEST)
        own = give_up_at - time.monotonic()
        try:
            return attempt(max(_SHORTEST, min(seconds, own)))
        except timed_out:
            if own <= seconds:
                raise
            if budget.loop is not None and budget.loop.virtual and budget.now() == began:
                budget.limiting_scope().expire()  # A virtual clock stands still while its own thread is blocked.


def aside(budget: Scope, call: Callable[[], Any], timed_out: type[Exception], sock: socket.socket | None = None) -> Any:
    """Make a call that cannot be taken up again in a thread. It returns a connection or ``None``.

    If the budget runs out, ``sock`` is shut down to end the call. Without one, the call is left to end by itself.
    """
    outcome: Future[Any] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    def wait(seconds: float) -> None:
        if not futures.wait([outcome], seconds).done:
            raise timed_out("timed out")

    # A copy, because a TLS handshake takes the descriptor away from the socket object.
    with nullcontext() if sock is None else socket.fromfd(sock.fileno(), sock.family, sock.type) as copy:
        threading.Thread(target=run, name="agentguard-connect", daemon=True).start()
        try:
            patiently(budget, None, wait, timed_out)
        except BaseException:
            outcome.add_done_callback(_close_result)
            if copy is not None:
                with suppress(OSError):
                    copy.shutdown(socket.SHUT_RDWR)
                # The caller closes the descriptor next, and the thread must not go on to use its next owner's.
                futures.wait([outcome], 1)
            raise
    return outcome.result()


def _close_result(outcome: Future[Any]) -> None:
    if outcome.exception() is None and outcome.result() is not None:
        outcome.result().close()
