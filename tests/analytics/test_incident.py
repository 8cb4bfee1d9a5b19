"""The rows behind an alert."""

import pytest

from tests.support.events import NOON, attempt, rejection
from throttlewatch.analytics.queries.incident import AlertRows
from throttlewatch.analytics.writing.writer import EventWriter


@pytest.mark.parametrize("labels", [{"ip_prefix": "2001:db8::/64"}, {"label_plan": "free"}, {"client": "mallory"}])
def test_any_field_that_a_rule_groups_by_leaves_bystanders_out(store, labels):
    callers = [
        {"client": "mallory", "ip": "2001:db8::7", "labels": {"plan": "free"}},
        {"client": "bystander", "ip": "2001:db8:0:1::7", "labels": {"plan": "pro"}},
    ]
    EventWriter(store).write_events([make(ts=NOON, **who) for make in (rejection, attempt) for who in callers], "live")
    for table in ("rejections", "attempts"):
        evidence = AlertRows(store, table, [{**labels, "shift": "night"}], ["live"], NOON, NOON)
        assert [row["name"] for row in evidence.by("client", 5).rows] == ["mallory"]
        assert evidence.ignored == ["shift"]
