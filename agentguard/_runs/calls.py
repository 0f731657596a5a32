"""One call's place in a journal: its identity, and the rules for replaying and saving it."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import anyio.lowlevel

from agentguard._base.errors import CheckpointError, CorruptData, OutcomeUnknown
from agentguard._budgets.context import NOTHING
from agentguard._codec.decoding import decode
from agentguard._codec.encoding import encode
from agentguard._codec.fingerprints import fingerprint
from agentguard._codec.known import KnownTypes
from agentguard._runs import records
from agentguard._runs.journal import Journal
from agentguard._runs.records import FINAL, PROVISIONAL, SUBSTITUTE, Record
from agentguard._runs.state import Effect

PARTIAL_INTERVAL = 1.0
PARTIAL_SHARE = 0.02
"""Partial results are saved at most once a second, and at most once per this share of the time taken so far."""


@dataclass(frozen=True, slots=True)
class Identity:
    """What all calls of one step have in common."""

    name: str
    digest: bytes
    idempotent: bool
    types: KnownTypes


def digest_of(data: bytes) -> bytes:
    return blake2b(data, digest_size=16).digest()


def idempotency_key(nonce: bytes, call: bytes) -> str:
    return digest_of(nonce + call).hex()


class Branch:
    """Where calls are made and counted: the top of a run, one attempt of a call, or its fallback."""

    __slots__ = ("counts", "entry", "first_owners", "given_back", "journal", "key", "loose", "owners")

    def __init__(self, journal: Journal, entry: "Entry | None" = None, key: bytes = b"") -> None:
        self.journal = journal
        self.entry = entry
        self.key = key
        self.counts: dict[bytes, int] = {}
        self.given_back: dict[bytes, list[bytes]] = {}
        self.first_owners: dict[bytes, tuple[object, object]] = {}
        self.owners: dict[bytes, tuple[object, object]] = {}
        self.loose = False
        """Whether a call made here ended without a result."""

    def scope(self) -> bytes:
        """Effects are compared with the earlier ones of the same scope, to notice a run that has diverged."""
        entry = self.entry
        if entry is None:
            return b""
        scope = entry.key if entry.distinct else entry.scope()
        return scope if self.key == entry.key else digest_of(scope + b"fallback")

    def call(
        self, identity: Identity, arguments: bytes, owner: tuple[object, object] | None, distinct: bool, stage: str
    ) -> "Entry":
        """``owner`` is the function and its receiver, which are not fingerprinted; None if ``key`` stands for them."""
        self.journal.check_open()
        same = digest_of(self.key + identity.digest + arguments)
        earlier = self.counts.get(same, 0)
        if owner is not None:
            self._check_owner(identity, same, owner, earlier)
        if earlier and self.given_back.get(same):
            key = self.given_back[same].pop()
        else:
            self.counts[same] = earlier + 1
            key = digest_of(b"%b%d" % (same, earlier)) if earlier else same
        return Entry(self, identity, same, key, distinct, stage)

    def repeats(self, likeness: object, label: str) -> bool:
        """Whether an earlier session made a like call under another label, which has not been met again. True once."""
        like = digest_of(self.key + fingerprint(likeness))
        unmet = self.journal.state.labels.get(like)
        if not unmet:
            self.journal.note((records.LABEL, like, label))
            return False
        if label in unmet:
            unmet.remove(label)
            return False
        unmet.clear()
        return True

    def _check_owner(self, identity: Identity, same: bytes, owner: tuple[object, object], earlier: int) -> None:
        first = self.first_owners.setdefault(identity.digest, owner)
        known = self.owners.get(same, first)
        if known[0] is owner[0] and known[1] is owner[1]:
            return
        if earlier:
            what = "functions" if known[0] is not owner[0] else "objects"
            raise CheckpointError(
                f"step {identity.name!r} was called with the same arguments on two different {what} in run "
                f"{self.journal.run_id!r}. Captured variables and self are not part of a call's identity, so one "
                "could be given the other's result: tell them apart with name= or key="
            )
        self.owners[same] = owner


class Entry:
    """One call."""

    pending_partial: Any = NOTHING
    partial_due = 0.0
    announced = False
    item: Any = NOTHING
    """The item of the scan that this call was made for."""
    acts_at_first_item: int | None = None
    value_of_failure: bytes | None = None
    inner_results: list[bytes] | None = None

    def __init__(self, branch: Branch, identity: Identity, same: bytes, key: bytes, distinct: bool, stage: str) -> None:
        self.journal = branch.journal
        self.branch = branch
        self.identity = identity
        self.same = same
        self.key = key
        self.distinct = distinct
        self.stage = stage
        self.started = time.time()

    def _head(self, kind: int) -> Record:
        parent = self.branch.entry
        return kind, self.key, parent.key if parent else b"", self.identity.name, self.stage, self.started

    def _ancestors(self) -> "Iterator[Entry]":
        entry = self.branch.entry
        while entry is not None:
            yield entry
            entry = entry.branch.entry

    def _effect(self) -> Effect:
        ancestors = tuple(entry.key for entry in self._ancestors())[::-1]
        return Effect(self.identity.digest, None if self.distinct else self.scope(), ancestors)

    def scope(self) -> bytes:
        if self.item is NOTHING:
            return self.branch.scope()
        try:
            return digest_of(self.branch.scope() + fingerprint(self.item))
        except CheckpointError:
            return self.key  # Nothing says which item this is, but the scan says that it is a separate one.

    def _decode(self, value: bytes) -> Any:
        try:
            return decode(value, self.identity.types)
        except CheckpointError as error:
            kind = CorruptData if isinstance(error, CorruptData) else CheckpointError
            where = f"step {self.identity.name!r} in run {self.journal.run_id!r}"
            raise kind(f"what was saved for {where} cannot be loaded: {error}") from error

    def _encode(self, what: str, value: object) -> bytes:
        try:
            return encode(value, self.identity.types)
        except CheckpointError as error:
            raise CheckpointError(f"the {what} of step {self.identity.name!r} cannot be saved: {error}") from error

    def snapshot(self, item: object) -> Any:
        """A copy of a stream's item, safe from what its consumer does to it."""
        if self.acts_at_first_item is None:
            self.acts_at_first_item = self.journal.acts
        return self._decode(self._encode("item", item))

    def idempotency_key(self) -> str:
        return idempotency_key(self.journal.state.nonce, self.key)

    def new_branch(self, *, for_fallback: bool = False) -> Branch:
        return Branch(self.journal, self, digest_of(self.key + b"fallback") if for_fallback else self.key)

    # Before it runs

    def replay(self) -> Any:
        """Return the saved result, or ``NOTHING`` if the step has to run."""
        journal, key = self.journal, self.key
        if key in journal.state.effects:
            journal.ledger.match(key, journal.state.effects[key])
        saved = journal.state.results.get(key)
        if saved is not None and saved[0] == FINAL:
            if key in journal.ledger.beneath:
                journal.ledger.close(key)
            return self._decode(saved[1])
        if key in journal.ledger.beneath:
            journal.ledger.enter(key)
        journal.unacted_failures.pop(key, None)
        journal.running[self] = None
        return NOTHING

    @property
    def unsettled(self) -> bool:
        return self.key in self.journal.state.unsettled

    def outcome_unknown(self) -> OutcomeUnknown:
        run_id, call_id, name = self.journal.run_id, self.key.hex(), self.identity.name
        return OutcomeUnknown(
            f"step {name!r} in run {run_id!r} started and did not return, so its effect may or may not have happened. "
            f"Find out, then settle call {call_id} with agentguard.runs.settle() or `agentguard runs settle`. "
            "If repeating the step is harmless, mark it idempotent=True",
            run_id=run_id,
            call_id=call_id,
            step=name,
        )

    async def intend(self) -> None:
        """Make it durable that an effect is about to start."""
        journal, effect = self.journal, self._effect()
        if journal.ledger.diverges(effect):
            await anyio.lowlevel.checkpoint()  # Calls made beside this one may be the earlier ones.
            if journal.ledger.diverges(effect):
                raise CheckpointError(
                    f"run {journal.run_id!r} has diverged: step {self.identity.name!r}, which is not idempotent, was "
                    "called with new arguments while its earlier calls have not been made again. If the arguments "
                    "change by themselves (a timestamp, say) or this is a separate effect, identify calls with key="
                )
        if self.unsettled:
            raise self.outcome_unknown()
        journal.log.check_effects()
        journal.acted_on()
        self.announced = True
        journal.state.unsettled.add(self.key)
        if effect.ancestors:
            journal.state.effects[self.key] = effect
            journal.ledger.add(self.key, effect)
        try:
            await journal.commit((*self._head(records.INTENT), *effect))
        except BaseException:
            self.not_performed()
            raise

    def not_performed(self) -> None:
        self.journal.clear(self.key, self._effect())

    def settle_if_acted_on(self, value: object) -> None:
        """Have ``value`` stand for this call's result, if the call fails and the run then acts as if it knew how."""
        self.value_of_failure = self._encode("result", value)

    def start_over(self) -> None:
        if self.key in self.journal.ledger.beneath:
            self.journal.ledger.retry(self.key)

    # An effect's fallback, which runs at most once

    def saved_substitute(self) -> Any:
        saved = self.journal.state.results.get(self.key)
        return NOTHING if saved is None else self._decode(saved[1])

    async def claim_fallback(self) -> bool:
        if self.key in self.journal.state.fell_back:
            return False
        self.journal.state.fell_back.add(self.key)
        await self.journal.commit((records.FALLBACK, self.key))
        return True

    # While it runs

    def last_partial(self) -> Any:
        saved = self.journal.state.partials.get(self.key)
        return None if saved is None else self._decode(saved)

    def offer(self, partial: object) -> None:
        if time.time() < self.partial_due:
            self.pending_partial = partial
        else:
            self.journal.note(self._partial_record(partial))

    def _partial_record(self, partial: object) -> Record:
        self.pending_partial = NOTHING
        value = self.journal.state.partials[self.key] = self._encode("partial result", partial)
        now = time.time()
        self.partial_due = now + max(PARTIAL_INTERVAL, PARTIAL_SHARE * (now - self.started))
        return records.PARTIAL, self.key, value

    def _pending_partial_records(self) -> list[Record]:
        partial = self.pending_partial
        try:
            return [] if partial is NOTHING else [self._partial_record(partial)]
        except Exception:
            self.partial_due = 0.0  # So that the next heartbeat raises, where the user sees it.
            return []

    def overdue_records(self, before: float) -> list[Record]:
        overdue = self._pending_partial_records() if time.time() >= self.partial_due else []
        if not self.announced and self.identity.idempotent and self.started < before:
            self.announced = True
            overdue.append(self._head(records.RUNNING))
        return overdue

    # When it ends

    async def save(self, result: object, attempts: int, substitute: bool, degraded: bool) -> None:
        journal, key = self.journal, self.key
        # An effect cannot be made again for a better result.
        standing = SUBSTITUTE if substitute else PROVISIONAL if degraded and self.identity.idempotent else FINAL
        value = self._encode("result", result)
        self._stop(keep_partial=standing != FINAL)
        record = *self._head(records.RESULT), time.time() - self.started, attempts, standing, value
        try:
            await journal.commit(record, outlast_cancellation=True)
        finally:
            # Also if cancelled meanwhile: the record is on its way, and a retry must not take the call for lost.
            self._remember(standing, value)
        if standing != FINAL:
            journal.unacted[key] = None
            if self.acts_at_first_item not in (None, journal.acts):
                journal.acted_on()  # A stream's items are acted on before it is saved.

    def _remember(self, standing: int, value: bytes) -> None:
        """Keep in memory only what this session may ask for again: the results inside calls that may be retried."""
        state, parent = self.journal.state, self.branch.entry
        if standing != SUBSTITUTE:
            state.unsettled.discard(self.key)
        if parent is not None:
            state.results[self.key] = standing, value
            if parent.inner_results is None:
                parent.inner_results = []
            parent.inner_results.append(self.key)
        if standing == FINAL:
            state.partials.pop(self.key, None)
            for inner in self.inner_results or ():
                state.results.pop(inner, None)
            if self.key in self.journal.ledger.beneath:
                self.journal.ledger.close(self.key)

    def fail(self, attempts: int, outcome: str, error_type: str | None) -> None:
        self.branch.loose = True
        if self in self.journal.running:
            self._stop(keep_partial=True)
            seconds = time.time() - self.started
            self.journal.note((*self._head(records.FAILURE), seconds, attempts, outcome, error_type))
            if self.value_of_failure is not None and outcome == "error":
                self.journal.unacted_failures[self.key] = self.value_of_failure
            if not self.identity.idempotent and not self.unsettled:
                # Nothing happened, so the next identical call is this one again. Otherwise a resumed run would
                # make this call for real and then replay that one: two effects for one.
                self.branch.given_back.setdefault(self.same, []).append(self.key)

    def _stop(self, *, keep_partial: bool) -> None:
        self.journal.running.pop(self, None)
        if keep_partial:
            for record in self._pending_partial_records():
                self.journal.note(record)
