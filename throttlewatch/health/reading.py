"""Reads what the store knows of the pipeline."""

import math
from collections.abc import Callable
from typing import Any

import msgspec

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries import health
from throttlewatch.analytics.writing.pipeline_health import read_lag
from throttlewatch.health.disks import Disk
from throttlewatch.health.status import CLOCK_TOLERANCE_SECONDS, RECENT_PROBES, PipelineStatus, ProcessReport


class StatusReader:
    """The store's clock says how old a row is when it is first read. From then on it ages on `monotonic`.

    So neither a step of a wall clock nor a pause of the machine makes a probe overdue.
    """

    def __init__(
        self, store: EventStore, probe_seconds: float, clock: Callable[[], float], monotonic: Callable[[], float]
    ) -> None:
        self._store, self._clock, self._monotonic = store, clock, monotonic
        self._recent_seconds = probe_seconds * RECENT_PROBES
        self._stored_at: dict[float, float] = {}  # By its stamp, when a row was stored, on `monotonic`.
        self._read_at, self._row_count = -math.inf, 0
        self._ahead: list[dict[str, Any]] = []
        self._set_aside: list[dict[str, Any]] = []

    def read(self) -> PipelineStatus:
        store, earlier, stored_at = self._store, self._stored_at, {}
        before, signs, after = self._clock(), health.signs_of_life(store), self._clock()
        store_now, probes, reports, row_count = signs
        now = self._monotonic()

        def age(stamp: float) -> float:
            stored_at[stamp] = earlier.get(stamp, max(self._read_at, now - max(0, store_now - stamp)))
            return now - stored_at[stamp]

        def recent(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
            return [row for row in rows if age(row["stamp"]) < self._recent_seconds]

        if row_count != self._row_count:
            self._ahead = health.senders_ahead(store, self._recent_seconds, CLOCK_TOLERANCE_SECONDS)
            self._set_aside, self._row_count = health.recent_dead_letters(store, self._recent_seconds), row_count
        lag = read_lag(store) if any(route != "http" for route in probes) else None
        status = PipelineStatus(
            [
                msgspec.structs.replace(msgspec.json.decode(report, type=ProcessReport), age_seconds=age(stamp))
                for report, stamp in reports
            ],
            {route: age(stamp) for route, stamp in probes.items()},
            lag.records if lag else None,
            [Disk("clickhouse", *row) for row in health.server_disks(store)] if store.url else [],
            recent(self._ahead),
            recent(self._set_aside),
            max(0, before - store_now) + min(0, after - store_now),
        )
        self._stored_at, self._read_at = stored_at, now
        return status
