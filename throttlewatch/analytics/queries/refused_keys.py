"""The counters under which callers were lately refused, where a limiter cannot build their keys from a name."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.alerting.selection import SETTINGS, during_ms, list_literal
from throttlewatch.analytics.queries.impact import within
from throttlewatch.state.override_records import Override
from throttlewatch.times import DAY_MS

MOST_KEYS = 1000

# A counter is the subject's own only if its key is made from the subject: an account's lock is not its attackers'.
_OWN = {
    "client": "hasAny(parts, ['auto', 'user', 'client', 'api_key'])",
    "target": "has(parts, 'target')",
    "ip": "(has(parts, 'ip') OR (client_kind = 'ip' AND key = client))",
}


def with_refused_keys(store: EventStore, resets: Sequence[Override], now_ms: int) -> list[Override]:
    """Each with its combined keys of the last day, or a network with all of its keys. The latest come first."""
    tests: dict[str, str] = {}
    for field, own in _OWN.items():
        if names := [name for one in resets if (name := one.subject.get(field)) and "/" not in one.ip]:
            tests[f"('{field}', {field})"] = f"{field} IN {list_literal(names)} AND length(parts) > 1 AND {own}"
    tests |= {f"('ip', '{one.ip}')": f"{next(within([one.ip]))} AND {_OWN['ip']}" for one in resets if "/" in one.ip}
    rows = " UNION ALL ".join(
        f"""SELECT {subject} AS subject, service, policy, key, ts, splitByChar('+', key_kind) AS parts FROM rejections
        WHERE {during_ms(now_ms - DAY_MS, now_ms + DAY_MS)} AND origin = 'live' AND {test}"""
        for subject, test in tests.items()
    )
    sql = f"""SELECT subject, service, policy, key FROM ({rows}) GROUP BY ALL
        ORDER BY max(ts) DESC LIMIT {MOST_KEYS} BY subject, service, policy"""
    found = defaultdict(list)
    for subject, *counter in store.query(sql, settings=SETTINGS):
        found[tuple(subject)].append(counter)

    def keys(reset: Override) -> tuple[tuple[str, str], ...]:
        [subject] = reset.subject.items()
        own = ((policy, key) for service, policy, key in found[subject] if reset.service in ("", service))
        return tuple(dict.fromkeys(pair for pair in own if reset.policy in ("", pair[0])))[:MOST_KEYS]

    return [replace(reset, keys=keys(reset)) for reset in resets]
