"""The view `usage`, from limiters' events to erasure and backups."""

from datetime import date, timedelta

from tests.support.events import NOON, usage
from tests.support.limiter import Clock, Collector, admitted
from throttlewatch.analytics.admin.backup import backup, restore
from throttlewatch.analytics.admin.forget import forget, name_as_stored
from throttlewatch.analytics.queries.demand.reports import reported_policies
from throttlewatch.analytics.writing.maintenance import read_retention
from throttlewatch.analytics.writing.writer import EventWriter
from throttlewatch.events import encode_lines
from throttlewatch.ingest.settings import IngestSettings
from throttlewatch.limiter import Limiter

DAY = date(2026, 6, 1)
ROWS = "SELECT day, key, plan, used, refused, `limit` FROM usage ORDER BY ALL"


def test_it_counts_what_was_spent_under_each_plan_once(store):
    clock, sink = Clock(), Collector()
    clock.microseconds = int(NOON.timestamp()) * 10**6
    quota = {"limit": "100/month", "plans": {"pro": "200/month", "top": "unlimited"}, "key": "user"}
    for _ in range(2):  # Two workers, which count apart.
        with Limiter({"policies": {"quota": quota}}, clock=clock, sink=sink) as limiter:
            assert admitted(lambda limiter=limiter: limiter.hit("quota", "ann", 20, "Free"), 150) == 5
            limiter.hit("quota", "ann", plan="pro").settle({"quota": 7})
            limiter.hit("quota", "bob", plan="top")
            refunded = limiter.hit("quota", "bob", 9, plan="top")
            clock.advance(1)
            limiter.flush()
            refunded.refund()
    lines, writer = encode_lines(sink.events), EventWriter(store)
    writer.write_lines(lines, "live", "post")
    assert not writer.write_lines(lines, "live", "again").stored
    assert store.query(ROWS) == [
        (DAY, "ann", "free", 200, 290, 100),
        (DAY, "ann", "pro", 14, 0, 200),
        (DAY, "bob", "top", 2, 0, None),
    ]
    assert "by_day" in str(store.query(f"EXPLAIN SELECT key, sum(used) FROM usage WHERE day >= '{DAY}' GROUP BY key"))
    reported = reported_policies(store, NOON, NOON + timedelta(1), plans=True)
    assert [(each.plan, each.limit) for each in reported] == [("", 100), ("pro", 200), ("top", 0)]


def test_forget_backups_and_retention_cover_it(store, tmp_path):
    days = [usage({"ann": 3, "ann|192.0.2.1": 1, "bob": 5}, {"bob": 2}, ts=NOON + timedelta(n)) for n in range(2)]
    EventWriter(store).write_events([*days, usage({"ANN": 4}, key_kind="client", policy="other")], "live")
    before = store.query(ROWS)
    backup(store, tmp_path / "backup.zip")
    assert forget(store, name_as_stored(store, "ann"))["usage"] == 4
    assert {key for _, key, *_ in store.query(ROWS)} == {"bob", "ANN"}
    assert restore(store, tmp_path / "backup.zip", {})["usage_entries"] == 4
    assert store.query(ROWS) == before
    assert read_retention(store)["usage_entries"] == 90
    assert IngestSettings(retention_days=7).retention()["usage_entries"] == 7
    assert IngestSettings(retention_days=7, usage_retention_days=400).retention()["usage_entries"] == 400
