"""The queries behind limit advice, other than those of `demand/`."""

from datetime import UTC, datetime, timedelta
from typing import Any

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.demand.reports import IN_RANGE
from throttlewatch.events import BLOCKED, NO_STORE

DEFAULT_SPAN = timedelta(days=7)


class TuningQueries:
    """Questions about one range of time: by default, the week up to the latest snapshot or report of demand."""

    def __init__(self, store: EventStore, start: datetime | None = None, end: datetime | None = None) -> None:
        self._store = store
        latest = store.value("SELECT greatest((SELECT max(ts) FROM demand), (SELECT max(ts) FROM snapshots))")
        self.has_data = latest.timestamp() > 0
        end = end or (latest if self.has_data else datetime.now(UTC)) + timedelta(minutes=1)
        self.start, self.end = start or end - DEFAULT_SPAN, end

    def _ask(self, sql: str, **parameters: Any) -> list[tuple[Any, ...]]:
        return self._store.query(sql, {"start": self.start, "end": self.end, **parameters})

    def refusals(self) -> dict[tuple[str, str], tuple[int, int]]:
        """Enforced rejections and log-only ones, by service and policy."""
        sql = f"SELECT service, policy, sum(rejected), sum(would_reject) FROM snapshots WHERE {IN_RANGE} GROUP BY ALL"
        return {(service, policy): (refused, log_only) for service, policy, refused, log_only in self._ask(sql)}

    def separate_counters(self) -> list[tuple[str, int, int]]:
        """For each service, as a rule in its last ten minutes: how many stores it counted in, on how many hosts."""
        return self._ask(f"""
            SELECT service, quantileExactLow(0.5)(stores), quantileExactLow(0.5)(hosts) FROM (
                SELECT service, toStartOfMinute(ts) AS minute, uniqExact(host) AS hosts,
                       uniqExact(store, multiIf(store = 'memory', source, store = 'host', host, '')) AS stores
                FROM heartbeats WHERE {IN_RANGE} AND NOT final AND store NOT IN ('', '{NO_STORE}')
                GROUP BY service, minute ORDER BY minute DESC LIMIT 10 BY service
            ) GROUP BY service ORDER BY service""")

    def shared_addresses(self, least_users: int) -> list[tuple[str, str, str, int]]:
        """Service, policy, address and users, where a per-address policy refused that many signed-in users."""
        return self._ask(
            f"""SELECT service, policy, key, uniqExact(user) AS users FROM rejections
            WHERE {IN_RANGE} AND key_kind = 'ip' AND user != ''
            GROUP BY service, policy, key HAVING users >= {{least:UInt32}} ORDER BY users DESC, key LIMIT 20""",
            least=least_users,
        )

    def unlimited_endpoints(self) -> list[tuple[str, str, int, float]]:
        """Service, endpoint, requests and their share of the service's, where no policy matched any request."""
        return self._ask(f"""
            SELECT service, endpoint, total, share FROM (
                SELECT service, endpoint, countIf(policy NOT IN ('*', '{BLOCKED}')) AS limited,
                       sum(requests * multiIf(policy = '*', 1, policy = '{BLOCKED}', -1, 0)) AS total,
                       total / sum(total) OVER (PARTITION BY service) AS share
                FROM snapshots WHERE {IN_RANGE} AND origin != 'import' GROUP BY service, endpoint
            ) WHERE limited = 0 AND total > 0 ORDER BY total DESC, endpoint LIMIT 20""")
