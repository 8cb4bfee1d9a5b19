"""Applications with wrong clocks, wrong tokens or bad lines, or that are killed."""

from datetime import UTC, datetime, timedelta

from tests.support import shifted
from tests.support.deployment import paused
from tests.support.pipeline import api
from tests.support.services import wait_for
from throttlewatch.events import Heartbeat


def states(server):
    return sorted(source["state"] for source in server.health()["sources"])


def test_senders_whose_clocks_are_ahead_or_whose_lines_or_token_are_bad_are_named(deployment):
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

    with api(server.url, "last year's token") as outdated:

        def is_reported():
            assert outdated.post("/api/events", content=b"").status_code == 401
            return deployment.alerts("posts-refused")

        wait_for(is_reported, "a notification of the wrong token", 180)
    deployment.await_notification(
        "posts-refused", "127.0.0.1 sends a wrong or missing token", "THROTTLEWATCH_INGEST_TOKEN"
    )

    assert server.readiness().status_code == 200
    deployment.await_notification("posts-refused", status="resolved")
    deployment.await_notification("dead-letters", status="resolved")
    deployment.assert_recovers(server, "clock-skew")


def test_a_killed_replica_pages_nobody_and_nor_does_our_own_stall_but_a_whole_service_does(deployment):
    def pass_time(seconds, heard):
        """In steps, each of which the scheduler sees, with a heartbeat from so many sources."""
        for _ in range(seconds // 35):
            clock.advance(35)
            start = clock()

            def is_seen(start=start):
                health = scheduler.health()
                fresh = [each for each in health["sources"] if _seconds(each["last_seen"]) > start - 15]
                return len(fresh) == heard and _seconds(health["evaluated_at"]) > start

            wait_for(is_seen, "the heartbeats and an evaluation")

    clock = shifted.ShiftedClock(deployment.directory / "shift", -3600)
    deployment.rules |= {"clock-skew": {"enabled": False}, "source-silent": {}}
    options = {"command": shifted.COMMAND, "SHIFT_FILE": str(clock.path)}
    scheduler, ingest = deployment.serve("alerts", "dashboard", ready=False, **options), deployment.serve("ingest")
    first, second = (shifted.application(deployment, ingest.url, clock) for _ in range(2))
    deployment.assert_exact_counts(scheduler)
    wait_for(lambda: states(scheduler) == ["reporting"] * 2, "both replicas")

    first.kill()
    pass_time(140, heard=1)
    assert states(scheduler) == ["ended", "reporting"]
    [loss] = scheduler.health()["losses"]
    assert (str(first.popen.pid) in loss["where"], "may be missing" in loss["what"]) == (True, True)

    deployment.receiver.calls.clear()
    with paused(ingest):
        deployment.await_notification("ingest-stalled")
        pass_time(175, heard=0)
        assert "silent" not in states(scheduler)
    pass_time(105, heard=1)
    deployment.assert_recovers(scheduler, "ingest-stalled")

    second.kill()
    pass_time(140, heard=0)
    deployment.await_notification("source-silent", "Nothing from 1 source", "Next step: ")
    shifted.application(deployment, ingest.url, clock)
    deployment.await_notification("source-silent", status="resolved")
    deployment.assert_exact_counts(scheduler)
    wait_for(lambda: states(scheduler) == ["ended", "ended", "reporting"], "Health to be green")
    assert [fault["rule"] for fault in scheduler.faults() if fault["rule"] != "clock-skew"] == []


def _seconds(text):
    return datetime.fromisoformat(text).timestamp()
