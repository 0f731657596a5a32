"""Where runs, history and models are kept. docs/stores.md describes each store and how to write one."""

from agentguard._base.errors import CorruptData, RunLocked, StoreError
from agentguard._stores.limits import LimitRecord, SharedLimits, SharesLimits
from agentguard._stores.protocol import (
    Append,
    BulkRenewal,
    EffectDurability,
    Label,
    Lease,
    RunEntry,
    RunIndex,
    Store,
    lease_void,
    outage_pauses,
    records_missing,
    run_held,
    wrong_position,
)
from agentguard._stores.urls import Address, default_url, open_store

__all__ = [
    "Address",
    "Append",
    "BulkRenewal",
    "CorruptData",
    "EffectDurability",
    "Label",
    "Lease",
    "LimitRecord",
    "RunEntry",
    "RunIndex",
    "RunLocked",
    "SharedLimits",
    "SharesLimits",
    "Store",
    "StoreError",
    "default_url",
    "lease_void",
    "open_store",
    "outage_pauses",
    "records_missing",
    "run_held",
    "wrong_position",
]
