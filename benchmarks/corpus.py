"""A store full of skewed, repeatable traffic, generated inside ClickHouse.

Clients follow Zipf's law, keep mostly to one endpoint and one address, and are busier by day. A tenth use IPv6.
Snapshots count exactly the rejections stored. Now and then one policy refuses most of its requests for a while.
"""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from pathlib import Path

from throttlewatch.analytics.engine.migrate import MIGRATIONS
from throttlewatch.analytics.engine.store import EventStore

CACHE = Path(__file__).parents[1] / ".cache" / "corpus"
END = datetime(2026, 9, 19, 14, 37, tzinfo=UTC)
"""Where a corpus ends by default. It is on no hour or day boundary, so that rollups get no help."""

ROWS_PER_INSERT = 2_000_000

# Service, policy, endpoint, enforced, what the policy counts by, its period in seconds.
ROUTES = [
    ("api", "api", "/v1/orders", True, "client", 10),
    ("api", "api", "/v1/orders/{id}", True, "client", 10),
    ("shop", "login", "/login", True, "ip", 300),
    ("api", "api", "/v1/products", True, "client", 10),
    ("auth", "token", "/token", True, "client+ip", 60),
    ("shop", "search", "/search", False, "ip", 60),
    ("api", "reports", "/v1/reports/{id}", True, "client", 3600),
    ("shop", "everyone", "/cart", True, "ip", 2),
    ("shop", "everyone", "/products/{id}", True, "ip", 2),
    ("shop", "capacity", "/checkout", True, "global", 1),
]

_REJECTIONS = """
INSERT INTO rejections (source, seq, ts, service, policy, enforced, endpoint, method, path, client, client_kind, ip,
    key, key_kind, status, retry_after, target, user_agent)
WITH
    number / {rows:UInt64} * {seconds:UInt64} AS even_second,
    even_second + 0.5 * sin(even_second * 2 * pi() / {cycle:UInt64}) * {cycle:UInt64} / (2 * pi()) AS second,
    toUInt64(pow({clients:UInt64} + 1, cityHash64(number, 1) / pow(2, 64))) AS popular,
    if(number % {every:UInt64} = 0, intDiv(number, {every:UInt64}) % {clients:UInt64} + 1, popular) AS rank,
    if(cityHash64(number, 2) % 20 = 0, cityHash64(number, 3), cityHash64(rank, 3)) AS choice,
    {routes:Array(Tuple(String, String, String, Bool, String, UInt32))} AS routes,
    routes[1 + toUInt32(pow(choice % 1000 / 1000, 1.5) * length(routes))] AS route,
    cityHash64(rank, if(cityHash64(number, 4) % 50 = 0, number % 3, 0)) AS host,
    if(rank % 10 = 7,
        concat('2001:db8:', lower(hex(toUInt16(4096 + host % 2000))), '::', toString(1 + intDiv(host, 2000) % 999)),
        IPv4NumToString(toUInt32(toUInt32(toIPv4('198.18.0.0')) + host % 131072))) AS address,
    concat('client-', toString(rank)) AS name
SELECT
    concat('corpus-', route.1), number,
    fromUnixTimestamp64Milli({start:Int64} * 1000 + toInt64(second * 1000), 'UTC'),
    route.1, route.2, route.4, route.3, if(route.3 IN ('/login', '/token', '/checkout'), 'POST', 'GET'),
    replaceOne(route.3, '{id}', toString(choice % 5000)), name, 'client', address,
    multiIf(route.5 = 'ip', address, route.5 = 'client', name, route.5 = 'global', '', concat(name, '|', address)),
    route.5, if(route.5 = 'global', 503, 429), round(route.6 * (1 + cityHash64(number, 5) % 100) / 100, 2),
    if(route.3 = '/login', concat('account-', toString(cityHash64(number, 6) % 500)), ''),
    ['python-requests/2.32', 'okhttp/4.12', 'Mozilla/5.0 (X11; Linux x86_64)', 'curl/8.5'][1 + rank % 4]
FROM numbers({first:UInt64}, {count:UInt64})
"""

_SNAPSHOTS = """
INSERT INTO snapshots (source, seq, ts, service, seconds, policy, endpoint, requests, rejected, would_reject)
WITH cityHash64(intDiv(toUInt32(interval), 1200), policy) % 150 = 0 AS breach
SELECT
    concat('corpus-', service), {rows:UInt64} + rowNumberInAllBlocks(), interval, service, 10, counted_as, endpoint,
    if(breach, refusals * 2, 20 + refusals * (10 + cityHash64(interval, endpoint) % 8)), rejected, refusals - rejected
FROM (
    SELECT toStartOfInterval(ts, INTERVAL 10 SECOND) AS interval, service, policy, endpoint,
        count() AS refusals, countIf(enforced) AS rejected
    FROM rejections GROUP BY ALL ORDER BY ALL
)
ARRAY JOIN [toString(policy), '*'] AS counted_as
"""


def fill(store: EventStore, rejections: int, days: float, clients: int, end: datetime = END) -> None:
    """Put live rows for the `days` before `end` in an empty store, and merge them as a running store would have."""
    seconds = round(days * 86_400)
    parameters = {
        "rows": rejections,
        "seconds": seconds,
        "cycle": 86_400 if seconds % 86_400 == 0 else seconds,
        "start": int((end - timedelta(seconds=seconds)).timestamp()),
        "clients": clients,
        "every": max(rejections // clients, 1),
        "routes": ROUTES,
    }
    for first in range(0, rejections, ROWS_PER_INSERT):
        count = min(ROWS_PER_INSERT, rejections - first)
        store.command(_REJECTIONS, parameters | {"first": first, "count": count})
        print(f"corpus: {first + count:,} of {rejections:,} rejections", file=sys.stderr)
    store.command(_SNAPSHOTS, {"rows": rejections})
    settle(store)


def settle(store: EventStore) -> None:
    """Finish the merges, so that none runs during a measurement."""
    for table in ("rejections", "snapshots"):
        store.command(f"OPTIMIZE TABLE {table} FINAL")
    while store.value("SELECT count() FROM system.merges"):
        time.sleep(0.2)


def copy(data: Path, destination: Path) -> Path:
    """Of a closed store. The large columns of parts are never changed in place, so they are shared."""

    def link_or_copy(source: str, target: str) -> None:
        is_column = "clickhouse" in Path(source).parts and Path(source).stat().st_size > 2**20
        (os.link if is_column else shutil.copy2)(source, target)

    return shutil.copytree(data, destination, symlinks=True, copy_function=link_or_copy)


@contextmanager
def cached(rejections: int, days: float, clients: int) -> Iterator[EventStore]:
    """A filled store that ends at `END`. It is kept under `.cache/`, and made again when the event tables change."""
    recipe = Path(__file__).read_bytes() + b"".join(MIGRATIONS[number].read_bytes() for number in sorted(MIGRATIONS))
    fingerprint = sha256(recipe).hexdigest()
    data = CACHE / f"{rejections}-{days}-{clients}"
    done = data / "filled"
    if data.exists() and not (done.exists() and done.read_text() == fingerprint):
        shutil.rmtree(data)
    with EventStore(data) as store:
        if not done.exists():
            fill(store, rejections, days, clients)
            done.write_text(fingerprint)
        yield store
