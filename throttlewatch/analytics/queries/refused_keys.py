"""The counters under which a caller was lately refused."""

import ipaddress
from datetime import datetime

from throttlewatch.analytics.engine.store import EventStore

MOST_KEYS = 1000

# A counter is the subject's own only if its key is made from the subject: an account's lock is not its attackers'.
_OWN = {
    "client": "client = {name:String} AND hasAny(splitByChar('+', key_kind), ['auto', 'user', 'client', 'api_key'])",
    "target": "target = {name:String} AND has(splitByChar('+', key_kind), 'target')",
    "ip": """toIPv6OrNull(ip) BETWEEN toIPv6({first:String}) AND toIPv6({last:String})
        AND (has(splitByChar('+', key_kind), 'ip') OR (client_kind = 'ip' AND key = client))""",
}


def refused_keys(
    store: EventStore, subject: dict[str, str], service: str, now: datetime
) -> tuple[tuple[str, str], ...]:
    """Each policy and key of the last day, the latest first. `subject` has one of `client`, `ip` and `target`."""
    [(field, name)] = subject.items()
    network = ipaddress.ip_network(name if field == "ip" else "::")
    rows = store.query(
        f"""SELECT policy, key FROM rejections
        WHERE ts > toDateTime({{now:UInt32}}) - INTERVAL 1 DAY AND origin = 'live'
            AND ({{service:String}} = '' OR service = {{service:String}}) AND {_OWN[field]}
        GROUP BY policy, key ORDER BY max(ts) DESC LIMIT {MOST_KEYS}""",
        {
            "now": int(now.timestamp()),
            "service": service,
            "name": name,
            "first": str(network[0]),
            "last": str(network[-1]),
        },
    )
    return tuple((policy, key) for policy, key in rows)
