"""The grammars that were built last."""

import sys
import threading
from collections import OrderedDict

_BYTES_PER_ENTRY = 200  # Its key, and its place in the table.


class GrammarCache:
    """Any thread may use it."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._num_bytes = 0
        self._grammars = OrderedDict[bytes, str]()  # The least recently used comes first.
        self._lock = threading.Lock()

    def get(self, key: bytes) -> str | None:
        with self._lock:
            if key in self._grammars:
                self._grammars.move_to_end(key)
            return self._grammars.get(key)

    def put(self, key: bytes, grammar: str) -> None:
        with self._lock:
            if key in self._grammars:
                return
            self._grammars[key] = grammar
            self._num_bytes += _size(grammar)
            while self._num_bytes > self._max_bytes:
                _, oldest = self._grammars.popitem(last=False)
                self._num_bytes -= _size(oldest)


def _size(grammar: str) -> int:
    return sys.getsizeof(grammar) + _BYTES_PER_ENTRY
