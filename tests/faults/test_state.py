"""A PostgreSQL state that is shut down, says nothing or fails over, and schedulers that come and go."""

from datetime import UTC, datetime

import pytest

from tests.support.deployment import EVERY_JOB, paused
from tests.support.pipeline import TOKENS, api
from tests.support.postgres import Postgres
from tests.support.relay import Relay
from tests.support.services import free_port, wait_for
from throttlewatch.state.database import PostgresState
from throttlewatch.state.tables import leases

ADMIN = TOKENS["THROTTLEWATCH_ADMIN_TOKEN"]
SILENCE = {"matchers": {"client": "acme"}, "duration": "1h", "reason": "load test"}


@pytest.mark.long
def test_postgresql_that_is_shut_down_and_then_one_that_is_cut_off(deployment):
    deployment.start_clickhouse()
    postgres = deployment.cleanup.enter_context(Postgres())
    relay = deployment.cleanup.enter_context(Relay(postgres.port))
    url = postgres.new_url().replace(f":{postgres.port}/", f":{relay.port}/")
    deployment.settings |= {"state": url}
    server = deployment.serve()

    def cut():
        relay.cut()
        deployment.hanging = EVERY_JOB

    for strike, recover, client in ((postgres.shut_down, postgres.start, "first"), (cut, relay.reset, "second")):
        strike()
        assert deployment.post(server, deployment.refusals(101, client=client)).status_code == 200
        deployment.assert_blind(server, "state-unavailable", "`state` setting")
        recover()
        deployment.hanging = []
        assert deployment.await_notification("client-throttles")["labels"]["client"] == client
        deployment.assert_recovers(server, "state-unavailable")
        deployment.receiver.calls.clear()
    with api(server.url, ADMIN, verify=False) as admin:
        outages = admin.get("/api/alerts", params={"rule": "state-unavailable"}).json()
    assert [(one["notice"], one["status"]) for one in outages[-1]["deliveries"]] == [
        ("firing", "delivered"),
        ("resolved", "delivered"),
    ]


@pytest.mark.long
def test_a_scheduler_that_is_replaced_during_an_outage_has_its_alert_ended_by_the_next(deployment, postgres):
    deployment.start_clickhouse()
    url = postgres.new_url()
    deployment.settings["state"] = url.replace(f":{postgres.port}/", f":{free_port()}/")
    old = deployment.serve("alerts", ready=False)
    firing = deployment.await_notification("state-unavailable")
    assert old.stop() == 0

    deployment.settings["state"] = url
    deployment.serve("alerts", "ingest", data=deployment.directory / "a-new-pod", ready=False)
    resolved = deployment.await_notification("state-unavailable", status="resolved")
    deployment.step()
    assert resolved["fingerprint"] == firing["fingerprint"]
    assert [status for status, _ in deployment.receiver.heard()] == ["firing", "resolved"]


def test_a_primary_that_is_replaced_by_a_standby_which_lacks_its_last_writes(deployment):
    def breach(client, seconds_ago=0):
        events = deployment.refusals(101, client=client, ts=datetime.fromtimestamp(deployment.now - seconds_ago, UTC))
        deployment.post(server, events).raise_for_status()
        deployment.step()

    deployment.start_clickhouse()
    primary = deployment.cleanup.enter_context(Postgres())
    replication = deployment.cleanup.enter_context(Relay(primary.port))
    standby = deployment.cleanup.enter_context(Postgres(standby_of=replication.port))
    hosts = f":{primary.port},127.0.0.1:{standby.port}/"
    deployment.settings["state"] = primary.new_url().replace(f":{primary.port}/", hosts)
    server = deployment.serve()
    breach("replicated")
    written = primary.ask("SELECT pg_current_wal_lsn()")
    wait_for(lambda: standby.ask(f"SELECT pg_last_wal_replay_lsn() >= '{written}'"), "the standby")

    replication.cut()
    deployment.receiver.answers = [(503, {})]
    breach("lost with the primary", seconds_ago=7200)  # Nothing but its arrival has it judged.
    primary.ask("ALTER SYSTEM SET default_transaction_read_only = on")  # Our connections stay, and answer pings.
    primary.ask("SELECT pg_reload_conf()")
    assert standby.ask("SELECT pg_promote()")
    replication.reset()
    deployment.receiver.calls.clear()
    breach("with the old one read-only")
    with api(server.url, ADMIN, verify=False) as admin:
        assert admin.post("/api/silences", json=SILENCE).status_code == 201
    primary.shut_down()
    breach("with the old one gone")

    deployment.assert_recovers(server)
    assert sorted(alert["labels"].get("client") for alert in deployment.alerts()) == [
        "lost with the primary",
        "with the old one gone",
        "with the old one read-only",
    ]


def test_a_standby_takes_over_from_a_paused_leader_which_then_repeats_nothing(deployment, postgres_url):
    deployment.start_clickhouse()
    deployment.settings["state"] = postgres_url
    ingest, leader, standby = (deployment.serve(part, ready=False) for part in ("ingest", "alerts", "alerts"))
    deployment.await_ready(standby)
    with paused(leader), PostgresState(postgres_url) as state:
        deployment.post(ingest, deployment.refusals(101, client="mallory")).raise_for_status()
        with state.writing() as db:  # The lease runs on PostgreSQL's clock.
            leases.renew(db, "scheduler", leases.token(db, "scheduler"), 0)
        deployment.await_notification("client-throttles")
    deployment.assert_recovers(standby)
    assert deployment.receiver.heard() == [("firing", "client-throttles")]
    assert "this one stands by" in leader.output()


def test_a_dashboard_takes_a_silence_only_while_a_scheduler_reads_its_state(deployment):
    deployment.start_clickhouse()
    scheduler, dashboard = deployment.serve("alerts", ready=False), deployment.serve("dashboard", ready=False)
    with api(dashboard.url, ADMIN, verify=False) as admin:
        assert admin.post("/api/silences", json=SILENCE).status_code == 201
        scheduler.kill()
        refused = admin.post("/api/silences", json=SILENCE)
        assert (refused.status_code, "no alert scheduler" in refused.text) == (400, True)
        assert len(admin.get("/api/silences").json()) == 1
