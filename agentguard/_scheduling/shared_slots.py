"""Hands out the slots that this process wins of a pool that is shared through a store."""

import os
import threading
import time
import weakref
from contextlib import closing, suppress
from itertools import islice
from math import inf

from agentguard._base.errors import CheckpointError
from agentguard._base.logs import log_once
from agentguard._runtime.owners import has_died, this_process
from agentguard._runtime.process import ExitStage, on_exit, start_thread
from agentguard._scheduling.pool_queue import HIGH, LOW, NORMAL, Ticket, kind_of
from agentguard._scheduling.pool_rate import StartRate
from agentguard._scheduling.pool_slots import LocalSlots
from agentguard._scheduling.shared_state import (
    RECOVERY,
    RENEW_HOLDING,
    RENEW_WAITING,
    Claim,
    Division,
    SharedState,
    Want,
)
from agentguard._stores.limits import SharedLimits

SPARE_LINES = 16
"""The store is told of this many more tenants' lines than there are slots. The others' turn is still far off."""
ALIVE_FOR = 0.2
"""Seconds for which another process of this machine is trusted to be alive, once it has been seen so."""
EXIT_SECONDS = 0.5

_all: "weakref.WeakSet[SharedSlots]" = weakref.WeakSet()


class SharedSlots(LocalSlots):
    """Callers never touch the store. They ring the alarm, whose thread exchanges claims with it and then serves."""

    def __init__(
        self,
        slots: int,
        open_slots: int,
        ageing: float,
        rate: tuple[int, float] | None,
        name: str,
        limits: SharedLimits,
    ) -> None:
        super().__init__(slots, open_slots, ageing, rate)
        self._name, self._limits = name, limits
        self._me = os.urandom(6).hex()
        self._started = 0
        """Calls that have started since the store was last told."""
        self._has_claim = False
        self._is_watching = False
        self._seen_alive: dict[str, float] = {}
        self._settled = threading.Event()
        self._settled.set()
        _all.add(self)

    def take_at_once(self, ticket: Ticket) -> bool:
        return False

    def _serve(self) -> None:
        self._settled.clear()
        with suppress(RuntimeError):  # The interpreter is ending, and starts no thread.
            self._alarm.ring_in(0)

    def _lend_what_waited(self) -> None:
        self._serve()

    def _count_start(self, rate: StartRate) -> None:
        self._started += 1

    def retire(self) -> None:
        super().retire()
        self._settled, self._has_claim = threading.Event(), False

    def _on_alarm(self) -> None:
        try:
            delay = self._exchange()
        except Exception as error:
            log_once(f"pool {self._name!r} could not use its store", error)
            self._turn_waiters_away(error)
            delay = RENEW_WAITING if any(self.using) or self._started else inf
        if delay != inf:
            self._alarm.ring_in(delay)

    def _exchange(self) -> float:
        """Tell the store our claim, and serve those whom it admits. Returns the seconds until the next exchange."""
        while True:
            with self._lock:
                claim, started = self._claim(), self._started
            old, now = self._limits.read(self._name)
            state = SharedState.load(self._name, old)
            if old is None and self._has_claim:  # The store has lost its data, and with it the other holders.
                state.closed_until = now + RECOVERY
            state.drop_the_dead(now, self._has_died)
            state.note_starts(claim, started, now)
            state.update(self._me, claim, now)
            division = state.divide(self._me, now)
            new = state.dump()
            if new == old or self._limits.swap(self._name, old, new, announce=division.others_are_due):
                break
        self._has_claim = self._me in state.claims
        self._warn_of_mismatch(state, claim)
        with self._lock:
            self._started -= started
            self._admit(division, claim)
            self._report_depth()
            if not (self._has_claim or self._started or self.waiting):
                self._settled.set()
            if self.waiting and not self._is_watching:
                self._is_watching = True
                start_thread("pool-watch", self._watch)
            is_waiting = self.waiting > 0
        on_exit(ExitStage.WORKERS, _finish_all)
        if is_waiting:
            return min(RENEW_WAITING, state.next_change(claim, now))
        return RENEW_HOLDING if self._has_claim else inf

    def _claim(self) -> Claim:
        high, normal, low = self.using
        claim = Claim(this_process(), self.slots, self.open_slots, None, high + normal + low, normal + low)
        if self.rate is not None:
            claim.rate, claim.starting = [self.rate.calls, self.rate.seconds], self.rate.starting
            claim.borrowers = len(self._lenders)
        for kind in (HIGH, NORMAL, LOW):
            room = self.rooms[kind]
            if room.by_arrival and (most := self._low_slots() - low if kind == LOW else 2 * self.slots) > 0:
                oldest = room.oldest()
                lines = [*islice(room.lines(), self.slots + SPARE_LINES), room.line_of(oldest.priority, oldest.tenant)]
                for line in filter(None, dict.fromkeys(lines)):
                    first = line.oldest()
                    calls = min(len(line.tickets), most)
                    claim.wants.append(Want(first.priority, first.tenant, calls, first.waited >= self.ageing))
        return claim

    def _admit(self, division: Division, claim: Claim) -> None:
        for holder in list(islice(self._lenders, division.loans)):
            self._lend(holder)
        for priority, tenant, aged in division.grants:
            if line := self.rooms[kind_of(priority)].take_turn(priority, tenant):
                self._grant(line.oldest() if aged else line.shortest())
        # Waiters may have left meanwhile. And the store has heard of only so many of the rest.
        if sum(self.using) != claim.held or division.loans or (division.grants and self.waiting and not claim.wants):
            self._serve()

    def _turn_waiters_away(self, error: Exception) -> None:
        """The store has had its own time to come back."""
        kind = type(error) if isinstance(error, CheckpointError) else CheckpointError
        with self._lock:
            for ticket in [each for room in self.rooms for each in room.by_arrival]:
                self._leave(ticket)
                ticket.released, ticket.error = True, kind(f"pool {self._name!r} cannot give a slot: {error}")
                self._wake(ticket)
            self._report_depth()
            self._settled.set()

    def _watch(self) -> None:
        try:
            with closing(self._limits.watch(self._name)) as changes:
                for changed in changes:
                    if self.waiting and changed:
                        self._alarm.ring_in(0)
                    elif not self.waiting and not changed:
                        break
        except Exception as error:
            log_once(f"pool {self._name!r} cannot hear of freed slots, and will look for them itself", error)
            time.sleep(RENEW_WAITING)
        finally:
            with self._lock:
                self._is_watching = False
                if self.waiting:
                    self._serve()

    def _has_died(self, owner: str) -> bool:
        now = time.monotonic()
        if now - self._seen_alive.get(owner, -inf) < ALIVE_FOR:
            return False
        if owner != this_process() and has_died(owner):
            return True
        self._seen_alive = {each: at for each, at in self._seen_alive.items() if now - at < ALIVE_FOR} | {owner: now}
        return False

    def _warn_of_mismatch(self, state: SharedState, mine: Claim) -> None:
        if any(
            (each.slots, each.open, each.rate) != (mine.slots, mine.open, mine.rate) for each in state.claims.values()
        ):
            log_once(
                f"processes give pool {self._name!r} different limits: the fewest slots count, and each one's rate"
            )

    def finish(self) -> None:
        """Other machines would wait out the lease of a slot that was released just before the exit."""
        if self._has_claim and not any(self.using):
            self._settled.wait(EXIT_SECONDS)


def _finish_all() -> None:
    for slots in list(_all):
        slots.finish()
