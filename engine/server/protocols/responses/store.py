"""Keeps recent responses in memory, for `previous_response_id` and for GET /v1/responses/ID."""

import threading
from collections import OrderedDict
from typing import NamedTuple

from engine.server.protocols.responses.ids import new_store_id

_OVERHEAD_BYTES = 400  # about what Python needs for an entry, beside its JSON


class StoredResponse(NamedTuple):
    response: bytes  # as JSON
    # The JSON of the whole conversation's items, this response's output included. So a response can be continued even
    # after those before it have been dropped.
    conversation: bytes

    @property
    def size(self) -> int:
        return len(self.response) + len(self.conversation) + _OVERHEAD_BYTES


class ResponseStore:
    """Drops the least recently used responses once they take more than `max_bytes`. Any thread may use it."""

    def __init__(self, max_bytes: int) -> None:
        self.id = new_store_id()
        self.max_bytes = max_bytes
        self._responses: OrderedDict[str, StoredResponse] = OrderedDict()
        self._num_bytes = 0
        self._lock = threading.Lock()

    def add(self, response_id: str, stored: StoredResponse) -> bool:
        """Returns False, and keeps nothing, if the response is larger than the whole store."""
        if stored.size > self.max_bytes:
            return False
        with self._lock:
            self._responses[response_id] = stored
            self._num_bytes += stored.size
            while self._num_bytes > self.max_bytes:
                _, dropped = self._responses.popitem(last=False)
                self._num_bytes -= dropped.size
        return True

    def get(self, response_id: str) -> StoredResponse | None:
        with self._lock:
            if response_id in self._responses:
                self._responses.move_to_end(response_id)
            return self._responses.get(response_id)

    def delete(self, response_id: str) -> bool:
        """Returns whether the response was there."""
        with self._lock:
            stored = self._responses.pop(response_id, None)
            if stored:
                self._num_bytes -= stored.size
            return stored is not None


def not_stored_message(some_id: str) -> str:
    return (
        f"{some_id!r:.200} was not found; a response is kept only if its `store` is true, and only until the server "
        "restarts or newer ones fill its --response-store-bytes"
    )
