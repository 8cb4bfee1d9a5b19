"""Disks that fill."""

from tests.support.deployment import filled


def test_a_full_data_disk_is_warned_of_and_then_reported_with_no_state_database(deployment):
    disk = deployment.small_disk("disk")
    deployment.data = disk / "data"
    server = deployment.serve()
    deployment.send(server.url)
    deployment.assert_exact_counts()

    with filled(disk, leaving_bytes=4 * 2**20):
        warning = deployment.await_notification("disk-filling", "data directory is nearly full", "retention_days")
        assert warning["labels"]["severity"] == "warning"
        assert server.readiness().status_code == 200

        with filled(disk):
            assert deployment.post(server, deployment.refusals(5, source="lost")).status_code == 503
            deployment.sent -= 5
            deployment.send(server.url)
            deployment.assert_blind(server, "state-unavailable", "data directory is full", "retention_days")
            assert "ingest-stalled" in [fault["rule"] for fault in server.faults()]

    deployment.await_notification("disk-filling", status="resolved")
    deployment.assert_recovers(server, "state-unavailable")
    deployment.step_until(lambda: not server.faults(), "Health to be green")


def test_a_full_tmpdir_stops_nothing_and_is_named_by_a_scheduler_in_another_process(deployment):
    disk = deployment.small_disk("tmp", megabytes=8)
    ingest = deployment.serve("ingest", TMPDIR=str(disk))
    scheduler = deployment.serve("alerts", "dashboard")

    with filled(disk):
        assert deployment.post(ingest, deployment.refusals(101, client="mallory")).status_code == 200
        deployment.await_notification("disk-filling", "(TMPDIR) is full", str(disk), "set `TMPDIR`")
        deployment.await_notification("client-throttles")
        deployment.assert_recovers(scheduler)

    deployment.assert_recovers(scheduler, "disk-filling")
