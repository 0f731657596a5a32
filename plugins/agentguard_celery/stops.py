"""A caller's request to stop a message's work. It lies in the store, since Celery's ``revoke`` can only kill."""

import time
from collections.abc import Sequence

from agentguard.stores import Store

KEEP_SECONDS = 86_400
"""A worker removes the request that it obeys. One that came too late is removed after this long."""
SWEEP_EVERY = 3_600
_PREFIX = "celery/v1/stop/"


class Stops:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._swept_at = 0.0

    @staticmethod
    def new_key(task_id: str) -> str:
        return f"{_PREFIX}{int(time.time())}/{task_id}"

    def request(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._store.put_blob(key, b"stop")
        if (now := time.time()) - self._swept_at > SWEEP_EVERY:
            self._swept_at = now
            oldest = f"{_PREFIX}{int(now - KEEP_SECONDS)}"
            self._store.delete_blobs([key for key in self._store.blob_keys(_PREFIX) if key < oldest])

    def take(self, key: object) -> bool:
        """Whether the stop has been requested."""
        if not (isinstance(key, str) and key.startswith(_PREFIX)) or self._store.get_blob(key) is None:
            return False
        self._store.delete_blobs([key])
        return True
