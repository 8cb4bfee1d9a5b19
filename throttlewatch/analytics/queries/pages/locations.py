"""The countries and autonomous systems that rejections and failed logins come from."""

from typing import Any

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.pages.narrowing import narrow
from throttlewatch.analytics.queries.pages.scope import DAY_SECONDS, Scope


def top_locations(store: EventStore, scope: Scope, limit: int) -> dict[str, Any]:
    """For `country` and `asn`, the `rows` with the most rejections and failed logins, and the `count` of all.

    Without `geoip` no row is read.
    """
    found: dict[str, Any] = {field: {"count": 0, "rows": []} for field in ("country", "asn")}
    if not store.geoip_files:
        return found
    located = "(country != '' OR asn != 0)"
    refused = narrow(store, scope).rollup(
        "rejections", "country, asn, as_name", "count() AS events", grain=DAY_SECONDS, also=f"enforced AND {located}"
    )
    rows = scope.query(
        store,
        f"""
        SELECT place.1 AS field, place.2 AS name, max(place.3) AS owner, sum(refused) AS rejections,
            sum(failed) AS failed_logins, count() OVER (PARTITION BY field) AS names
        FROM (
            SELECT country, asn, as_name AS holder, events AS refused, 0 AS failed FROM {refused}
            UNION ALL SELECT country, asn, any(as_name), 0, countIf(NOT refunded)
            FROM attempts WHERE {scope.where} AND {located} GROUP BY country, asn)
        ARRAY JOIN [('country', toString(country), ''), ('asn', toString(asn), toString(holder))] AS place
        WHERE place.2 NOT IN ('', '0') AND refused + failed > 0
        GROUP BY field, name ORDER BY rejections + failed_logins DESC, name LIMIT {limit:d} BY field""",
    )
    for row in rows:
        own = found[row.pop("field")]
        own["count"] = row.pop("names")
        own["rows"].append(row)
    return found
