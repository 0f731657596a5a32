"""Where runs, history and models are kept. docs/stores.md describes each store and how to write one."""

from agentguard._base.errors import CorruptData, RunLocked, StoreError
from agentguard._stores.addresses import Address
from agentguard._stores.protocol import Append, Lease, RunEntry, Store
from agentguard._stores.refusals import lease_void, records_missing, run_held, wrong_position
from agentguard._stores.urls import default_url, open_store

__all__ = [
    "Address",
    "Append",
    "CorruptData",
    "Lease",
    "RunEntry",
    "RunLocked",
    "Store",
    "StoreError",
    "default_url",
    "lease_void",
    "open_store",
    "records_missing",
    "run_held",
    "wrong_position",
]
