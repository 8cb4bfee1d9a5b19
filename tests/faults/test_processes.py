"""Throttlewatch's own processes, run apart."""

from tests.support.deployment import paused
from tests.support.services import wait_for


def test_ingest_that_never_started_and_then_is_killed_and_then_hangs(deployment, clickhouse_url):
    deployment.settings["clickhouse"] = clickhouse_url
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
    wait_for(lambda: "gone" in [each["state"] for each in scheduler.health()["processes"]], "Health to miss it")
    deployment.assert_recovers(scheduler)
    assert deployment.alerts() == []


def test_a_receiver_that_is_down_stops_the_watchdog_and_hears_everything_later(deployment):
    server = deployment.serve()
    deployment.receiver.answers = [(503, {"Retry-After": "1"})] * 10_000
    deployment.send(server.url, 101, client="mallory")
    wait_for(lambda: server.readiness().status_code == 503, "/readyz to say so", 180)
    assert "No receiver takes" in server.readiness().text
    assert server.metrics()["deliveries_retrying", "soc"] > 0
    deployment.assert_watchdog_is_quiet()

    deployment.receiver.answers = []
    deployment.receiver.calls.clear()
    deployment.await_notification("client-throttles")
    deployment.assert_recovers(server)
    assert server.metrics()["alerts_firing", "client-throttles", "warning"] == 1
