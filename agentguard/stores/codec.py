"""Exact values as bytes, with no pickle. docs/values.md lists the types and limits."""

from agentguard._codec.decoding import decode
from agentguard._codec.encoding import MAX_BYTES, MAX_DEPTH, encode
from agentguard._codec.fingerprints import fingerprint
from agentguard._codec.known import KnownTypes
from agentguard._codec.register import register_type
from agentguard._codec.seals import seal, unseal

__all__ = [
    "MAX_BYTES",
    "MAX_DEPTH",
    "KnownTypes",
    "decode",
    "encode",
    "fingerprint",
    "register_type",
    "seal",
    "unseal",
]
