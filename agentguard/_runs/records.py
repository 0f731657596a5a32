"""The journal's format: each record is a sealed msgpack array, its kind and then these fields.

Times are Unix times. ``value`` is the codec's bytes. A call's ``parent`` is empty at the top of the run.

    OPEN        format, version, nonce
    SESSION     time, trace headers
    CLOSE       time, outcome, finished
    RUNNING     call, parent, name, stage, time, place                        an idempotent call has started
    INTENT      call, parent, name, stage, time, function, scope, ancestors, place        an effect is about to start
    RESULT      call, parent, name, stage, time, seconds, attempts, standing, value, place, changes to arguments
    FAILURE     call, parent, name, stage, time, seconds, attempts, outcome, error type, place
    FALLBACK    call                        an effect's fallback is about to start
    CLEARED     call                        the effect did not happen
    RERUN       call                        settled: it may run again
    SETTLED     call, value
    PINNED      calls                       provisional results that were acted on
    PARTIAL     call, value
    NOTE        name, value
    LABEL       likeness, label             a model's id for a tool call
    STEP        the fields of ``SavedStep``
    BRANCH      group, label, the fields of ``Opener``     a branch or a scan has been entered for the first time
    MOVED       call, parent, place         a saved call has been met in another place
    PIN         call, try, the fields of ``Pin``       a failure was acted on
    UNPIN       pins, within                a pin is a (call, try); effects after it inside ``within`` stop binding.
                                            A wait that timed out counts as the pin (call, 0)
    INCOMPLETE  time                        an incomplete scan or plan was acted on. A wait that timed out adds: call
    ESCAPED     pins                        the pinned failures behind the error that ended a session
    RETRY       time                        by a person. A task engine's adds: attempt, refresh, has new arguments
    MATCH       call                        calls of its step replay by position from now on
    ITEMS       call, count before, value   more items of a running stream were acted on
    KEPT        name, value
    CONTROL     tag, fields                 run control's own
    SPEND       caps, tokens, dollars       a change in what has been spent
    CAP         cap, tokens, dollars, path

Format 1, of release 0.1.0, ends with LABEL and has no ``place`` or ``changes``. That release skips kinds that it does
not know, so records are now sealed with a version that it refuses. A new kind needs no new format: it is refused too.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgpack

from agentguard._base.errors import CorruptData
from agentguard._codec.seals import unseal
from agentguard._stores.protocol import Store

FORMAT = 2

KINDS = range(29)
OPEN, SESSION, CLOSE, RUNNING, INTENT, RESULT, FAILURE, FALLBACK, CLEARED, RERUN, SETTLED, PINNED, PARTIAL = KINDS[:13]
NOTE, LABEL, STEP, BRANCH, MOVED, PIN, UNPIN, INCOMPLETE, ESCAPED, RETRY, MATCH, KEPT, CONTROL = KINDS[13:26]
SPEND, CAP, ITEMS = KINDS[26:]

# A result's standing.
FINAL, PROVISIONAL, SUBSTITUTE = range(3)
"""``SUBSTITUTE`` is a fallback's value; ``PROVISIONAL`` that of a call inside which something degraded."""

# A place's flags.
KEYED = 1
ASIDE = 2
"""Made in another task than the one that its branch began in."""
OTHER_THREAD = 4
OVERLAPPED = 8
"""Other calls of its branch ran at the same time."""
DETOUR = 16
"""Made where an earlier session had made another call, which led to an effect."""

# A pin's kind.
RAISED, FELL_BACK, CANCELLED, EXPIRED = range(4)

Record = tuple[Any, ...]
Labels = tuple[bytes, ...]
PinId = tuple[bytes, int]


class Place(NamedTuple):
    """Where a call was made, which is how it is told from identical ones."""

    same: bytes
    """What identical calls share. Empty if that is the call's own id."""
    number: int
    """How many identical calls had been given an id before it."""
    group: bytes
    """The calls that it is counted with. Empty if they are those of its parent's body."""
    step: bytes
    labels: Labels
    """The branches around it inside its group."""
    after: bytes
    """The call that ended before it in its task."""
    hint: bytes
    """For a task's first call, a digest of that task's arguments."""
    flags: int
    gap: float
    """The seconds since ``after`` ended."""
    reached: float
    """The seconds since its branch began."""
    session: int
    fields: dict[str, bytes] | None
    """Digests of the fields of ``self`` and of captured values."""
    item: str | None
    """What ``scan(label=...)`` called its item."""


class Opener(NamedTuple):
    """Where the task stood that entered a branch or a scan."""

    hint: bytes = b""
    """Empty unless it is a side task."""
    after: bytes = b""
    gap: float = 0.0


class SavedStep(NamedTuple):
    digest: bytes
    module: str
    qualname: str
    name: str
    defaults: dict[str, bytes]
    """The fingerprint of each default, as this run first saw it."""


class Pin(NamedTuple):
    """A failure that replays."""

    kind: int
    detail: Any
    """The saved error; for ``CANCELLED``, how long to wait for the cancellation; for ``EXPIRED``, an ``Expiry``."""
    not_performed: bool = False
    changes: bytes | None = None
    items: bytes | None = None
    """What a stream had yielded."""


class Expiry(NamedTuple):
    name: str | None
    elapsed: float
    error: tuple[str, str, float, float, bytes | None]
    """The text, reason, limit, elapsed time and partial result of its ``BudgetExceeded``."""
    gap: float
    """The seconds between the last start or end of a call inside, and the expiry."""
    tails: tuple[tuple[bytes, int, bool], ...]
    """Each task's last call, in order: its id, how many budgets lay between it and this one, and whether it was cut."""


PLACE_AT = {RUNNING: 6, INTENT: 9, RESULT: 10, FAILURE: 10}


def item_of(record: Record) -> str | None:
    """The label of the scan item that a call's record was made for."""
    at = PLACE_AT[record[0]]
    return Place(*record[at]).item if len(record) > at else None


def read(store: Store, run_id: str) -> Iterator[Record]:
    unpack, kinds = msgpack.unpackb, frozenset(KINDS)
    unread = deque(store.read(run_id))  # Each is let go once it is read, or a large run would be in memory twice.
    for position in range(len(unread)):
        try:
            record = unpack(unseal(unread.popleft(), position), use_list=False, unicode_errors="surrogatepass")
            if position == 0 and (record[0] != OPEN or record[1] not in range(1, FORMAT + 1)):
                raise ValueError(f"its format is {record[1]!r}, and this version of agentguard reads up to {FORMAT}")
            if record[0] not in kinds:
                raise ValueError(f"a later version of agentguard wrote a record of kind {record[0]!r}: upgrade")
        except (CorruptData, ValueError) as error:
            raise CorruptData(f"run {run_id!r} cannot be read at record {position}: {error}") from error
        yield record


def new_packer() -> Any:
    # A name may hold a file name that is not valid Unicode.
    return msgpack.Packer(unicode_errors="surrogatepass", buf_size=4096)
