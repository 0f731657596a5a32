"""Replays calls that ran side by side in the order in which they ended, so that races go the way that they went."""

from collections.abc import Container
from heapq import heappop, heappush

from agentguard._runs.matching import GRACE, TURN_SHARE, SavedCalls, polls
from agentguard._runs.records import ASIDE, OVERLAPPED, Labels, Place
from agentguard._runtime.loop import Flag, Loop

_QUIET_TURNS = 4
"""A call that is not here after this many turns of the loop is behind a real wait, and is not waited for."""


class Order:
    """The saved calls of one branch that had several tasks."""

    def __init__(self, saved: SavedCalls, finished: Container[bytes]) -> None:
        self._saved = saved
        self._finished = finished
        self._positions: dict[bytes, int] = {}
        self._ended: list[bytes] = []
        self._next_ended = 0
        self._ranks: dict[bytes, int] = {}
        self._next_rank = 0
        self._gone: set[int] = set()
        self._first_to_go = 0
        self._followed: set[bytes] = set()
        self._parked: list[int] = []
        self._flags: dict[int, Flag] = {}
        self._arrivals = 0
        self._failures_waiting = 0

    def add(self, key: bytes, place: Place) -> None:
        self._followed.add(place.after)
        if place.flags & (OVERLAPPED | ASIDE):
            self._positions[key] = len(self._ended)
            self._ended.append(key)
            if key in self._finished:
                self._ranks[key] = len(self._ranks)

    def goes_at_once(self, key: bytes) -> bool:
        rank = self._ranks.get(key)
        if rank is None:
            return True
        if rank < self._next_rank:  # It was passed over, and so perhaps were others before it.
            self._next_rank = self._first_to_go
        # One that was passed over may come now: an earlier session may have saved it ahead of what it follows.
        if rank > self._first_to_go or key in self._followed or self._parked:
            return False
        self._let_go(rank)
        return True

    def _let_go(self, rank: int) -> None:
        self._gone.add(rank)
        self._next_rank = rank
        while self._next_rank in self._gone:
            self._next_rank += 1
        while self._first_to_go in self._gone:
            self._first_to_go += 1

    async def wait_for_turn(self, key: bytes, loop: Loop) -> None:
        rank = self._ranks[key]
        self._arrivals += 1
        self._flags[rank] = loop.flag()
        heappush(self._parked, rank)
        try:
            await loop.checkpoint()  # The tasks beside this one reach their own calls, as they did while it ran.
            quiet = 0
            while self._first() != rank or (rank > self._next_rank and quiet < _QUIET_TURNS):
                if self._first() == rank:
                    arrivals = self._arrivals
                    await loop.checkpoint()
                    quiet = quiet + 1 if arrivals == self._arrivals else 0
                else:
                    flag = self._flags[rank] = loop.flag()
                    await flag.wait()
            self._let_go(rank)
        finally:
            del self._flags[rank]
            if (first := self._first()) is not None:
                self._flags[first].set()

    def _first(self) -> int | None:
        while self._parked and self._parked[0] not in self._flags:
            heappop(self._parked)
        return self._parked[0] if self._parked else None

    async def wait_for_earlier(self, key: bytes, loop: Loop, time_left: float) -> None:
        """A failure may cancel the tasks beside it, so they first get as far as they had got."""
        if self._earlier_unmet(key) is None:
            return
        self._failures_waiting += 1
        try:
            await self._wait_for_earlier(key, loop, TURN_SHARE * time_left)
        finally:
            self._failures_waiting -= 1

    async def wait_for_failures(self, loop: Loop) -> None:
        """One that has yet to be raised may be what cancels the caller."""
        while self._failures_waiting:
            await loop.sleep(GRACE)
            if not self._failures_waiting:
                await loop.sleep(GRACE)

    async def _wait_for_earlier(self, key: bytes, loop: Loop, at_most: float) -> None:
        awaited, since = None, 0.0
        async for waited in polls(loop):
            if (earlier := self._earlier_unmet(key)) is None or waited > at_most:
                return
            if earlier != awaited:
                awaited, since = earlier, waited
            elif waited - since > 2 * self._saved.chain_to(earlier)[1] + GRACE:
                self._next_ended += 1

    def _earlier_unmet(self, key: bytes) -> bytes | None:
        if self._positions.get(key, -1) < self._next_ended:
            return None
        while (earlier := self._ended[self._next_ended]) != key:
            if earlier in self._finished and not self._saved.taken.get(earlier):
                return earlier
            self._next_ended += 1
        return None


def orders_in(saved: SavedCalls, finished: Container[bytes]) -> dict[Labels, Order]:
    orders = {labels: Order(saved, finished) for labels in saved.concurrent}
    for key, place in saved.places.items():
        if (order := orders.get(place.labels)) is not None:
            order.add(key, place)
    return orders
