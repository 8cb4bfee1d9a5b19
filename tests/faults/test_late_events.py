"""Late events, which reopen past times, and the live page that must not wait for them."""

from datetime import UTC, datetime, timedelta

from tests.support.pipeline import rows
from tests.support.services import wait_for


def test_a_live_breach_is_paged_on_arrival_and_before_an_event_of_each_past_day_is_judged(deployment):
    """Each late event is an alert of its own, so none can be skipped. No scheduled evaluation comes in time to help."""
    deployment.settings["evaluate_every"] = "1m"
    deployment.rules["archive"] = {"kind": "count", "where": {"policy": "archive"}, "above": 0, "window": "1s"}
    ingest, alerts = deployment.serve("ingest"), deployment.serve("alerts", "dashboard", ready=False)
    wait_for(lambda: alerts.health()["evaluated_at"], "the first evaluation")
    days = [datetime.now(UTC) - timedelta(days=day) for day in range(1, 102)]
    late = [event for day in days for event in deployment.refusals(1, ts=day, policy="archive")]

    deployment.post(ingest, late + deployment.refusals(101, client="live")).raise_for_status()

    [live] = wait_for(lambda: deployment.alerts("client-throttles"), "the page", timeout=40)
    assert (live["labels"]["client"], "late" in live["annotations"]) == ("live", False)
    wait_for(lambda: rows(alerts.viewer, "SELECT count() FROM alerts WHERE rule = 'archive'") == [[101]], "the rest")
    wait_for(lambda: deployment.alerts("archive"), "a late notification")
    heard = [rule for _, rule in deployment.receiver.heard()]
    assert heard.index("client-throttles") < heard.index("archive")  # Found together, they would come in name order.
    deployment.assert_exact_counts(alerts)
