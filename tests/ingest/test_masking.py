"""A password that was typed as the account's name."""

from datetime import timedelta
from types import SimpleNamespace

import pytest

from tests.support.events import NOON, attempt, rejection
from tests.support.limiter import Clock
from tests.support.variants import long
from throttlewatch.analytics.admin import masking
from throttlewatch.analytics.admin.masking import MASK, PasswordMasker
from throttlewatch.analytics.queries.demand import summaries
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.limiter import Limiter, Request

PASSWORD = "Hunter2|'\\ok"
POLICIES = {
    "address": {"limit": "2/minute", "key": "ip"},
    "account": {"limit": "5/15m", "key": "target", "count": "failures"},
    "pair": {"limit": "5/day", "key": ["ip", "target"]},
}


def holding(store, text):
    tables = store.query(
        "SELECT name FROM system.tables WHERE database = currentDatabase() AND engine LIKE '%MergeTree'"
    )
    found = "SELECT '{0}' FROM {0} WHERE positionCaseInsensitive(toString(tuple(*)), '{1}')"
    return {name for (name,) in store.query(" UNION ALL ".join(found.format(name, text) for (name,) in tables))}


@pytest.mark.parametrize("kind", ["store", *long("server_store")])
def test_it_is_masked_in_every_table_and_counts_stay(request, kind):
    store, clock, events = request.getfixturevalue(kind), Clock(), []
    clock.microseconds = int(NOON.timestamp()) * 10**6
    sink = SimpleNamespace(send=events.extend, close=lambda: None, dropped=lambda: (0, 0))
    with Limiter({"service": "shop", "store": "memory", "policies": POLICIES}, clock=clock, sink=sink) as limiter:
        for name, seconds in [(PASSWORD, 1), (PASSWORD, 1), (PASSWORD, 180), ("ann", 1)]:  # The third is refused.
            decision = limiter.check(Request("POST", "/login", "192.0.2.1", target=name))
            if name == "ann":
                decision.refund()
            clock.advance(seconds)
    EventWriter(store).write_events(events, "live")
    summaries.summarise(store, NOON.timestamp() + 86_400)
    counts = """SELECT (SELECT (count(), uniqExact(target)) FROM attempts), (SELECT count() FROM rejections),
        (SELECT sum(length(keys)) FROM demand), (SELECT countIf(pair_hash != sipHash64(ip, target)) FROM attempts)"""
    before, masker = store.query(counts), PasswordMasker(store)

    masker.run()  # The rest of what its minute brings may still be on its way.
    assert holding(store, "hunter2") == {"attempts", "rejections", "demand", "usage_entries", summaries.TABLE}
    masker.run(settled_after_seconds=0)

    assert holding(store, "hunter2") == set()
    assert store.query(counts) == before
    [(mask,)] = store.query("SELECT DISTINCT target FROM attempts WHERE NOT refunded")
    assert mask.startswith(MASK)
    assert store.query("SELECT target, count() FROM rejections GROUP BY target") == [(mask, 1)]
    assert store.value("SELECT countIf(command ILIKE '%hunter%') FROM system.mutations") == 0


def test_the_names_of_real_accounts_and_an_attack_s_targets_stay(store, monkeypatch):
    def tried(host, name, second=0, times=1, **fields):
        ts = NOON + timedelta(seconds=second)
        return [attempt(ip=f"192.0.2.{host}", target=name, ts=ts, **fields) for _ in range(times)]

    def login(host, name="ann@example.org", second=60, **fields):
        return tried(host, name, second, refunded=True, **fields)

    stay = [
        *tried(1, "no login follows"),
        *tried(2, "a login came before", 120) + login(2),
        *tried(3, "a login came much later") + login(3, second=601),
        *tried(4, "ann@exmaple.org") + tried(4, "ann") + login(4),
        *tried(5, "a colleague") + login(5) + login(99, "a colleague", -6 * 86_400),
        *tried(6, "locked out", times=5) + login(6),
        *tried(7, "also tried elsewhere") + login(7) + tried(98, "also tried elsewhere"),
        *[one for n in range(4) for one in tried(8, f"victim {n}")] + login(8),
        *tried(9, "of another service") + login(9, service="blog"),
    ]
    passwords = [
        *tried(10, "secret one") + tried(10, "ann@example.orgsecret two") + login(10),
        rejection(ip="192.0.2.11", target="secret three", key="192.0.2.11", key_kind="ip"),
        *login(11),
    ]
    EventWriter(store).write_events([*stay, *passwords], "live")
    monkeypatch.setattr(masking, "_NAMES_AT_ONCE", 2)

    PasswordMasker(store).run(settled_after_seconds=0)

    names = {name for (name,) in store.query("SELECT target FROM attempts UNION ALL SELECT target FROM rejections")}
    assert {name for name in names if not name.startswith(MASK)} == {event.target for event in stay}
    assert sum(name.startswith(MASK) for name in names) == 3
    assert store.query("SELECT key, client FROM rejections") == [("192.0.2.11", "acme")]
