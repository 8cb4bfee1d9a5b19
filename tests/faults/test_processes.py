"""Throttlewatch's own processes, run apart."""

import pytest

from tests.support.deployment import paused


@pytest.mark.long
def test_ingest_that_never_started_and_then_is_killed_and_then_hangs(deployment):
    deployment.start_clickhouse()
    scheduler = deployment.serve("alerts", "dashboard", ready=False)
    deployment.assert_blind(scheduler, "ingest-stalled", "No ingest process", "throttlewatch serve")
    ingest = deployment.serve("ingest", data=deployment.directory / "another-host")
    deployment.assert_recovers(scheduler, "ingest-stalled")

    deployment.receiver.calls.clear()
    ingest.kill()
    deployment.send(ingest.url)
    deployment.assert_blind(scheduler, "ingest-stalled", "No ingest process", f":{ingest.port}")
    ingest.start()
    deployment.assert_recovers(scheduler, "ingest-stalled")

    deployment.receiver.calls.clear()
    with paused(ingest):
        deployment.send(ingest.url)
        deployment.assert_blind(scheduler, "ingest-stalled", "No ingest process", "/readyz")
    deployment.assert_recovers(scheduler, "ingest-stalled")

    deployment.receiver.calls.clear()
    other = deployment.serve("ingest", data=deployment.directory / "a-third-host")
    ingest.kill()
    deployment.send(other.url)
    deployment.step_until(
        lambda: "gone" in [each["state"] for each in scheduler.health()["processes"]], "Health to miss it"
    )
    deployment.assert_recovers(scheduler)
    assert deployment.alerts() == []


def test_a_receiver_that_is_down_stops_the_watchdog_and_hears_everything_later(deployment):
    server = deployment.serve()
    deployment.receiver.answers = [(503, {"Retry-After": "1"})] * 10_000
    deployment.send(server.url, 101, client="mallory")
    deployment.assert_exact_counts()
    deployment.step_until(lambda: server.readiness().status_code == 503, "/readyz to say so")
    assert "No receiver takes" in server.readiness().text
    assert server.metrics()["deliveries_retrying", "soc"] > 0
    assert not deployment.is_watchdog_pinged()

    deployment.receiver.answers = []
    deployment.receiver.calls.clear()
    deployment.await_notification("client-throttles")
    deployment.assert_recovers(server)
    assert server.metrics()["alerts_firing", "client-throttles", "warning"] == 1


def test_a_machine_that_is_paused_for_four_minutes_pages_nobody(deployment):
    server = deployment.serve()
    application = deployment.application(server.url)
    deployment.step()
    with paused(server), paused(application):
        deployment.step(240)
    for job in ("watching the scheduler", "reading the pipeline's status", "a direct delivery"):
        server.step(0, again=job)  # They can wake before any evaluation or probe does.
    assert server.readiness().status_code == 200
    deployment.assert_recovers(server)
    assert deployment.alerts() == []
