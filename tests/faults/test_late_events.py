"""Late events, which reopen past times, and the live page that must not wait for them."""

from datetime import UTC, datetime, timedelta

import pytest


@pytest.mark.parametrize("day_count", [13, pytest.param(101, marks=pytest.mark.long)])
def test_a_live_breach_is_paged_on_arrival_and_before_an_event_of_each_past_day_is_judged(deployment, day_count):
    """Each late event is an alert of its own, so none can be skipped. No scheduled evaluation comes in time to help."""
    deployment.rules["archive"] = {"kind": "count", "where": {"policy": "archive"}, "above": 0, "window": "1s"}
    deployment.settings["evaluate_every"] = "1m"
    _, ingest = deployment.serve("alerts", ready=False), deployment.serve("ingest", ready=False)
    deployment.step()
    days = [datetime.fromtimestamp(deployment.now, UTC) - timedelta(days=day) for day in range(1, day_count + 1)]
    late = [event for day in days for event in deployment.refusals(1, ts=day, policy="archive")]

    deployment.post(ingest, late + deployment.refusals(101, client="live")).raise_for_status()
    deployment.step(1)

    [live] = deployment.alerts("client-throttles")
    assert (live["labels"]["client"], "late" in live["annotations"]) == ("live", False)
    assert deployment.store.value("SELECT count() FROM alerts WHERE rule = 'archive'") == day_count
    heard = [rule for _, rule in deployment.receiver.heard()]
    assert heard.index("client-throttles") < heard.index("archive")  # Found together, they would come in name order.
    deployment.assert_exact_counts()
