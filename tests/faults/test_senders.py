"""Applications with wrong clocks, wrong tokens or bad lines, or that are killed."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.support.deployment import paused
from tests.support.pipeline import api
from throttlewatch.events import Heartbeat


def states(server):
    return sorted(source["state"] for source in server.health()["sources"])


def test_senders_whose_clocks_are_ahead_or_whose_lines_or_token_are_bad_are_named(deployment):
    deployment.rules["dead-letters"] = {"resolve_after": "2m"}
    deployment.constants["ingest.refused_posts._RECENT_SECONDS"] = 31  # This sender retries once in each step.
    server = deployment.serve()
    for name, ahead in {"minutes": 600, "hour": 3600, "day": 25 * 3600}.items():
        time = datetime.now(UTC) + timedelta(seconds=ahead)
        heartbeat = Heartbeat(1, name, 10**9, time, f"{name}-shop", time, 3600, host=f"{name}-host")
        events = deployment.refusals(3, ts=time, source=name, service=f"{name}-shop")
        for post in ([heartbeat], events):  # As a limiter does. A sender is named by its host once that is known.
            deployment.post(server, post).raise_for_status()
        alert = deployment.await_notification("clock-skew", f"{name}-host", "NTP")
        assert alert["labels"]["service"] == f"{name}-shop"
        assert {"minutes": "10 min ahead", "hour": "1 h ahead", "day": "24 hours ahead"}[name] in str(alert)
    deployment.sent -= 3
    assert states(server) == ["clock ahead", "clock ahead"]

    server.sender.post("/api/events", content=b'{"service": "billing", "host": "cron-1", "type": "rejection"}\n')
    assert (
        deployment.await_notification("dead-letters", "cron-1", "missing required field")["labels"]["service"]
        == "billing"
    )

    deployment.step(80)
    [shown] = [fault for fault in server.faults() if fault["rule"] == "dead-letters"]
    assert (shown["alert"], "cron-1" in shown["what"]) == (deployment.alerts("dead-letters")[0]["fingerprint"], True)

    with api(server.url, "last year's token", verify=False) as outdated:

        def is_reported():
            assert outdated.post("/api/events", content=b"").status_code == 401
            return deployment.alerts("posts-refused")

        deployment.step_until(is_reported, "a notification of the wrong token")
    deployment.await_notification(
        "posts-refused", "127.0.0.1 sends a wrong or missing token", "THROTTLEWATCH_INGEST_TOKEN"
    )

    assert server.readiness().status_code == 200
    deployment.await_notification("posts-refused", status="resolved")
    deployment.await_notification("dead-letters", status="resolved")
    deployment.assert_recovers(server, "clock-skew")


@pytest.mark.long
def test_a_killed_replica_pages_nobody_and_nor_does_our_own_stall_but_a_whole_service_does(deployment):
    def pass_time(seconds):
        for _ in range(seconds // 55):  # A heartbeat is overdue after 70.
            deployment.step(55)

    scheduler, ingest = deployment.serve("alerts", "dashboard", ready=False), deployment.serve("ingest")
    first, second = (deployment.application(ingest.url) for _ in range(2))
    deployment.assert_exact_counts()
    deployment.step()
    assert states(scheduler) == ["reporting"] * 2

    first.kill()
    pass_time(165)
    assert states(scheduler) == ["ended", "reporting"]
    [loss] = scheduler.health()["losses"]
    assert (str(first.popen.pid) in loss["where"], "may be missing" in loss["what"]) == (True, True)

    with paused(ingest):
        deployment.hanging = ["sending"]
        deployment.await_notification("ingest-stalled")
        pass_time(165)
        assert states(scheduler) == ["ended", "held up"]
    deployment.hanging = []
    pass_time(110)
    deployment.assert_recovers(scheduler, "ingest-stalled")

    second.kill()
    deployment.await_notification("source-silent", "Nothing from 1 source", "Next step: ")
    assert states(scheduler) == ["ended", "silent"]
    deployment.application(ingest.url)
    deployment.await_notification("source-silent", status="resolved")
    deployment.assert_exact_counts()
    assert (states(scheduler), scheduler.faults()) == (["ended", "ended", "reporting"], [])
