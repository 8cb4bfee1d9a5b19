"""The one kind of cache on the request path. Callers choose the keys, so it is bounded."""

from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class Cache(dict[Key, Value]):
    """Once full, it stays as it is for `patience` misses for each entry, and then starts empty.

    So more keys than it holds do not push each other out, and a hit needs no bookkeeping.
    """

    __slots__ = ("_capacity", "_misses", "_most_misses")

    def __init__(self, capacity: int, patience: int = 16) -> None:
        self._capacity, self._most_misses, self._misses = capacity, capacity * patience, 0

    def keep(self, key: Key, value: Value) -> Value:
        if len(self) < self._capacity:
            self[key] = value
        elif self._misses < self._most_misses:
            self._misses += 1
        else:
            self._misses = 0
            self.clear()
        return value
