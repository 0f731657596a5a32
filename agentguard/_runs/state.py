"""What a journal says about a run, folded from its records."""

from collections.abc import Iterable
from typing import NamedTuple

from agentguard._runs import records as kinds
from agentguard._runs.records import FINAL, SUBSTITUTE, Record


class Effect(NamedTuple):
    """A call of a step that is not idempotent."""

    function: bytes
    scope: bytes | None
    """Stands for the keyed calls and scan items around it. None if this call has a ``key`` itself."""
    ancestors: tuple[bytes, ...]


class State:
    def __init__(self, records: Iterable[Record] = ()) -> None:
        self.version: str | int | None = None
        self.nonce = b""
        self.sessions = 0
        self.control: list[Record] = []
        self.trace: dict[str, str] = {}
        self.finished = False
        self.results: dict[bytes, tuple[int, bytes]] = {}
        self.partials: dict[bytes, bytes] = {}
        self.effects: dict[bytes, Effect] = {}
        self.unsettled: set[bytes] = set()
        self.fell_back: set[bytes] = set()
        self.interrupted: dict[bytes, Record] = {}
        """Calls that were running when the latest session died."""
        self.labels: dict[bytes, set[str]] = {}
        """The labels that earlier sessions gave to like calls, less those that this one has met again."""
        for record in records:
            self.apply(record)

    @property
    def made_effects(self) -> bool:
        return bool(self.effects or self.fell_back)

    @property
    def calls(self) -> set[bytes]:
        return self.results.keys() | self.effects.keys()

    def was_acted_on(self, unsettled: bytes) -> bool:
        """Whether the run has gone on with an unsettled call's fallback value, which must then keep replaying."""
        return unsettled in self.results and self.results[unsettled][0] == FINAL

    def apply(self, record: Record) -> None:
        kind, call = record[:2]
        if kind == kinds.RESULT:
            self.results[call] = record[8:]
            self.interrupted.pop(call, None)
            if record[8] != SUBSTITUTE:
                self.unsettled.discard(call)
            if record[8] == FINAL:
                self.partials.pop(call, None)
        elif kind == kinds.CONTROL:
            self.control.append(record)
        elif kind == kinds.RUNNING:
            self.interrupted[call] = record
        elif kind == kinds.INTENT:
            self.interrupted[call] = record
            self.unsettled.add(call)
            self.effects[call] = Effect(*record[6:])
        elif kind == kinds.FAILURE:
            self.interrupted.pop(call, None)
        elif kind == kinds.FALLBACK:
            self.fell_back.add(call)
        elif kind in (kinds.CLEARED, kinds.RERUN):
            self.unsettled.discard(call)
            self.effects.pop(call, None)
            if kind == kinds.RERUN:
                self.results.pop(call, None)
                self.fell_back.discard(call)
        elif kind == kinds.SETTLED:
            self.unsettled.discard(call)
            if not self.was_acted_on(call):
                self.results[call] = FINAL, record[2]
        elif kind == kinds.PINNED:
            for pinned in record[1]:
                if pinned in self.results:
                    self.results[pinned] = FINAL, self.results[pinned][1]
        elif kind == kinds.PARTIAL:
            self.partials[call] = record[2]
        elif kind == kinds.LABEL:
            self.labels.setdefault(call, set()).add(record[2])
        elif kind == kinds.OPEN:
            self.version, self.nonce = record[2:]
        elif kind == kinds.SESSION:
            self.sessions += 1
            self.trace = self.trace or record[2]
            self.finished = False
            self.interrupted = {}
        elif kind == kinds.CLOSE:
            self.finished = record[3]
