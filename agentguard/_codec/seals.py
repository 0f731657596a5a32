"""A version and a checksum around stored bytes."""

import struct
from zlib import crc32

from agentguard._base.errors import CorruptData

_VERSION = 1
_HEADER = struct.Struct(">BI")


def seal(payload: bytes, position: int = 0) -> bytes:
    """Protect a payload against damage, and against being read at any other ``position``."""
    return _HEADER.pack(_VERSION, crc32(payload, position)) + payload


def unseal(record: bytes, position: int = 0) -> bytes:
    """Return the payload that was sealed at ``position``, or raise ``CorruptData``."""
    if len(record) < _HEADER.size:
        raise CorruptData("a stored record is damaged: it was cut short")
    version, checksum = _HEADER.unpack_from(record)
    if version != _VERSION:
        raise CorruptData(f"a stored record is damaged, or was written by a later version (its format is {version})")
    payload = record[_HEADER.size :]
    if crc32(payload, position) != checksum:
        raise CorruptData("a stored record is damaged or out of place: its checksum does not match")
    return payload
