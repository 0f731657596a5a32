"""Blocking waits that end with a budget, where no cancel scope can end them."""

import math
import socket
import threading
import time
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from typing import TypeVar

from agentguard._budgets.blocking_loop import longest_pause
from agentguard._budgets.scope import Scope
from agentguard._runtime.process import start_thread

T = TypeVar("T")

LONGEST = 86_400.0
"""Sockets and locks refuse an infinite timeout."""
_SHORTEST = 1e-4  # Zero would make a socket non-blocking.


def expired_scope(scope: Scope) -> Scope | None:
    """The scope whose time is up, if any is. Cheap while time is left."""
    return None if scope.until_expiry() > 0 else scope.expired_scope()


def capped_timeout(scope: Scope, timeout: float | None) -> float:
    """A timeout for a wait that cannot be taken up again."""
    return max(_SHORTEST, min(LONGEST if timeout is None else timeout, scope.remaining))


def wait_until_expiry(
    scope: Scope, timeout: float | None, attempt: Callable[[float], T], timed_out: type[Exception]
) -> T:
    """Call ``attempt(seconds)`` until it stops raising ``timed_out``, or ``timeout`` or the scope has run out."""
    give_up_at = math.inf if timeout is None else time.monotonic() + timeout
    while True:
        began, seconds = scope.now(), scope.until_expiry()
        if seconds <= 0 and scope.expired_scope():
            raise timed_out("timed out")
        is_virtual = scope.loop is not None and scope.loop.virtual
        # Only where it is needed, as each new attempt loses its place in a pool's queue.
        if scope.reschedulable or (threading.current_thread() is threading.main_thread() and not is_virtual):
            seconds = min(seconds, longest_pause(scope))
        own = give_up_at - time.monotonic()
        try:
            return attempt(max(_SHORTEST, min(seconds, own, LONGEST)))
        except timed_out:
            if own <= seconds:
                raise
            if is_virtual and scope.now() == began:
                scope.limiting_scope().expire()  # A virtual clock stands still while its own thread is blocked.


def call_in_thread(
    scope: Scope, call: Callable[[], T], timed_out: type[Exception], sock: socket.socket | None = None
) -> T:
    """Make a call that cannot be taken up again in a thread. It returns a connection or ``None``.

    If the scope runs out, ``sock`` is shut down to end the call. Without one, the call is left to end by itself.
    """
    outcome: Future[T] = Future()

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
        start_thread("connect", run)
        try:
            wait_until_expiry(scope, None, wait, timed_out)
        except BaseException:
            outcome.add_done_callback(_close_result)
            if copy is not None:
                with suppress(OSError):
                    copy.shutdown(socket.SHUT_RDWR)
                # The caller closes the descriptor next, and the thread must not go on to use its next owner's.
                futures.wait([outcome], 1)
            raise
    return outcome.result()


def _close_result(outcome: Future[T]) -> None:
    if outcome.exception() is None and (close := getattr(outcome.result(), "close", None)):
        close()
