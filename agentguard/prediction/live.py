"""The learned limits of this process: ask what serves a store's tasks, and bring it up to date."""

from agentguard._learning.live import load, set_queue_depth
from agentguard._learning.status import ModelUpdate, StoreState, flush, refresh, state, train_on, update_model

__all__ = [
    "ModelUpdate",
    "StoreState",
    "flush",
    "load",
    "refresh",
    "set_queue_depth",
    "state",
    "train_on",
    "update_model",
]
