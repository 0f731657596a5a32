"""The journal's format: each record is a sealed msgpack array, its kind and then these fields.

Times are Unix times. ``value`` is the codec's bytes. A call's ``parent`` is empty at the top of the run.

    OPEN      format, version, nonce
    SESSION   time, trace headers
    CLOSE     time, outcome, finished
    RUNNING   call, parent, name, stage, time                                an idempotent call that is taking a while
    INTENT    call, parent, name, stage, time, function, scope, ancestors    an effect is about to start
    RESULT    call, parent, name, stage, time, seconds, attempts, standing, value
    FAILURE   call, parent, name, stage, time, seconds, attempts, outcome, error type
    FALLBACK  call                                                           an effect's fallback is about to start
    CLEARED   call                                                           the effect did not happen
    RERUN     call                                                           settled: it may run again
    SETTLED   call, value
    PINNED    calls                                                          provisional results that were acted on
    PARTIAL   call, value
    NOTE      name, value
    LABEL     likeness, label                                                a model's id for a tool call
"""

from collections.abc import Iterator
from typing import Any

import msgpack

from agentguard._base.errors import CorruptData
from agentguard._codec.seals import unseal
from agentguard._stores.protocol import Store

FORMAT = 1

OPEN, SESSION, CLOSE, RUNNING, INTENT, RESULT, FAILURE, FALLBACK = range(8)
CLEARED, RERUN, SETTLED, PINNED, PARTIAL, NOTE, LABEL = range(8, 15)

# A result's standing.
FINAL, PROVISIONAL, SUBSTITUTE = range(3)
"""``SUBSTITUTE`` is a fallback's value; ``PROVISIONAL`` that of a call inside which something degraded."""

Record = tuple[Any, ...]


def read(store: Store, run_id: str) -> Iterator[Record]:
    unpack = msgpack.unpackb
    for position, sealed in enumerate(store.read(run_id)):
        try:
            record = unpack(unseal(sealed, position), use_list=False, unicode_errors="surrogatepass")
            if position == 0 and record[:2] != (OPEN, FORMAT):
                raise ValueError(f"its format is {record[1]!r}, and this version of agentguard reads {FORMAT}")
        except (CorruptData, ValueError) as error:
            raise CorruptData(f"run {run_id!r} cannot be read at record {position}: {error}") from error
        yield record


def new_packer() -> Any:
    # A name may hold a file name that is not valid Unicode.
    return msgpack.Packer(unicode_errors="surrogatepass", buf_size=4096)


RETRY, MATCH, CONTROL = 22, 23, 25


def item_of(record: Record) -> str | None:
    return None
