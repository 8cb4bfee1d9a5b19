"""What one process has written to a store since it started."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa

_TRAFFIC = ("requests", "rejected", "would_reject")


class WriteCounters:
    """Totals by a name and its labels, such as `("stored", "rejections")` or `("requests", service, policy)`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: Counter[tuple[str, ...]] = Counter()
        self._owed: Counter[tuple[str, ...]] = Counter()
        self.kafka_lag: dict[tuple[str], int] = {}
        """Records behind, by partition. Unlike the copy in the store, it moves while ClickHouse is unavailable."""
        self.on_stored: Callable[[], None] = lambda: None
        """Called when rejections or attempts have been written."""
        self._write_errors: dict[str, tuple[float, str]] = {}

    def wrote(self, table: str, error: Exception | None = None) -> None:
        """Remember how the last write to a table ended."""
        with self._lock:
            self._write_errors[table] = time.monotonic(), f"{table}: {error}" if error else ""
        if table in ("rejections", "attempts") and not error:
            self.on_stored()

    def write_error(self, within_seconds: float) -> str:
        """Of a table whose last write was that recent, and failed."""
        with self._lock:
            since = time.monotonic() - within_seconds
            return next((error for at, error in self._write_errors.values() if error and at > since), "")

    def add(self, count: int, *key: str) -> None:
        """A total never falls, which Prometheus would take for a restart. What is taken back comes off later counts."""
        with self._lock:
            net = count - self._owed[key]
            self._totals[key] += max(0, net)
            self._owed[key] = min(max(0, -net), self._totals[key])

    def add_traffic(self, snapshots: "pa.Table", sign: int = 1) -> None:
        sums = snapshots.group_by(["service", "policy"], use_threads=False).aggregate([(n, "sum") for n in _TRAFFIC])
        for row in sums.to_pylist():
            for name in _TRAFFIC:
                self.add(sign * (row[f"{name}_sum"] or 0), name, row["service"], row["policy"])

    def read(self, name: str) -> dict[tuple[str, ...], int]:
        """The totals under `name`, by their labels."""
        with self._lock:
            return {key[1:]: count for key, count in self._totals.items() if key[0] == name}
