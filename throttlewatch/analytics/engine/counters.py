"""What one process has written to a store since it started."""

import threading
from collections import Counter
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa

_TRAFFIC = ("requests", "rejected", "would_reject")


class WriteCounters:
    """Totals by a name and its labels, such as `("stored", "rejections")` or `("requests", service, policy)`."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._totals: Counter[tuple[str, ...]] = Counter()
        self.kafka_lag: dict[tuple[str], int] = {}
        """Records behind, by partition. Unlike the copy in the store, it moves while ClickHouse is away."""

    def add(self, count: int, *key: str) -> None:
        with self._lock:
            self._totals[key] += count

    def add_traffic(self, snapshots: "pa.Table") -> None:
        sums = snapshots.group_by(["service", "policy"], use_threads=False).aggregate([(n, "sum") for n in _TRAFFIC])
        for row in sums.to_pylist():
            for name in _TRAFFIC:
                self.add(row[f"{name}_sum"] or 0, name, row["service"], row["policy"])

    def read(self, name: str) -> dict[tuple[str, ...], int]:
        """The totals under `name`, by their labels."""
        with self._lock:
            return {key[1:]: count for key, count in self._totals.items() if key[0] == name}
