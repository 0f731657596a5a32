"""What others leave for a run, kept as blobs so that it works on every store and needs no lease.

    signals/RUN NAME TIME   a signal that no wait has taken; NAME is a digest, and TIME orders the queue
    cancelled/RUN           the run is cancelled
    deleted/RUN             the run made effects and was deleted
    bells/RUN KIND RANDOM   tells the run's live owner to look; all that an owner's process has to poll

Tabs separate the parts. RUN is the run's id, or a digest if the id is too long for a key. Each blob is a sealed
msgpack array of the format, the run's id, a Unix time and a payload.
"""

import os
import threading
import time
from hashlib import blake2b
from typing import NamedTuple
from urllib.parse import quote

import msgpack

from agentguard._base.errors import CorruptData
from agentguard._codec.seals import seal, unseal
from agentguard._stores.protocol import Store

SIGNALS, CANCELLED, DELETED, BELLS = "signals/", "cancelled/", "deleted/", "bells/"
SIGNAL_BELL, CANCEL_BELL = "signal", "cancel"

_FORMAT = 1
_LONGEST_IN_KEY = 150  # Some S3 servers allow 255 bytes, after quoting.
_DIGESTED = "\n"  # No run id holds this.
_ordering = threading.local()


class Message(NamedTuple):
    run_id: str
    sent_at: float
    payload: bytes


def digest(text: str) -> str:
    return blake2b(text.encode(errors="surrogatepass"), digest_size=12).hexdigest()


def address(run_id: str) -> str:
    """How keys name a run."""
    return run_id if len(run_id) < 12 or len(quote(run_id, safe="")) <= _LONGEST_IN_KEY else _DIGESTED + digest(run_id)


def parts(key: str) -> list[str]:
    """The run's address, and what follows it."""
    return key.partition("/")[2].split("\t")


def _put(store: Store, key: str, run_id: str, payload: bytes = b"") -> None:
    store.put_blob(key, seal(msgpack.packb((_FORMAT, run_id, time.time(), payload))))


def read(store: Store, key: str) -> Message | None:
    data = store.get_blob(key)
    if data is None:
        return None
    try:
        form, *fields = msgpack.unpackb(unseal(data))
        if form != _FORMAT:
            raise CorruptData("it was written by a later version")
    except CorruptData as error:
        raise CorruptData(f"the blob {key!r} in {store.url} cannot be read: {error}") from error
    return Message(*fields)


def run_id_in(store: Store, key: str) -> str:
    run = parts(key)[0]
    message = read(store, key) if run.startswith(_DIGESTED) else None
    return run if message is None else message.run_id


def put_signal(store: Store, run_id: str, name: str, value: bytes) -> None:
    _ordering.last = moment = max(time.time_ns(), getattr(_ordering, "last", 0) + 1)
    _put(store, f"{SIGNALS}{address(run_id)}\t{digest(name)}\t{moment:020}{os.urandom(4).hex()}", run_id, value)


def signal_keys(store: Store, run_id: str, name_digest: str = "") -> list[str]:
    """The oldest of each name first."""
    return store.blob_keys(f"{SIGNALS}{address(run_id)}\t{name_digest}")


def ring(store: Store, run_id: str, kind: str) -> None:
    _put(store, f"{BELLS}{address(run_id)}\t{kind}\t{os.urandom(6).hex()}", run_id)


def mark_cancelled(store: Store, run_id: str, reason: str) -> None:
    _put(store, CANCELLED + address(run_id), run_id, reason.encode(errors="backslashreplace"))


def cancellation(store: Store, run_id: str) -> str | None:
    """Why the run is cancelled, if it is."""
    message = read(store, CANCELLED + address(run_id))
    return None if message is None else message.payload.decode()


def mark_deleted(store: Store, run_id: str) -> None:
    _put(store, DELETED + address(run_id), run_id)


def deletion(store: Store, run_id: str) -> Message | None:
    return read(store, DELETED + address(run_id))


def discard(store: Store, run_id: str, *, signals: bool, deletion: bool) -> None:
    """Remove a run's cancellation, and what else is asked for."""
    marks = (CANCELLED, DELETED) if deletion else (CANCELLED,)
    keys = [key for mark in marks if store.get_blob(key := mark + address(run_id)) is not None]
    if keys := keys + (signal_keys(store, run_id) if signals else []):
        store.delete_blobs(keys)
