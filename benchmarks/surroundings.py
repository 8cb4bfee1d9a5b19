"""What a store holds beside the corpus once it has run for a month: alerts, changes, usage and demand."""

from datetime import datetime, timedelta

from msgspec.structs import replace

from benchmarks.corpus import END
from throttlewatch.alerts.incidents.findings import find
from throttlewatch.alerts.incidents.grouping import group
from throttlewatch.alerts.rules.loading import load_rules
from throttlewatch.alerts.rules.rule import ScanContext
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.demand.summaries import summarise
from throttlewatch.analytics.writing.changes import add_mark
from throttlewatch.state.records import Episode
from throttlewatch.times import HOUR_MS, to_milliseconds

_REPORTS_A_DAY = 4
_SAMPLED_MS = 6 * HOUR_MS
# Each minute, two workers report on three policies.
DEMAND = """
INSERT INTO demand (source, seq, ts, service, seconds, policy, algorithm, `limit`, period, burst, key_kind, enforced,
    requests, keys, peaks, asked)
WITH arrayDistinct(arrayMap(n -> toUInt64(pow({clients:UInt64}, cityHash64(number, n) / pow(2, 64))),
    range({listed:UInt64}))) AS ranks,
    arrayMap(rank -> 1 + cityHash64(number, rank) % (5 + intDiv(300, rank)), ranks) AS n
SELECT toString(number % 2), number, toStartOfMinute(now()) - 60 * intDiv(number, 6), 'api', 60,
    ['api', 'login', 'search'][1 + number % 3], 'sliding_window', 100, 60, 100, 'client', true, arraySum(n),
    arrayMap(rank -> concat('client-', toString(rank)), ranks), n, n
FROM numbers({minutes:UInt64} * 6)
"""
_USAGE = """
INSERT INTO usage_entries (source, seq, ts, service, policy, `limit`, period, plan, key_kind, key, used, refused)
WITH 1 + number % {customers:UInt64} AS rank, intDiv(number, {customers:UInt64}) AS report
SELECT 'usage', number, toDateTime({end:UInt32}) - toUInt32(1 + report * {apart:UInt32}), 'api', 'monthly',
    if(rank < 100, 1000000, 10000), 2592000, if(rank < 100, 'pro', 'free'), 'client', concat('client-', toString(rank)),
    1 + cityHash64(number) % (20 + intDiv(20000, rank)), 0
FROM numbers({rows:UInt64})
"""


def add_changes_and_usage(store: EventStore, days: int, customers: int, until: datetime) -> None:
    for hours in range(0, days * 24, 7):
        add_mark(store, f"deploy {hours}", until - timedelta(hours=hours, minutes=20), "api")
    sizes = {"customers": customers, "apart": 86_400 // _REPORTS_A_DAY, "rows": customers * _REPORTS_A_DAY * days}
    store.command(_USAGE, sizes | {"end": int(until.timestamp())})


def fill(store: EventStore, days: int, clients: int) -> None:
    add_changes_and_usage(store, days, 10_000, END)
    end = int(END.timestamp())
    store.command(DEMAND.replace("now()", f"toDateTime({end})"), {"minutes": 2880, "clients": clients, "listed": 500})
    summarise(store, end)
    for table in ("usage_entries", "demand", "change_entries"):
        store.command(f"OPTIMIZE TABLE {table} FINAL")


def explained(store: EventStore, found: list[Episode]) -> list[Episode]:
    """A backtest's alerts as the scheduler stores them. Those of the last hours lend the others their details."""
    rules, end = load_rules(), to_milliseconds(END)
    by_rule = {rule.name: [one for one in found if one.rule == rule.name] for rule in rules}
    context, samples = ScanContext(store, ["live"], rules, by_rule), []
    for rule in rules:
        own = by_rule[rule.name]
        if latest := [one for one in own if one.fired_at_ms > end - _SAMPLED_MS] or own[-1:]:
            latest = [replace(one, breached_until_ms=one.fired_at_ms + 1) for one in latest]
            rule.describe(context, latest)
            samples += latest
    causes, findings = find(context, samples, end, for_action=False), {}
    lenders = {key: one for one in samples for key in (one.rule, (one.rule, one.labels))}
    for one in found:
        lender = lenders.get((one.rule, one.labels)) or lenders[one.rule]
        one.top = lender.top | {name: [(value, int(one.value))] for name, value in one.labels}
        finding = replace(causes[lender.id], until_ms=one.fired_at_ms)
        findings[one.id] = finding if finding.sign else replace(finding, key=repr(one.labels), related=[])
    group(found, findings)
    return found
