"""Models in a store, and the turns that processes take at training them."""

import time
from dataclasses import astuple, dataclass, replace

import msgpack

from agentguard._base.errors import CorruptData
from agentguard._codec.seals import seal, unseal
from agentguard._stores.protocol import Store

_MODELS = "models/1/onnx/"
_TURNS = "models/1/turns/"
KEPT = 3
TURN_SECONDS = 300.0
"""A turn that has not ended after this long belonged to a process that died."""


def keys(store: Store) -> list[str]:
    """Oldest first."""
    return _numbered(store, _MODELS)


def fetch(store: Store, key: str) -> bytes | None:
    blob = store.get_blob(key)
    return None if blob is None else unseal(blob)


def publish(store: Store, model: bytes) -> str:
    """Store the next version, and return its key."""
    while True:
        earlier = keys(store)
        key = f"{_MODELS}{_last_number(earlier) + 1:010}"
        if store.put_blob(key, seal(model), if_absent=True):
            _drop_old(store, earlier)
            return key


@dataclass(frozen=True, slots=True)
class TrainingTurn:
    number: int = 0
    began: float = 0.0
    ended: float | None = 0.0
    rows: int = 0
    """How many rows it trained on."""

    @property
    def key(self) -> str:
        return f"{_TURNS}{self.number:010}"

    def blob(self) -> bytes:
        return seal(msgpack.packb(astuple(self)))


def last_turn(store: Store) -> TrainingTurn:
    turn = TrainingTurn(_last_number(_numbered(store, _TURNS)))
    blob = store.get_blob(turn.key) if turn.number else None
    try:
        return turn if blob is None else TrainingTurn(*msgpack.unpackb(unseal(blob)))
    except CorruptData:
        return turn


def take_turn(store: Store, after: TrainingTurn, rows: int, longest: float = TURN_SECONDS) -> TrainingTurn | None:
    """Of all the processes that ask for the turn ``after`` one, a single one gets it."""
    now = time.time()
    if after.ended is None and abs(now - after.began) < longest:
        return None
    turn = TrainingTurn(after.number + 1, now, None, rows)
    if not store.put_blob(turn.key, turn.blob(), if_absent=True):
        return None
    turns = _numbered(store, _TURNS)
    _drop_old(store, turns[:-1])
    # A process that was held up for long may have written a number that was used and dropped meanwhile.
    return turn if turns[-1] == turn.key else None


def end_turn(store: Store, turn: TrainingTurn) -> TrainingTurn:
    ended = replace(turn, ended=time.time())
    store.put_blob(ended.key, ended.blob())
    return ended


def _numbered(store: Store, prefix: str) -> list[str]:
    return [key for key in store.blob_keys(prefix) if key.removeprefix(prefix).isdecimal()]


def _last_number(keys: list[str]) -> int:
    return int(keys[-1].rpartition("/")[2]) if keys else 0


def _drop_old(store: Store, earlier: list[str]) -> None:
    if old := earlier[: 1 - KEPT]:
        store.delete_blobs(old)
