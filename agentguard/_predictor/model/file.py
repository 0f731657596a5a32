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
IR_VERSION, OPSET = 8, 13


def _field(number: int, content: bytes | int) -> bytes:
    """One protocol buffer field."""
    tag, rest, tail = (0, content, b"") if isinstance(content, int) else (2, len(content), content)
    head = bytearray([number << 3 | tag])
    while rest > 127:
        head.append(rest & 127 | 128)
        rest >>= 7
    return bytes(head) + bytes([rest]) + tail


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


def empty_graph() -> bytes:
    """A model that passes its input through, to carry profiles when nothing has been trained."""
    floats = _field(2, _field(1, _field(1, 1) + _field(2, b"")))
    node = _field(1, b"inputs") + _field(2, b"corrections") + _field(4, b"Identity")
    ends = _field(11, _field(1, b"inputs") + floats) + _field(12, _field(1, b"corrections") + floats)
    graph = _field(1, node) + _field(2, b"agentguard") + ends
    return _field(1, IR_VERSION) + _field(7, graph) + _field(8, _field(2, OPSET))
