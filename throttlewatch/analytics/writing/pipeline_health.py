"""The pipeline's records of its own health, kept in ClickHouse so that any process can read them."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.events import encode_lines


@dataclass(frozen=True)
class HealthRecord:
    """By `kind`, `count` is: records that a partition is behind (lag), records that Kafka removed unread (gap),
    events that came again and were skipped (duplicates), or extra copies removed from a table (repair).

    `checked` marks how far a table has been searched for extra copies.
    """

    ts: datetime
    kind: Literal["lag", "gap", "duplicates", "repair", "checked"]
    place: str = ""
    count: int = 0
    seconds: float = 0


@dataclass(frozen=True)
class Lag:
    """Kafka records not yet stored, and how long the oldest has waited. Workers measure every 10 seconds.

    `measured_at` is that of the partition measured longest ago, so it ages when any partition has no worker.
    """

    records: int
    seconds: float
    measured_at: datetime


@dataclass(frozen=True)
class PipelineHealth:
    lag: Lag | None
    """None if no Kafka worker has reported for a day."""
    gaps: list[HealthRecord]
    repairs: list[HealthRecord]
    duplicates: int


def write_health(store: EventStore, health_records: Iterable[HealthRecord]) -> None:
    if lines := encode_lines(health_records):
        store.insert("pipeline_health", lines, {"date_time_input_format": "best_effort"})


def read_lag(store: EventStore) -> Lag | None:
    """Of the topic that was measured last."""
    rows = store.query(
        """
        SELECT sum(latest.1), max(latest.2), min(measured_at) FROM (
            SELECT place, argMax((count, seconds), ts) AS latest, max(ts) AS measured_at
            FROM pipeline_health WHERE kind = 'lag' AND ts > now() - INTERVAL 1 DAY GROUP BY place
        ) GROUP BY splitByChar('/', place)[1] ORDER BY max(measured_at) DESC LIMIT 1
        """
    )
    return Lag(*rows[0]) if rows else None


def read_health(store: EventStore, start: datetime, end: datetime | None = None) -> PipelineHealth:
    """The present lag, and what happened from `start` until `end`, newest first."""
    during = "toUnixTimestamp64Milli(ts) BETWEEN {start:Int64} AND {end:Int64}"
    parameters = {"start": int(start.timestamp() * 1000), "end": int(end.timestamp() * 1000) if end else 2**62}
    rows = store.query(
        f"SELECT * FROM pipeline_health WHERE kind IN ('gap', 'repair') AND {during} ORDER BY ts DESC", parameters
    )
    health_records = [HealthRecord(*row) for row in rows]
    return PipelineHealth(
        read_lag(store),
        [each for each in health_records if each.kind == "gap"],
        [each for each in health_records if each.kind == "repair"],
        store.value(f"SELECT sum(count) FROM pipeline_health WHERE kind = 'duplicates' AND {during}", parameters),
    )
