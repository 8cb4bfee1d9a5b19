"""What the SQL page shows beside its editor."""

from collections.abc import Collection
from textwrap import dedent

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.pages.ranking import NOT_BY_GLOBAL_LIMIT
from throttlewatch.analytics.queries.pages.scope import Scope, during

_EXAMPLES = {
    "Most refused clients": """
        SELECT client, count() AS rejections, uniqExact(ip) AS addresses, max(ts) AS last_seen
        FROM rejections
        WHERE {range} AND enforced
        GROUP BY client
        ORDER BY rejections DESC
        LIMIT 20""",
    "Rejection rate by policy": """
        SELECT service, policy, sum(requests) AS total, sum(rejected) AS refused,
               round(100 * refused / total, 1) AS percent
        FROM snapshots
        WHERE {range} AND policy != '*' AND requests IS NOT NULL
        GROUP BY service, policy
        ORDER BY percent DESC""",
    "Minutes above 25%": """
        SELECT toStartOfMinute(ts) AS minute, service, policy, sum(rejected) / sum(requests) AS rate
        FROM snapshots
        WHERE {range} AND policy != '*' AND requests IS NOT NULL
        GROUP BY minute, service, policy
        HAVING rate > 0.25
        ORDER BY minute DESC""",
    "Busiest endpoints": """
        SELECT service, endpoint, sum(requests) AS total, sum(rejected) AS refused
        FROM traffic
        WHERE {range}
        GROUP BY service, endpoint
        ORDER BY total DESC
        LIMIT 20""",
    "Addresses that try many accounts": """
        SELECT ip, uniqExact(target) AS accounts, countIf(outcome = 'refused') AS rejections,
               countIf(outcome = 'failed') AS failures, countIf(outcome = 'success') AS logins
        FROM (
            SELECT ts, ip, target, 'refused' AS outcome FROM rejections WHERE {range} AND target != ''
            UNION ALL SELECT ts, ip, target, if(refunded, 'success', 'failed') FROM attempts WHERE {range})
        GROUP BY ip
        ORDER BY accounts DESC
        LIMIT 20""",
    "Accounts tried from many addresses": """
        SELECT target, uniqExact(ip) AS addresses, count() AS rejections
        FROM rejections
        WHERE {range} AND target != ''
        GROUP BY target
        ORDER BY addresses DESC
        LIMIT 20""",
    "Callers that log-only policies would refuse": """
        SELECT service, policy, uniqExact(client) AS clients, count() AS would_refuse
        FROM rejections
        WHERE {range} AND NOT enforced
        GROUP BY service, policy
        ORDER BY would_refuse DESC""",
    "Clients refused for the first time": """
        SELECT client, min(ts) AS first_refused, count() AS rejections
        FROM rejections
        WHERE enforced AND {own_doing}
        GROUP BY client
        HAVING {first_in_range}
        ORDER BY rejections DESC
        LIMIT 20""",
    "Retry-After percentiles": """
        SELECT service, policy, quantilesExact(0.5, 0.9, 0.99)(retry_after) AS p50_p90_p99
        FROM rejections
        WHERE {range} AND enforced
        GROUP BY service, policy""",
    "Change from hour to hour": """
        WITH hourly AS (
          SELECT toStartOfHour(ts) AS hour, count() AS rejections
          FROM rejections
          WHERE {range} AND enforced
          GROUP BY hour
        )
        SELECT hour, rejections, rejections - lagInFrame(toNullable(rejections)) OVER (ORDER BY hour) AS change
        FROM hourly
        ORDER BY hour DESC""",
}


def examples(scope: Scope) -> dict[str, str]:
    """Queries by title, over the scope's range and under its filters."""
    first_in_range = during(scope.start, scope.end, "first_refused")
    return {
        title: scope.with_literals(
            dedent(sql).strip().format(range=scope.where, own_doing=NOT_BY_GLOBAL_LIMIT, first_in_range=first_in_range)
        )
        for title, sql in _EXAMPLES.items()
    }


def schema(store: EventStore, tables: Collection[str]) -> dict[str, dict[str, str]]:
    """The type of each column of each table that SQL users may read."""
    columns = store.query(
        r"SELECT table, name, replaceRegexpOne(type, '^LowCardinality\\((.*)\\)$', '\\1') FROM system.columns "
        "WHERE database = currentDatabase() ORDER BY position"
    )
    return {table: {name: kind for owner, name, kind in columns if owner == table} for table in tables}
