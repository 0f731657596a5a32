"""A version and a checksum around stored bytes."""

import struct
from collections.abc import Sequence
from zlib import crc32

from agentguard._base.errors import CorruptData

_HEADER = struct.Struct(">BI")
_PAYLOAD = slice(_HEADER.size, None)

JOURNAL_VERSION = 2
"""Release 0.1.0 skips the kinds of record that it does not know, but refuses a seal of this version."""


def seal(payload: bytes, position: int = 0, version: int = 1) -> bytes:
    """Put a version and a checksum before some bytes.

    Args:
        payload: The bytes to protect against damage.
        position: Their place in a sequence. Reading them at any other place fails.
        version: The seal's version, 1 or 2.
    """
    return _HEADER.pack(version, crc32(payload, position) ^ (version - 1)) + payload


def seal_pieces(pieces: Sequence[bytes], position: int, version: int) -> bytes:
    """As ``seal`` of the pieces joined, with one copy less."""
    checksum = position
    for piece in pieces:
        checksum = crc32(piece, checksum)
    return b"".join((_HEADER.pack(version, checksum ^ (version - 1)), *pieces))


def unseal(record: bytes, position: int = 0) -> bytes:
    """Return the payload that ``seal`` was given.

    Args:
        record: What ``seal`` returned.
        position: The place that it was sealed at.

    Raises:
        CorruptData: The record is damaged, cut short, out of place, or of a later version.
    """
    try:
        version, checksum = _HEADER.unpack_from(record)
    except struct.error:
        raise CorruptData("a stored record is damaged: it was cut short") from None
    if not 1 <= version <= JOURNAL_VERSION:
        raise CorruptData(f"a stored record is damaged, or was written by a later version (its format is {version})")
    payload = record[_PAYLOAD]
    if crc32(payload, position) ^ (version - 1) != checksum:
        raise CorruptData("a stored record is damaged or out of place: its checksum does not match")
    return payload
