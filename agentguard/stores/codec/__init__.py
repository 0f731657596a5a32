"""Exact values as bytes, with no pickle. docs/values.md lists the types and limits."""

from agentguard.stores.codec.decoding import decode
from agentguard.stores.codec.encoding import MAX_BYTES, MAX_DEPTH, encode
from agentguard.stores.codec.fingerprints import fingerprint
from agentguard.stores.codec.known import KnownTypes, register_type
from agentguard.stores.codec.seals import seal, unseal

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
