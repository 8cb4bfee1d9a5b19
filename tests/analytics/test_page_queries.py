"""Whichever rollups and look-ups a page's query takes, it gives what a plain reading of the rows gives."""

import math
import random
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from ipaddress import ip_network
from itertools import pairwise

import pytest

from tests.support.events import rejection
from tests.support.services import wait_for
from tests.support.variants import long
from throttlewatch.analytics.admin.forget import forget
from throttlewatch.analytics.admin.person import Name
from throttlewatch.analytics.engine import migrate
from throttlewatch.analytics.engine.store import EventStore
from throttlewatch.analytics.queries.evidence import Subject, gather
from throttlewatch.analytics.queries.pages import coverage, narrowing, offenders, ranking, search, traffic
from throttlewatch.analytics.queries.pages.scope import DAY_SECONDS, Scope, unit_of
from throttlewatch.analytics.queries.pages.sharing import shared
from throttlewatch.analytics.writing.writer import EventWriter

START = int(datetime(2026, 1, 10, tzinfo=UTC).timestamp())
DAYS = 60
ADDRESSES = ["", "unknown", "192.0.2.4", "192.0.2.44", "::ffff:192.0.2.9", "198.51.100.7", "2001:db8::1", "2001:DB8::2"]
ADDRESSES += [f"203.0.{third}.{fourth}" for third in range(4) for fourth in range(4)]
CLIENTS = ["ann@acme.test", "joann@acme.test", "Ann@Acme.test", "it's", "", *(f"client-{n}" for n in range(30))]
FILTERS = [
    {},
    {"service": "shop"},
    {"endpoint": ""},
    {"mode": "log_only"},
    {"client": "ann@acme.test"},
    {"client": "nobody"},
    {"client": "client-1", "policy": "api"},
    {"ip": "192.0.2.4"},
    {"ip": "2001:db8::/64"},
    {"network": "192.0.2.0/24"},
    {"network": "2001:db8::/48", "q": "ACME"},
    {"user": "bob"},
    {"target": "ann@acme.test"},
    {"target": "eve", "service": "shop"},
    {"target": "eve", "client": "ann@acme.test"},
    {"request_id": "request-7"},
    *({"q": text} for text in ("client-1", "ann@", "/orders/1", "CURL", "request-7", "nowhere")),
    *({"exact": text} for text in ("client-1", "ANN@acme.test", "192.0.2.4", "request-7", "eve")),
]


def made_up(chance, bursts=500):
    """Bursts by callers whose popularity shifts from week to week, so that a month's leader need not lead a range."""
    for _ in range(bursts):
        at = START + chance.random() * DAYS * DAY_SECONDS
        rank = (int(len(CLIENTS) ** chance.random()) - 1 + int(at) // (7 * DAY_SECONDS) % 3 * 2) % len(CLIENTS)
        fields = {
            "client": CLIENTS[rank],
            "ip": ADDRESSES[(rank + chance.choice([2, 2, 2, 3, 9])) % len(ADDRESSES)],
            "service": chance.choice(["shop", "api"]),
            "policy": chance.choice(["login", "api"]),
            "endpoint": chance.choice(["/login", "/orders/{id}", ""]),
            "path": f"/orders/{chance.randrange(20)}",
            "enforced": chance.random() < 0.8,
            "key": chance.choice("ab"),
            "key_kind": chance.choice(["client", "client", "ip", "global"]),
            "user": chance.choice(["", "", "bob"]),
            "target": chance.choice(["", "", "", "ann@acme.test", "eve"]),
            "user_agent": chance.choice(["curl/8", "okhttp"]),
        }
        for _ in range(chance.choice([1, 2, 12])):
            at += chance.choice([0, 0.001, 0.4, 1, 2, 300])
            yield rejection(
                ts=datetime.fromtimestamp(START, UTC) + timedelta(milliseconds=round((at - START) * 1000)),
                retry_after=chance.choice([None, 0.5, 1, 2, 700, 1e7]),
                request_id=f"request-{chance.randrange(100)}",
                **fields,
            )


def network(ip):
    ip = ip.removeprefix("::ffff:")
    return str(ip_network((ip, 48 if ":" in ip else 24), strict=False)) if ip not in ("", "unknown") else ""


def passes(row, name, value):
    callers, ids = [row[column].lower() for column in ("client", "ip", "user", "target")], [row["request_id"]]
    if name == "q":
        return any(value.lower() in text for text in [*callers, *ids, row["path"], row["user_agent"]])
    if name == "ip":
        return value in (row["ip"], unit_of(row["ip"]))
    if name == "exact":
        return value.lower() in callers or value in ids
    return value == {**row, "network": network(row["ip"]), "mode": "enforced" if row["enforced"] else "log_only"}[name]


def ranked(rows, name_of):
    counts = Counter((name_of(row), row["enforced"]) for row in rows)
    found = {(name, counts[name, True], counts[name, False]) for name, _ in counts if name}
    return sorted(found, key=lambda entry: (-entry[1], -entry[2], entry[0]))


def listed(answer):
    return [(unit_of(row["name"]), row["rejections"], row["log_only"]) for row in answer["rows"]]


def waits_and_early(rows):
    keys = defaultdict(lambda: defaultdict(list))
    for row in (row for row in rows if row["enforced"]):
        ms = round(row["ts"].timestamp() * 1000)
        seconds = keys[row["service"], row["policy"], row["key_kind"], row["key"]]
        seconds[ms // 1000].append((ms, ms + math.ceil(row["retry_after"] or 0) * 1000))
    pairs = [pair for seconds in keys.values() for pair in pairwise(seconds[second] for second in sorted(seconds))]
    early = sum(min(later)[0] + 1 < max(until for _, until in earlier) for earlier, later in pairs)
    return sum(map(len, keys.values())), early


def check_retries(store, everything):
    """Of each client on each day."""
    rows = defaultdict(list)
    for row in everything:
        day = int(row["ts"].timestamp()) // DAY_SECONDS * DAY_SECONDS
        rows[Subject("client", row["client"], day * 1000, (day + DAY_SECONDS) * 1000)].append(row)
    for subject, found in gather(store, "client", rows, ["live"]).items():
        figures = sum(one.seconds for one in found.policies), sum(one.early for one in found.policies)
        assert figures == waits_and_early(rows[subject]), subject


def stored(store):
    return store.records("SELECT * FROM rejections ORDER BY ts DESC, source DESC, seq DESC")


def check_rankings(store, scope, rows, limit):
    assert ranking.throttled_clients(store, scope) == len({row["client"] for row in rows if row["enforced"]})
    own = [row for row in rows if row["key_kind"] != "global"]
    tops = ranking.top_of_each(store, scope, ["ip", "network"], limit)
    for by, top in {**tops, "client": ranking.top(store, scope, "client", limit)}.items():
        expected = ranked(
            own, lambda row, by=by: {"network": network, "ip": unit_of}.get(by, str)(row[by.replace("network", "ip")])
        )
        assert top["count"] == len(expected)
        assert set(listed(top)) <= set(expected)
        shown = slice(by == "network", None)  # Networks that tie go by number.
        assert [entry[shown] for entry in listed(top)] == [entry[shown] for entry in expected[:limit]]
        assert all(sum(row["trend"]["rejections"]) == row["rejections"] for row in top["rows"])


def in_scope(everything, scope):
    matching = [row for row in everything if all(passes(row, *each) for each in scope.filters.items())]
    return matching, [row for row in matching if scope.start <= row["ts"].timestamp() < scope.end]


def check(store, everything, scope):
    ever, rows = in_scope(everything, scope)
    check_rankings(store, scope, rows, 3)
    enforced = sum(row["enforced"] for row in rows)
    assert sum(traffic.timeline(store, scope)["rejections"]) == enforced
    profile = offenders.profile(store, scope)
    assert (profile["rejections"], profile["log_only"]) == (enforced, len(rows) - enforced)
    assert (profile["last_seen"], profile["first_seen"]) == ((rows[0]["ts"], rows[-1]["ts"]) if rows else (None, None))
    for column, facet in offenders.facets(store, scope, ["user_agent", "target"], 100).items():
        assert listed(facet) == ranked(rows, lambda row, at=column: row[at])
    first = search.page(store, scope, 5)
    second = search.page(store, scope, 5, first["older"])["rows"] if first["older"] else []
    assert first["rows"] + second == rows[:10]
    assert coverage.origins(store, scope) == {row["origin"] for row in rows}
    ends = tuple(int(row["ts"].timestamp()) for row in ever[-1:] + ever[:1])
    assert coverage.extent(store, scope) == (ends or None)


def some_range(chance):
    end = START + chance.randrange(10 * 1440, (DAYS + 1) * 1440) * 60
    return end - chance.choice([3, 6, 12, 30, 45]) * DAY_SECONDS - chance.randrange(1440) * 60, end


@pytest.mark.parametrize("chosen", [[0, 6, 9, 12, 16, 22], *long(range(len(FILTERS)))], ids=["of each kind", "all"])
def test_every_filter_gives_the_plain_answer(store, chosen):
    chance = random.Random(1)
    EventWriter(store).write_events(made_up(chance), "live")
    everything = stored(store)
    for number in chosen:
        check(store, everything, Scope(*some_range(chance), FILTERS[number]))


@pytest.mark.long
def test_rankings_are_exact_whether_or_not_the_months_settle_them(store, monkeypatch):
    chance, outcomes, by_months = random.Random(2), [], ranking._by_months
    EventWriter(store).write_events(made_up(chance), "live")
    everything = stored(store)
    check_retries(store, everything)
    monkeypatch.setattr(ranking, "RUNNERS_UP", 4)
    monkeypatch.setattr(ranking, "_by_months", lambda *given: outcomes.append(by_months(*given)) or outcomes[-1])
    past_the_last = int(store.value("SELECT toUnixTimestamp(max(ts)) FROM rejections")) + 1
    to_the_present = [(past_the_last - days * DAY_SECONDS - 777, past_the_last) for days in (6, 20)]
    for start, end in [*(some_range(chance) for _ in range(11)), *to_the_present]:
        scope = Scope(start, end, chance.choice(FILTERS[:4]))
        check_rankings(store, scope, in_scope(everything, scope)[1], chance.choice([1, 2, 5]))
    assert {outcome is None for outcome in outcomes} == {True, False}


@pytest.mark.long
@pytest.mark.parametrize("spans", [0, *long(100)])
def test_a_caller_with_too_many_addresses_to_list_is_counted_whole(store, monkeypatch, spans):
    monkeypatch.setattr(narrowing, "_MOST_SPANS", spans)
    EventWriter(store).write_events(made_up(random.Random(3), 200), "live")
    monkeypatch.setattr(narrowing, "_MOST_ADDRESSES", 1)
    for filters in ({"client": "client-1"}, {"network": "192.0.2.0/24"}):
        check(store, stored(store), Scope(START + 60, START + 50 * DAY_SECONDS, filters))


@pytest.mark.parametrize(
    ("name", "keys"), [("target", "client, key_kind"), ("exact", "ip, enforced"), ("q", "country, asn, as_name")]
)
def test_the_callers_of_a_target_come_from_its_rollup(store, name, keys):
    EventWriter(store).write_events(made_up(random.Random(6), 50), "live")
    scope = narrowing.narrow(store, Scope(START + 60, START + 50 * DAY_SECONDS, {name: "eve"}))
    plan = scope.query(store, f"EXPLAIN SELECT * FROM {scope.rollup('rejections', keys, 'count()', grain=DAY_SECONDS)}")
    assert "ReadFromMergeTree (by_target)" in str(plan)


@pytest.mark.long
def test_an_older_store_answers_before_while_and_after_it_gains_the_rollups(tmp_path, monkeypatch):
    chance, scope = random.Random(4), Scope(START + 60, START + 50 * DAY_SECONDS, {"client": "ann@acme.test"})
    (tmp_path / "clickhouse").mkdir()
    with EventStore(tmp_path) as older, monkeypatch.context() as patch:
        patch.setattr(migrate, "MIGRATIONS", {number: migrate.MIGRATIONS[number] for number in (*range(1, 10), 15)})
        EventWriter(older).write_events(made_up(chance, 200), "live")
        older.command("SYSTEM STOP MERGES rejections")
        with EventStore(tmp_path) as store:
            patch.undo()
            EventWriter(store).write_events(made_up(chance, 100), "live")
            everything = stored(store)
            assert not narrowing.has_caller_rollups(store)
            check(store, everything, scope)
            store.command("SYSTEM START MERGES rejections")
            check(store, everything, scope.only())
            wait_for(lambda: narrowing.has_caller_rollups(store), "the rollups")
            check(store, everything, scope)


def test_the_rollups_keep_nothing_of_a_person_who_is_forgotten(store):
    EventWriter(store).write_events(made_up(random.Random(5), 200), "live")
    forget(store, Name("ann@acme.test"))
    scope = Scope(START + 60, START + 50 * DAY_SECONDS, {"exact": "ann@acme.test"})
    assert offenders.profile(store, scope)["first_seen"] is None
    check(store, stored(store), scope.only())


def test_a_question_that_is_already_running_is_not_asked_again():
    asked, began, may_end = [], threading.Event(), threading.Event()

    class Question:
        def __hash__(self):
            return 0

        def __eq__(self, other):
            may_end.set()  # A second asker has found the first.
            return True

    def ask():
        asked.append(began.set())
        assert may_end.wait(60)
        return [{"count": len(asked)}]

    with ThreadPoolExecutor() as pool:
        first = pool.submit(shared, Question(), ask)
        assert began.wait(60)
        assert shared(Question(), ask) == first.result() == [{"count": 1}]
    assert shared(Question(), ask) == [{"count": 2}]
    with pytest.raises(ZeroDivisionError):
        shared(Question(), lambda: 1 / 0)
