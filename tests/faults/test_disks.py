"""Disks that fill."""

import shutil

import pytest

from tests.support.deployment import filled
from tests.support.services import wait_for
from throttlewatch.analytics.writing.maintenance import read_retention


def fill(disk):
    with (disk / "everything else").open("ab") as file:
        file.write(bytes(shutil.disk_usage(disk).free))


@pytest.mark.long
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


def test_a_restart_with_a_lower_retention_frees_a_full_disk_and_ends_the_alert_of_the_process_before(deployment):
    disk = deployment.small_disk("disk")
    deployment.data = disk / "data"
    server = deployment.serve()
    for days, count in (40, 30_000), (1, 10):
        deployment.store.command(
            f"""INSERT INTO rejections (source, seq, ts, stored_at, path) SELECT '{days}', number,
                now() - INTERVAL {days} DAY AS ts, ts, randomPrintableASCII(200) FROM numbers({count})""",
            settings={"insert_allow_materialized_columns": 1},
        )
    deployment.sent = 10

    with filled(disk):
        firing = deployment.await_notification("state-unavailable", "lower `retention_days` and restart")
        server.kill()
    fill(disk)
    server.start()  # What anyone tries first.
    for _ in range(2):
        deployment.step()
    assert server.stop() == 0
    fill(disk)
    assert deployment.receiver.heard() == [("firing", "state-unavailable")]

    deployment.settings["retention_days"] = 7
    server = deployment.serve(ready=False)
    wait_for(lambda: shutil.disk_usage(disk).free > 5 * 2**20, "room")
    deployment.send(server.url)
    deployment.assert_recovers(server, "state-unavailable")
    assert deployment.alerts("state-unavailable", "resolved")[0]["fingerprint"] == firing["fingerprint"]
    assert read_retention(deployment.store)["rejections"] == 7


@pytest.mark.long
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
