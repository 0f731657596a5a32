"""Holding a model request's worst case, and settling it. The agent guard and the HTTP guard both come here."""

from bisect import bisect_left
from contextvars import ContextVar, Token
from functools import partial, reduce
from math import inf
from types import TracebackType
from typing import Self

from agentguard._base.error_facts import attribute, causes, class_names, http_status
from agentguard._base.errors import SpendExceeded, leaves
from agentguard._base.logs import log_once
from agentguard._budgets.meters import NONE, UNITS, UNLIMITED, Change, Meter, Spend, larger, smaller, unit_over
from agentguard._spend.claims import MustWait, SpendClaim
from agentguard._spend.models import ModelRequest, output_ceiling, output_floor
from agentguard._spend.prices import Price
from agentguard._spend.tab import Tab, exceeded, lock, title
from agentguard._spend.usage import Usage

open_hold: ContextVar["Hold | None"] = ContextVar("agentguard.hold", default=None)
"""The agent guard's hold for the request being made, which a guarded HTTP client takes over."""

_NEVER_SENT = {
    *("ConnectError", "ConnectTimeout", "PoolTimeout", "UnsupportedProtocol", "ProxyError"),  # httpx, requests
    *("NewConnectionError", "ConnectTimeoutError", "EndpointConnectionError"),  # urllib3, botocore
    *("ClientConnectorError", "ConnectionRefusedError", "gaierror", "SpendExceeded"),
}


def cost_nothing(error: BaseException) -> bool:
    """Whether the request that raised this was refused with an error status, or never reached the provider."""

    def was_free(leaf: BaseException) -> bool:
        chain = list(causes(leaf))
        if any(attribute(link, "in_stream") is True or http_status(link) == 200 for link in chain):
            return False  # The stream had begun, whatever status a framework gives its error.
        chain += [inner for link in chain for inner in link.args if isinstance(inner, BaseException)]  # requests
        links = [inner for link in chain for inner in causes(link)]
        return any((http_status(link) or 0) >= 400 or class_names(link) & _NEVER_SENT for link in links)

    return all(map(was_free, leaves(error)))


class LastTurn:
    """The money that one conversation keeps for its final answer. Others neither spend it nor wait for it."""

    def __init__(self, margin: int = 600, *, started: bool = False) -> None:
        self.margin = margin
        """Input tokens beyond the conversation so far: for notes, and for tool results at their shortest."""
        self.started = started
        self.amount = NONE
        self.open_holds = 0
        self._tab: Tab | None = None
        self._caps: set[int] = set()
        self.owed: _FitClaim | None = None

    def amount_in(self, cap: Meter) -> Spend:
        return self.amount if cap.number in self._caps else NONE

    @property
    def is_party(self) -> bool:
        return self._tab is not None

    def change_to(
        self, amount: Spend, tab: Tab, caps: list[Meter], change: Change, holders: tuple[object, ...]
    ) -> bool:
        """Keep ``amount`` in ``caps``, in one move with ``change``. Call with the lock held."""
        numbers = {cap.number for cap in caps}
        if numbers != self._caps:
            self.close()
        change.kept = amount - self.amount
        change.parties += bool(amount) - self.is_party
        if not tab.apply(change, holders, must_fit=change.holds >= 0):
            return False
        self.amount, self._tab, self._caps = (amount, tab, numbers) if amount else (NONE, None, set())
        return True

    async def fit(self, request: ModelRequest, patience: float = inf) -> int:
        """Keep enough to send ``request`` as the last turn. Returns how many of its input tokens that covers."""
        claim = _FitClaim(request, self, patience)
        return await claim.granted() if claim.tab.caps() else request.input_tokens

    async def restore(self, request: ModelRequest) -> None:
        """``fit`` without waiting. What does not fit stays owed, until ``top_up`` finds it or this is closed."""
        self.owed = _FitClaim(request, self, 0)
        await self.top_up()

    async def top_up(self) -> None:
        """From any task."""
        if (claim := self.owed) is not None and claim.tab.caps():
            self.owed = claim if await claim.granted() < claim.request.input_tokens else None

    def close(self) -> None:
        with lock:
            self.owed = None
            if self._tab is not None:
                _give_back(self._tab, self.amount)
            self.amount, self._tab, self._caps = NONE, None, set()

    def __del__(self) -> None:
        if self._tab is not None:
            lock.abandoned.append(partial(_give_back, self._tab, self.amount))


def _give_back(tab: Tab, kept: Spend) -> None:
    tab.apply(Change(kept=NONE - kept, parties=-1))


class Hold:
    """One request's worst case. As a context manager it settles by itself, from how the block ended."""

    amount = NONE
    max_output: int | None = None
    """The output limit to send. None with no cap."""
    final = False
    """Whether this has to be the conversation's last turn."""
    settled = False
    taken_over = False
    """Whether a guarded HTTP client has seen the request."""
    last_turn: LastTurn | None = None
    drawn = NONE
    """What it took from ``last_turn``."""
    _token: "Token[Hold | None]"

    def __init__(self, request: ModelRequest, price: Price, tab: Tab, holders: tuple[object, ...]) -> None:
        self.request, self.price = request, price
        self._tab, self._holders = tab, holders

    @property
    def lowered(self) -> bool:
        """Whether a reply that ends at the output limit was cut by a cap, and not by the caller's own limit."""
        return self.max_output is not None and self.max_output < (self.request.max_output or inf)

    def cut_short(self) -> SpendExceeded:
        """The error for a reply that is useless because the limit was lowered."""
        rooms = [(cap, unit) for cap in self._tab.caps() for unit in UNITS if getattr(self.amount, unit)]
        cap, unit = min(rooms, key=lambda room: getattr(room[0].free, room[1]) / getattr(self.amount, room[1]))
        return SpendExceeded(
            f"the reply of {self.request.model!r} was cut off in a tool call, at the {self.max_output:,} output tokens "
            f"that {title(cap)} could afford.",
            path=cap.path,
            unit=unit,
            limit=getattr(cap.limit, unit),
            spent=getattr(cap.spent, unit),
        )

    def settle(self, usage: Usage | None) -> None:
        """Charge what was used, or the whole hold if that is not known. Only the first settlement counts."""
        if usage is None:
            self._end(Change(spent=self.amount), None)
        else:
            self._end(Change(self.price.cost(usage), input_tokens=usage.input, output_tokens=usage.output), usage)

    def release(self) -> None:
        """Charge nothing."""
        self._end(Change(), None)

    def fail(self, error: BaseException) -> None:
        if not self.settled:
            self.release() if cost_nothing(error) else self.settle(None)

    def _end(self, change: Change, usage: Usage | None) -> None:
        with lock:
            if self.settled:
                return
            self.settled = True
            last, change.model = self.last_turn, self.request.model
            if self.max_output is not None:
                change.held, change.holds, change.parties = NONE - self.amount, -1, -1 if last is None else 0
            if last is None:
                self._tab.apply(change, self._holders)
                return
            last.open_holds -= 1
            keep, caps = last.amount, self._tab.caps()
            if self.final and not change.spent:
                keep += smaller(self.drawn, self.amount)  # For the retry, or the backup.
            elif usage is not None and not last.open_holds:
                if keep:  # A reply with many tool calls needs more than was kept for it.
                    free = reduce(smaller, (cap.free for cap in caps), UNLIMITED)
                    keep += larger(NONE, free + self.amount - change.spent)
                so_far = usage.input + usage.output + last.margin
                keep = smaller(keep, self.price.worst(so_far, output_floor(self.request)))
            last.change_to(keep, self._tab, caps, change, self._holders)

    def __enter__(self) -> Self:
        self._token = open_hold.set(self)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        open_hold.reset(self._token)
        self.settle(None) if error is None else self.fail(error)

    def __del__(self) -> None:
        if not self.settled and self.amount:
            lock.abandoned.append(partial(self.settle, None))


def count_only(request: ModelRequest, tab: Tab) -> Hold:
    """A hold of nothing, for a request that no cap applies to."""
    return Hold(request, Price(request), tab, ())


class RequestClaim(SpendClaim[Hold]):
    def __init__(
        self, request: ModelRequest, last_turn: LastTurn | None = None, final: bool = False, patience: float = inf
    ) -> None:
        super().__init__(patience)
        self._request, self._last, self._final = request, last_turn, final
        self._price = Price(request)
        self.is_party = last_turn is None or not last_turn.is_party

    async def hold(self) -> Hold:
        caps = self.tab.caps()
        if not caps:
            return self._new_hold()
        await self._price.ready()
        self._check(caps)
        hold = await self.granted()
        await self.commit(hold.release)
        return hold

    def _check(self, caps: list[Meter]) -> None:
        for cap in caps:
            if cap.limit.dollars != inf:
                self._price.require(cap.path)
        if self._request.unbounded:
            log_once(
                f"a request to {self._request.model!r} has media, context held by the server or hosted tools. Their "
                "cost cannot be known beforehand, so it is charged afterwards and may pass a cap"
            )

    def _new_hold(self) -> Hold:
        hold = Hold(self._request, self._price, self.tab, self.holders)
        hold.final = self._final
        return hold

    def take(self, caps: list[Meter]) -> Hold:
        last = self._last
        if last is None or self._final:
            return self._take(caps, keeps=False)
        try:
            return self._take(caps, keeps=True)
        except SpendExceeded:
            if not last.started:
                raise
        self._final = True
        return self._take(caps, keeps=False)

    def _cost(self, output: int) -> Spend:
        return self._price.worst(self._request.input_tokens, output * self._request.choices)

    def _keep(self, output: int) -> Spend:
        request, last = self._request, self._last
        assert last is not None
        keep = self._price.worst(request.input_tokens + output + last.margin, output_floor(request))
        return larger(keep, last.amount) if last.open_holds else keep

    def _take(self, caps: list[Meter], *, keeps: bool) -> Hold:
        request, last = self._request, self._last

        def need(output: int) -> Spend:
            return self._cost(output) + self._keep(output) if keeps else self._cost(output)

        floor, output = output_floor(request), output_ceiling(request)
        least, most, span = need(floor), need(output), output - floor
        rooms = [cap.free + (NONE if last is None else last.amount_in(cap)) for cap in caps]
        short = [(cap, room) for cap, room in zip(caps, rooms, strict=True) if unit_over(least, room)]
        if short:
            for cap, room in short:
                try:
                    self.wait_if_it_helps(cap, least)
                except MustWait:
                    continue
                what = f"a request to {request.model!r}" + (" and a last turn after it" if keeps else "")
                raise exceeded(cap, what, least, room)
            raise MustWait(short[0][0])
        for cap, room in zip(caps, rooms, strict=True):
            for unit in UNITS:
                spare, wanted = getattr(room - least, unit), getattr(most - least, unit)
                # One share is left over, for whoever comes next and in case this request is lost.
                if (share := max(0.0, spare) / (max(1, cap.parties) + 1)) < wanted:
                    output = min(output, floor + int(span * share / wanted))
        if output > floor and any(unit_over(need(output), room) for room in rooms):
            output = floor  # A dearer tier begins in between.

        hold, amount = self._new_hold(), self._cost(output)
        change = Change(held=amount, holds=1, parties=1 if last is None else 0)
        if last is None:
            self.apply(change)
        else:
            hold.drawn = last.amount
            if not last.change_to(self._keep(output) if keeps else NONE, self.tab, caps, change, self.holders):
                raise MustWait
            last.started, last.open_holds = True, last.open_holds + 1
        hold.amount, hold.max_output, hold.last_turn = amount, output, last
        return hold


class _FitClaim(SpendClaim[int]):
    is_party = False

    def __init__(self, request: ModelRequest, last: LastTurn, patience: float) -> None:
        super().__init__(patience)
        self.request, self._last, self._price = request, last, Price(request)

    def take(self, caps: list[Meter]) -> int:
        last, tokens, floor = self._last, self.request.input_tokens, output_floor(self.request)
        for cap in caps:
            room = cap.free + last.amount_in(cap)
            if unit_over(need := self._price.worst(tokens, floor), room):
                self.wait_if_it_helps(cap, need)
                too_dear = bisect_left(range(tokens), True, key=partial(self._is_over, floor, room))
                tokens = max(0, too_dear - 1)
        if tokens:
            keep = larger(last.amount, self._price.worst(tokens, floor))
            if not last.change_to(keep, self.tab, caps, Change(), ()):
                raise MustWait
        return tokens

    def _is_over(self, floor: int, room: Spend, tokens: int) -> bool:
        return unit_over(self._price.worst(tokens, floor), room) is not None


async def hold_request(
    request: ModelRequest, last_turn: LastTurn | None = None, final: bool = False, patience: float = inf
) -> Hold:
    """Hold a request's worst case against the caps around the caller. With no cap, the hold only counts.

    With ``last_turn``, a request that is not ``final`` also keeps enough for a final one after it, and becomes the
    final one if that does not fit. Others' holds are first waited for, at most ``patience`` seconds.
    """
    return await RequestClaim(request, last_turn, final, patience).hold()
