"""A cache of bounded size that any thread may use."""

import collections
import threading

_ENTRY_BYTES = 256


class Recent[K, V]:
    """Keeps what was used last. Put the salt in the key, so that timing tells no tales."""

    def __init__(self, most_bytes: int) -> None:
        self._entries: collections.OrderedDict[K, tuple[V, int]] = collections.OrderedDict()
        self._room = most_bytes
        self._lock = threading.Lock()

    def get(self, key: K) -> V | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: K, value: V, size: int) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = (value, size + _ENTRY_BYTES)
                self._room -= size + _ENTRY_BYTES
            while self._room < 0:
                self._room += self._entries.popitem(last=False)[1][1]
