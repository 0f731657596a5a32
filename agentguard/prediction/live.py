"""The learned limits of this process: ask what serves a store's tasks, and bring it up to date."""

from agentguard._learning.live import flush, forecast, load
from agentguard._learning.load import set_queue_depth
from agentguard._learning.status import ModelUpdate, StoreState, refresh, state, train_on, update_model

__all__ = [
    "ModelUpdate",
    "StoreState",
    "flush",
    "forecast",
    "load",
    "refresh",
    "set_queue_depth",
    "state",
    "train_on",
    "update_model",
]
