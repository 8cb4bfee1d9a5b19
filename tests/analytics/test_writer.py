"""The write path: each event once, and bad lines set aside."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.faults import ROLLUPS
from tests.support.events import NOON, attempt, rejection, snapshot
from tests.support.variants import long
from throttlewatch.analytics.engine.store import StoreUnavailable
from throttlewatch.analytics.writing import writer as writing
from throttlewatch.analytics.writing.writer import TABLES, EventWriter
from throttlewatch.events import MAX_LINE_BYTES, Demand, Heartbeat, encode_lines

HOSTILE = ["o'neil\\", "a\0b\n", "{x:String} %s $1$", "日本語", "');--"]


def line(**changes):
    return json.dumps(msgspec.to_builtins(rejection()) | changes).encode()


@pytest.mark.parametrize("examples", [6, *long(25)])
def test_an_event_counts_once_in_any_grouping_and_order(store, examples):
    batch = st.lists(st.tuples(st.sampled_from(HOSTILE), st.integers(0, 25)), min_size=1, max_size=30)
    check = given(st.uuids(), st.lists(batch, min_size=2, max_size=5))(lambda run, batches: write(store, run, batches))
    settings(max_examples=examples)(check)()


def write(store, run, batches):
    def event(source, seq):
        make = (snapshot, rejection, attempt, rejection)[seq % 4]
        return make(source=f"{run}{source}", seq=seq, ts=NOON + timedelta(hours=seq * 37 % 26 * 30))

    def stored():
        both = " UNION ALL ".join(f"SELECT source, seq FROM {table}" for table in TABLES.values())
        return sorted(store.query(f"SELECT substring(source, 37), seq FROM ({both}) WHERE source LIKE '{run}%'"))

    seen = set(stored())
    for batch in batches:
        report = EventWriter(store).write_lines(encode_lines([event(*each) for each in batch]), "live", "test")
        assert (report.stored, report.stored + report.duplicates) == (len(set(batch) - seen), len(batch))
        seen |= set(batch)
    assert stored() == sorted(seen)
    for query in ROLLUPS.values():
        assert sorted(store.query(query)) == sorted(store.query(query, settings={"optimize_use_projections": 0}))


def test_a_write_in_two_halves_that_loses_one_is_completed_by_the_next(store, monkeypatch):
    if store.url:
        pytest.skip("only the embedded engine gets two halves")
    monkeypatch.setattr(writing, "SPLIT_ROWS", 5)
    events, insert = [snapshot(seq=seq) for seq in range(9)], store.insert_arrow

    def refuse_the_first_half(table, rows):
        if rows["seq"][0].as_py() == 0:
            raise StoreUnavailable("no room")
        insert(table, rows)

    with monkeypatch.context() as failing:
        failing.setattr(store, "insert_arrow", refuse_the_first_half)
        with pytest.raises(StoreUnavailable):
            EventWriter(store).write_events(events, "live")
    report = EventWriter(store).write_events([*events, snapshot(seq=9)], "live")
    assert (report.stored, report.duplicates) == (5, 5)
    assert store.query("SELECT seq FROM snapshots ORDER BY seq") == [(seq,) for seq in range(10)]


def test_identity_is_source_and_seq_whatever_the_time_says(store):
    writer = EventWriter(store)
    writer.write_events([rejection(seq=1)], "live")
    assert writer.write_events([rejection(seq=1, ts=NOON - timedelta(days=70))], "import").duplicates == 1


def test_thousands_of_sources_in_one_batch(store):
    events = [rejection(source=f"{n:05}{'é' * 20}", seq=2**63 - 1 - n) for n in range(3000)]
    writer = EventWriter(store)
    assert [writer.write_events(part, "live").stored for part in (events[::2], events)] == [1500, 1500]


def test_writers_that_share_a_directory_take_turns(store):
    events = [rejection() for _ in range(500)]
    with ThreadPoolExecutor(4) as threads:
        reports = list(threads.map(lambda _: EventWriter(store).write_events(events, "live"), range(4)))
    assert sum(report.stored for report in reports) == store.value("SELECT count() FROM rejections") == 500


@pytest.mark.parametrize("fixture", ["store", "server_store"])
def test_every_field_comes_back_as_it_was_sent(request, fixture):
    store = request.getfixturevalue(fixture)
    ts = datetime(2026, 6, 1, 21, 0, 0, 123_000, timezone(timedelta(hours=9)))
    events = [
        rejection(ts=ts, retry_after=0.1, limit=2**40, path=HOSTILE[1], user_agent=HOSTILE[3], enforced=False),
        attempt(target=HOSTILE[0], refunded=True, trace_id="4bf9" * 8, labels={text: text for text in HOSTILE}),
        snapshot(requests=None, rejected=3),
        Heartbeat(1, "a", 1, ts, "shop", ts, final=True, dropped_rejections=4),
        Demand(1, "a", 2, ts, "shop", 60, "p", "fixed_window", 5, 0.5, 5, "ip", True, 9, ["k"], [7], [9]),
    ]
    EventWriter(store).write_lines(encode_lines(events), "live", "test")
    for event in events:
        [row] = store.records(f"SELECT 1 AS v, * FROM {TABLES[type(event)]}")
        nowhere = {"country": "", "asn": 0, "as_name": ""} if hasattr(event, "ip") else {}
        assert row == msgspec.structs.asdict(event) | {"origin": "live"} | nowhere


BAD_LINES = [
    (line()[:80], "truncated"),
    (line().replace(b"acme", b"ac\xffme"), "UTF-8"),
    (line(seq="17"), "Expected `int`, got `str` - at `$.seq`"),
    (line(type="other"), "$.type"),
    (line(v=2), "$.v"),
    (line(labels=dict.fromkeys("abcdefghi", "")), "length <= 8 - at `$.labels`"),
    (line(ts="2026-06-01T12:00:00"), "timezone"),
    (line(ts="1970-01-01T00:00:05Z"), "before the year 2000"),
    (line(ts="0001-01-01T00:00:00+23:00"), "before the year 2000"),
    (line(ts="2099-01-01T00:00:00Z"), "24 hours ahead"),
    (encode_lines([Heartbeat(1, "a", 1, NOON, "shop", NOON.replace(year=2099))]).strip(), "`complete_until`"),
    (line(client="\ud800"), "malformed"),
    (line(path="x" * MAX_LINE_BYTES), "longer than 262,144 bytes"),
    (line()[:-1] + b',"x":' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested too deeply"),
    (line() + b"\r" + line(), "CR alone"),
    (b"[]", "Expected `object`"),
]


def test_a_bad_line_is_kept_once_with_its_place_and_reason_and_its_neighbours_are_stored(store):
    body = b"\n".join(each for bad, _ in BAD_LINES for each in (line(), bad))
    for _ in range(2):
        EventWriter(store).write_lines(body, "import", "a.jsonl")
    assert store.query("SELECT count(), (SELECT count() FROM heartbeats) FROM rejections") == [(len(BAD_LINES), 0)]
    kept = store.query("SELECT place, origin, reason, line FROM dead_letters ORDER BY length(place), place")
    for number, ((bad, why), (place, origin, reason, text)) in enumerate(zip(BAD_LINES, kept, strict=True), 1):
        assert (place, origin) == (f"a.jsonl:{2 * number}", "import")
        assert why in reason
        assert text.startswith(bad[:2].decode())
    assert store.counters.read("dead_letters") == {(): len(BAD_LINES)}


def test_unusual_lines_are_stored_and_cannot_set_our_own_columns(store):
    lines = [
        b"\xef\xbb\xbf" + line(),
        line(ts="2026-06-01t12:00:00z"),
        line(ts="2026-06-01T12:00:00.000999Z"),
        line()[:-1] + b',"client":"acme"}',
        line(origin="replay", stored_at="2001-01-01T00:00:00Z", unknown={"a": [1]}),
    ]
    report = EventWriter(store).write_lines(b"\r\n \r\n".join(lines), "live", "test")
    assert (report.stored, report.bad_lines) == (5, [])
    assert store.query("SELECT DISTINCT ts, origin, stored_at > now() - 600 FROM rejections") == [(NOON, "live", True)]


@pytest.mark.long
def test_a_batch_may_span_101_days_or_101_months(store):
    days = [rejection(ts=NOON - timedelta(days=n)) for n in range(101)]
    months = [rejection(ts=datetime(2010 + n // 12, n % 12 + 1, 1, tzinfo=UTC)) for n in range(101)]
    assert EventWriter(store).write_events(days + months, "import").stored == 202
    assert store.value("SELECT count() FROM rejections") == 202


def test_history_is_never_stored_as_live(store):
    EventWriter(store).write_events([rejection(source="import:a"), rejection(source="b")], "live")
    assert store.query("SELECT origin FROM rejections ORDER BY source") == [("live",), ("import",)]


@pytest.mark.parametrize("fixture", ["store", "server_store"])
def test_an_insert_that_comes_after_its_deadline_stores_nothing(request, fixture):
    store = request.getfixturevalue(fixture)
    writer = EventWriter(store)
    batch = writer.batch()
    batch.add_events([rejection()])
    with pytest.raises(StoreUnavailable, match="deadline"):
        writer.write(batch, "live", owned_until=time.monotonic() - 2)
    assert store.value("SELECT count() FROM rejections") == 0
    assert writer.write(batch, "live", owned_until=time.monotonic() + writing.INSERT_SECONDS).stored == 1


def test_a_heartbeat_is_not_stored_before_what_it_vouches_for(store):
    events = [Heartbeat(1, "test", 2, NOON, "shop", NOON), rejection(seq=0), snapshot(seq=1)]
    store.command("ALTER TABLE snapshots MODIFY SETTING max_parts_in_total = 0")
    with pytest.raises(StoreUnavailable):
        EventWriter(store).write_events(events, "live")
    assert store.value("SELECT count() FROM heartbeats") == 0
    store.command("ALTER TABLE snapshots RESET SETTING max_parts_in_total")
    report = EventWriter(store).write_events(events, "live")
    assert (report.stored, report.duplicates) == (2, 1)
