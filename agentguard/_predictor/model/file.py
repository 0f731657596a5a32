"""The envelope of a model file: ONNX with agentguard's entries in its metadata, the last of them a checksum.

Protocol buffers merge when they are joined, so an entry is added by appending it. That needs no ``onnx`` package,
and lets a damaged file be refused before any parser sees it.
"""

import hashlib

from agentguard._base.errors import ModelError

MODEL_ENTRY = "agentguard.model"
PROFILES_ENTRY = "agentguard.profiles"
FORMAT = 1
LARGEST_FILE = 1 << 30
EMPTY_GRAPH = (
    b'\x08\x08:V\n\x1f\n\x06inputs\x12\x0bcorrections"\x08Identity\x12\nagentguardZ\x10\n\x06inputs\x12\x06\n\x04\x08\x01'
    b"\x12\x00b\x15\n\x0bcorrections\x12\x06\n\x04\x08\x01\x12\x00B\x02\x10\r"
)
"""An ONNX model of one ``Identity`` node, which carries the profiles when nothing has been trained."""


def _field(number: int, content: bytes) -> bytes:
    """One protocol buffer field."""
    head, rest = bytearray([number << 3 | 2]), len(content)
    while rest > 127:
        head.append(rest & 127 | 128)
        rest >>= 7
    return bytes(head) + bytes([rest]) + content


def entry(key: str, value: str) -> bytes:
    return _field(14, _field(1, key.encode()) + _field(2, value.encode()))


def _checksum(body: bytes) -> bytes:
    return entry("agentguard.sha256", hashlib.sha256(body).hexdigest())


def seal(body: bytes) -> bytes:
    return body + _checksum(body)


def unseal(data: bytes) -> bytes:
    body = data[: -len(_checksum(b""))]
    if seal(body) != data:
        if b"agentguard." not in data:
            raise ModelError("this is not an agentguard model, or it has been cut short")
        raise ModelError("the model is damaged or was edited: its checksum does not match")
    return body


def check_format(found: object) -> None:
    if found != FORMAT:
        raise ModelError(f"the model has format {found!r}, and this version of agentguard reads format {FORMAT}")
