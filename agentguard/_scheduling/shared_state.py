"""What the processes of a shared pool keep in the store, and who gets a slot next.

Each process writes only its own claim, whole, by compare-and-swap. It works out the order of all waiters, takes the
free slots that fall to its own, and leaves the rest. So a write that is lost or sent twice does no harm.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from math import ceil, inf
from typing import NamedTuple, Self

from agentguard._base.errors import CorruptData

FORMAT = 1
LEASE = 10.0
"""Seconds of silence after which a process's slots go to others."""
RENEW_HOLDING, RENEW_WAITING = 2.0, 0.5
WANTS_LAPSE = 2.0
"""Seconds of silence after which no slot is kept free for a process's waiters."""
RECOVERY = 3.0
"""Seconds that holders get to report again after the store was away."""
LONGEST_OUTAGE = 600.0
AGED_AFTER = 3
"""Grants in the usual order between two to those who have waited long."""
_RATE_STEPS = 128


class Want(NamedTuple):
    priority: int
    tenant: str | None
    calls: int
    aged: bool


class Grant(NamedTuple):
    """A slot for a waiter of this priority and tenant: the oldest if ``aged``, else the shortest."""

    priority: int
    tenant: str | None
    aged: bool


@dataclass
class Claim:
    """One process's part."""

    owner: str
    slots: int
    open: int
    rate: list[float] | None
    held: int = 0
    held_open: int = 0
    """Of those held, the ones that count against the unreserved slots."""
    starting: int = 0
    """Calls that were granted and are not yet among the starts."""
    borrowers: int = 0
    """Calls that have a lent slot, and wait only for the rate."""
    wants: list[Want] = field(default_factory=list)
    seen: float = field(default=0.0, compare=False)
    reprieved: bool = False

    @property
    def is_waiting(self) -> bool:
        return bool(self.wants or self.borrowers)


@dataclass
class Division:
    grants: list[Grant] = field(default_factory=list)
    loans: int = 0
    others_are_due: bool = False


@dataclass
class SharedState:
    claims: dict[str, Claim] = field(default_factory=dict)
    starts: list[list[float]] = field(default_factory=list)
    """Pairs of the time at which some starts stop counting, and their number."""
    turns: dict[str, int] = field(default_factory=dict)
    """When each waiting tenant was last served, in all and in each process, as a value of ``served``."""
    served: int = 0
    since_aged: int = 0
    closed_until: float = 0.0

    @classmethod
    def load(cls, name: str, data: bytes | None) -> Self:
        if data is None:
            return cls()
        try:
            fields = json.loads(data)
            if (version := fields.pop("format")) != FORMAT:
                raise CorruptData(f"pool {name!r} is shared in format {version}, and this agentguard reads {FORMAT}")
            for key, claim in fields["claims"].items():
                fields["claims"][key] = Claim(**{**claim, "wants": [Want(*want) for want in claim["wants"]]})
            return cls(**fields)
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise CorruptData(f"the store's record of pool {name!r} is damaged") from error

    def dump(self) -> bytes:
        return json.dumps({"format": FORMAT, **vars(self)}, default=vars, separators=(",", ":")).encode()

    def drop_the_dead(self, now: float, has_died: Callable[[str], bool]) -> None:
        # If nobody at all has written of late, it may be the store that was silent.
        is_outage = all(now - claim.seen > LEASE / 2 for claim in self.claims.values())
        for key, claim in list(self.claims.items()):
            if is_outage and not claim.reprieved and now - claim.seen < LONGEST_OUTAGE:
                claim.seen, claim.reprieved = max(claim.seen, now - LEASE + RECOVERY), True
            if now - claim.seen > LEASE or has_died(claim.owner):
                self.note_starts(self.claims.pop(key), claim.starting, now)
        self.starts = [pair for pair in self.starts if pair[0] > now]

    def note_starts(self, claim: Claim, count: int, now: float) -> None:
        if count and claim.rate:
            seconds = claim.rate[1]
            # Rounded up, which keeps the list short. The margin is for a call's way from its slot to its work.
            step = seconds / _RATE_STEPS
            until = ceil((now + seconds + min(seconds / 20, 0.05)) / step) * step
            if self.starts and self.starts[-1][0] == until:
                self.starts[-1][1] += count
            else:
                self.starts.append([until, count])

    def update(self, me: str, claim: Claim, now: float) -> None:
        before = self.claims.pop(me, None)
        is_fresh = before == claim and now - before.seen < (RENEW_WAITING if claim.is_waiting else RENEW_HOLDING) / 2
        claim.seen = before.seen if before is not None and is_fresh else now
        if claim.held or claim.starting or claim.is_waiting:
            self.claims[me] = claim
        self.claims = dict(sorted(self.claims.items()))

    def _recent_starts(self) -> float:
        return sum(count for _, count in self.starts) + sum(claim.starting for claim in self.claims.values())

    def next_change(self, claim: Claim, now: float) -> float:
        """The seconds until time alone lets another of a process's calls start."""
        times = [self.closed_until]
        if claim.rate and self._recent_starts() >= claim.rate[0]:
            times += (until for until, _ in self.starts)
        return min((time - now for time in times if time > now), default=inf)

    def divide(self, me: str, now: float) -> Division:
        """Play through the handing out of all that is free, and keep the part that falls to ``me``."""
        division = Division()
        waiting = {key: claim for key, claim in self.claims.items() if now - claim.seen <= WANTS_LAPSE}
        left = {(key, want): want.calls for key, claim in waiting.items() for want in claim.wants}
        # A newcomer goes to the back, but ahead of the one served last.
        names = {pair: _turn_names(*pair) for pair in left}
        self.turns = {name: self.turns.get(name, self.served - 1) for pair in names.values() for name in pair}
        if me not in waiting or now < self.closed_until:
            division.others_are_due = any(claim.is_waiting for claim in waiting.values())
            return division

        claims, mine = self.claims.values(), waiting[me]
        free = min(claim.slots for claim in claims) - sum(claim.held for claim in claims)
        free_open = min(claim.open for claim in claims) - sum(claim.held_open for claim in claims)
        starts = self._recent_starts()

        def rate_allows(claim: Claim) -> bool:
            return claim.rate is None or starts < claim.rate[0]

        for claim in waiting.values():  # Borrowers go first, since their slots lie idle.
            loans = max(0, min(claim.borrowers, int(claim.rate[0] - starts))) if claim.rate else 0
            starts += loans
            if claim is mine:
                division.loans, mine.borrowers, mine.starting = loans, mine.borrowers - loans, mine.starting + loans
            elif loans:
                division.others_are_due = True

        turns, served, since_aged = dict(self.turns), self.served, self.since_aged
        for _ in range(free):
            able = [
                (key, want)
                for (key, want), calls in left.items()
                if calls and (free_open > 0 or want.priority > 0) and rate_allows(waiting[key])
            ]
            if not able:
                break
            aged = [pair for pair in able if pair[1].aged] if since_aged >= AGED_AFTER else []
            key, want = chosen = min(
                aged or able, key=lambda pair: (0 if aged else -pair[1].priority, *map(turns.get, names[pair]))
            )
            left[chosen] -= 1
            free_open -= want.priority <= 0
            starts += waiting[key].rate is not None
            served, since_aged = served + 2, 0 if aged else since_aged + 1
            turns.update(dict.fromkeys(names[chosen], served))
            if key != me:
                division.others_are_due = True
                continue
            division.grants.append(Grant(want.priority, want.tenant, bool(aged)))
            mine.held, mine.held_open = mine.held + 1, mine.held_open + (want.priority <= 0)
            mine.starting += mine.rate is not None
            self.served, self.since_aged = served, 0 if aged else min(self.since_aged + 1, AGED_AFTER)
            self.turns.update(dict.fromkeys(names[chosen], served))
        mine.wants = [want._replace(calls=left[me, want]) for want in mine.wants if left[me, want]]
        return division


def _turn_names(key: str, want: Want) -> tuple[str, str]:
    tenant = f"{want.priority} {want.tenant or ''}"
    return tenant, f"{key} {tenant}"
