"""Encoding and decoding a large value in a thread, so that other tasks keep their deadlines meanwhile."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from agentguard._codec.decoding import decode
from agentguard._codec.encoding import encode
from agentguard._codec.known import KnownTypes
from agentguard._runtime.loop import running_loop
from agentguard._runtime.process import start_thread

T = TypeVar("T")


async def encode_off_loop(value: object, types: KnownTypes | None, *, shielded: bool = False) -> bytes:
    """``shielded`` is for an effect's result, which a deadline must not throw away."""
    return await _in_thread(lambda: encode(value, types), shielded)


async def decode_off_loop(data: bytes, types: KnownTypes | None) -> Any:
    return await _in_thread(lambda: decode(data, types), False)


async def _in_thread(work: Callable[[], T], shielded: bool) -> T:
    loop = running_loop()
    done = loop.flag()
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)
        loop.call_soon(done.set)

    with loop.real_work(takes_no_time=True):
        start_thread("codec", run)
        await loop.wait(done, shielded=shielded)
    return outcome.result()
